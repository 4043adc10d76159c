package logschema

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func collect(message protoreflect.MessageDescriptor, into map[protoreflect.FullName][]protoreflect.FieldNumber) {
	if _, seen := into[message.FullName()]; seen {
		return
	}
	if !message.IsMapEntry() {
		into[message.FullName()] = nil
	}
	for i := range message.Fields().Len() {
		field := message.Fields().Get(i)
		if !message.IsMapEntry() {
			into[message.FullName()] = append(into[message.FullName()], field.Number())
		}
		if field.Message() != nil {
			collect(field.Message(), into)
		}
	}
}

func TestEveryFieldOfACommandHasAVersion(t *testing.T) {
	messages, unseen := map[protoreflect.FullName][]protoreflect.FieldNumber{}, maps.Clone(Current)
	collect((&wire.Command{}).ProtoReflect().Descriptor(), messages)
	var missing []string
	for _, message := range slices.Sorted(maps.Keys(messages)) {
		var numbers string
		for _, number := range slices.Sorted(slices.Values(messages[message])) {
			if version := Current[Field{message, number}]; version == 0 || version > state.LogVersion {
				numbers += fmt.Sprint(" ", number)
			}
			delete(unseen, Field{message, number})
		}
		if numbers != "" {
			missing = append(missing, fmt.Sprint("VERSION ", message, numbers))
		}
	}
	if len(missing) > 0 {
		t.Errorf("fields.txt lacks these; read its first lines:\n%s", strings.Join(missing, "\n"))
	}
	if len(unseen) > 0 {
		t.Errorf("stored commands may hold these fields, which are gone: %v", unseen)
	}
}

func TestACommandWaitsForTheVersionOfItsNewestField(t *testing.T) {
	// A made-up later release, which has added a session's user.
	schema, spec := maps.Clone(Current), &pb.SessionSpec{Pool: "a/x"}
	descriptor := spec.ProtoReflect().Descriptor()
	schema[Field{descriptor.FullName(), descriptor.Fields().ByName("user").Number()}] = state.LogVersion + 1
	command := &wire.Command{Kind: &wire.Command_CreateSessions{CreateSessions: &wire.CreateSessions{Specs: []*pb.SessionSpec{{Pool: "a/x"}, spec}}}}

	if err := schema.At(state.LogVersion).Check(command); err != nil {
		t.Errorf("without the new field: %v", err)
	}
	spec.User = "ada"
	if err := schema.At(state.LogVersion).Check(command); api.RefusalOf(err).GetReason() != api.RefusalUpgradePending {
		t.Errorf("with the new field, before the upgrade: %v", err)
	}
	if err := schema.At(state.LogVersion + 1).Check(command); err != nil {
		t.Errorf("with the new field, after the upgrade: %v", err)
	}
	spec.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	if err := schema.At(state.LogVersion + 1).Check(command); connect.CodeOf(err) != connect.CodeInvalidArgument {
		t.Errorf("with a field of a later release still: %v", err)
	}
}

func TestANewKindOfCommandWaitsForItsVersion(t *testing.T) {
	schema, command := maps.Clone(Current), &wire.Command{Kind: &wire.Command_CreateSessions{CreateSessions: &wire.CreateSessions{}}}
	descriptor := command.ProtoReflect().Descriptor()
	schema[Field{descriptor.FullName(), descriptor.Fields().ByName("create_sessions").Number()}] = state.LogVersion + 1
	if err := schema.At(state.LogVersion).Check(command); api.RefusalOf(err).GetReason() != api.RefusalUpgradePending {
		t.Errorf("before the upgrade: %v", err)
	}
}
