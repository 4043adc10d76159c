// Package logschema knows which version of the log each field of a command came with.
//
// A server skips a field that it does not know, and would then hold another state than its peers.
// So a command is checked before it is written, against the version that every server can apply.
package logschema

import (
	"cmp"
	_ "embed"
	"slices"
	"strconv"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Schema has the version of each field, by its message's name and its number.
type Schema map[Field]uint32

// Field is what a stored command depends on: a field's name may change, but not its number.
type Field struct {
	Message protoreflect.FullName
	Number  protoreflect.FieldNumber
}

//go:embed fields.txt
var fields string

// Current is this release's.
var Current = parse(fields)

// parse skips what it cannot read, which the test of fields.txt then misses.
func parse(text string) Schema {
	schema := Schema{}
	for line := range strings.Lines(text) {
		words := strings.Fields(line)
		if len(words) < 3 {
			continue
		}
		version, versionErr := strconv.ParseUint(words[0], 10, 32)
		for _, word := range words[2:] {
			if number, err := strconv.ParseInt(word, 10, 32); versionErr == nil && err == nil {
				schema[Field{protoreflect.FullName(words[1]), protoreflect.FieldNumber(number)}] = uint32(version)
			}
		}
	}
	return schema
}

// A Checker holds commands to one version of the log. It is safe for concurrent use.
type Checker struct {
	schema  Schema
	version uint32
	// suspects has those of each message that a command can hold.
	suspects map[protoreflect.MessageDescriptor]*suspects
}

// Suspects are the fields of a message that are too new or hold messages, and its choices among fields.
// Nothing else is looked at, since one command may hold many thousands of messages.
type suspects struct {
	fields  []protoreflect.FieldDescriptor
	choices []protoreflect.OneofDescriptor
}

// At returns the Checker for servers that apply only this version.
func (s Schema) At(version uint32) *Checker {
	c := &Checker{s, version, map[protoreflect.MessageDescriptor]*suspects{}}
	c.study((&wire.Command{}).ProtoReflect().Descriptor())
	return c
}

// Version returns what At was given.
func (c *Checker) Version() uint32 { return c.version }

func (c *Checker) study(message protoreflect.MessageDescriptor) {
	if c.suspects[message] != nil {
		return
	}
	found := &suspects{}
	c.suspects[message] = found
	for i := range message.Fields().Len() {
		field := message.Fields().Get(i)
		if held := messageIn(field); held != nil {
			c.study(held)
		} else if c.needs(field) <= c.version {
			continue
		}
		if choice := field.ContainingOneof(); choice == nil {
			found.fields = append(found.fields, field)
		} else if !slices.Contains(found.choices, choice) {
			found.choices = append(found.choices, choice)
		}
	}
}

func messageIn(field protoreflect.FieldDescriptor) protoreflect.MessageDescriptor {
	if field.IsMap() {
		return field.MapValue().Message()
	}
	return field.Message()
}

func (c *Checker) needs(field protoreflect.FieldDescriptor) uint32 {
	return cmp.Or(c.schema[Field{field.ContainingMessage().FullName(), field.Number()}], state.LogVersion)
}

// Check refuses a command that such servers would misread.
func (c *Checker) Check(command *wire.Command) error { return c.check(command.ProtoReflect()) }

func (c *Checker) check(message protoreflect.Message) (err error) {
	// Today's servers would keep it unread, and a later release would give it a meaning on replay.
	if len(message.GetUnknown()) > 0 {
		return transport.Errorf(connect.CodeInvalidArgument,
			"the %s has a field that this server does not know; upgrade the servers before clients and nodes", message.Descriptor().Name())
	}
	suspects := c.suspects[message.Descriptor()]
	for _, field := range suspects.fields {
		if err == nil && message.Has(field) {
			err = c.checkField(field, message.Get(field))
		}
	}
	for _, choice := range suspects.choices {
		if field := message.WhichOneof(choice); err == nil && field != nil {
			err = c.checkField(field, message.Get(field))
		}
	}
	return err
}

func (c *Checker) checkField(field protoreflect.FieldDescriptor, value protoreflect.Value) error {
	switch needs := c.needs(field); {
	case needs > c.version:
		return upgradePending(field, needs, c.version)
	case messageIn(field) == nil:
		return nil
	case field.IsMap():
		return c.checkMap(value.Map())
	case field.IsList():
		return c.checkList(value.List())
	}
	return c.check(value.Message())
}

func (c *Checker) checkList(items protoreflect.List) (err error) {
	for i := 0; i < items.Len() && err == nil; i++ {
		err = c.check(items.Get(i).Message())
	}
	return err
}

func (c *Checker) checkMap(items protoreflect.Map) (err error) {
	items.Range(func(_ protoreflect.MapKey, item protoreflect.Value) bool {
		err = c.check(item.Message())
		return err == nil
	})
	return err
}

func upgradePending(field protoreflect.FieldDescriptor, needs, version uint32) error {
	return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalUpgradePending},
		"%q needs version %d of the log, and not every server can apply more than %d; upgrade or remove the rest, as `bulkhead server members` lists them",
		field.Name(), needs, version)
}
