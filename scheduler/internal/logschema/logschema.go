// Package logschema knows which version of the log each field of a command came with.
//
// A server skips a field that it does not know, and would then hold another state than its peers.
// So a command is checked before it is written, against the version that every server can apply.
package logschema

import (
	"cmp"
	_ "embed"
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

// Check refuses a command that a server which applies only this version would misread.
func (s Schema) Check(command *wire.Command, version uint32) error {
	return checker{s, version, map[protoreflect.MessageDescriptor][]suspect{}}.check(command.ProtoReflect())
}

// checker looks only at suspects, since one command may hold many thousands of messages.
type checker struct {
	schema   Schema
	version  uint32
	suspects map[protoreflect.MessageDescriptor][]suspect
}

// A suspect is a field that is too new, or that holds messages.
type suspect struct {
	field protoreflect.FieldDescriptor
	needs uint32
}

func (c checker) suspectsOf(message protoreflect.MessageDescriptor) []suspect {
	suspects, known := c.suspects[message]
	if known {
		return suspects
	}
	for i := range message.Fields().Len() {
		field := message.Fields().Get(i)
		held := field
		if field.IsMap() {
			held = field.MapValue()
		}
		if needs := cmp.Or(c.schema[Field{message.FullName(), field.Number()}], state.LogVersion); needs > c.version || held.Message() != nil {
			suspects = append(suspects, suspect{field, needs})
		}
	}
	c.suspects[message] = suspects
	return suspects
}

func (c checker) check(message protoreflect.Message) (err error) {
	// Today's servers would keep it unread, and a later release would give it a meaning on replay.
	if len(message.GetUnknown()) > 0 {
		return transport.Errorf(connect.CodeInvalidArgument,
			"the %s has a field that this server does not know; upgrade the servers before clients and nodes", message.Descriptor().Name())
	}
	for _, s := range c.suspectsOf(message.Descriptor()) {
		switch {
		case !message.Has(s.field):
		case s.needs > c.version:
			err = upgradePending(s.field, s.needs, c.version)
		case s.field.IsMap():
			err = c.checkMap(message.Get(s.field).Map())
		case s.field.IsList():
			err = c.checkList(message.Get(s.field).List())
		default:
			err = c.check(message.Get(s.field).Message())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c checker) checkList(items protoreflect.List) (err error) {
	for i := 0; i < items.Len() && err == nil; i++ {
		err = c.check(items.Get(i).Message())
	}
	return err
}

func (c checker) checkMap(items protoreflect.Map) (err error) {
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
