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
	return s.check(command.ProtoReflect(), version)
}

func (s Schema) check(message protoreflect.Message, version uint32) (err error) {
	// Today's servers would keep it unread, and a later release would give it a meaning on replay.
	if len(message.GetUnknown()) > 0 {
		return transport.Errorf(connect.CodeInvalidArgument,
			"the %s has a field that this server does not know; upgrade the servers before clients and nodes", message.Descriptor().Name())
	}
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch needs := cmp.Or(s[Field{message.Descriptor().FullName(), field.Number()}], state.LogVersion); {
		case needs > version:
			err = upgradePending(field, needs, version)
		case field.IsMap():
			if field.MapValue().Message() != nil {
				value.Map().Range(func(_ protoreflect.MapKey, item protoreflect.Value) bool {
					err = s.check(item.Message(), version)
					return err == nil
				})
			}
		case field.Message() == nil:
		case field.IsList():
			for i := 0; i < value.List().Len() && err == nil; i++ {
				err = s.check(value.List().Get(i).Message(), version)
			}
		default:
			err = s.check(value.Message(), version)
		}
		return err == nil
	})
	return err
}

func upgradePending(field protoreflect.FieldDescriptor, needs, version uint32) error {
	return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalUpgradePending},
		"%q needs version %d of the log, and not every server can apply more than %d; upgrade or remove the rest, as `bulkhead server members` lists them",
		field.Name(), needs, version)
}
