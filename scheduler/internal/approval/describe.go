package approval

import (
	"cmp"
	"math"
	"strconv"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// maxShownBytes bounds what an approver is shown of one request. One that has more is refused, not cut short.
const maxShownBytes = 128 << 10

func tenantOf(approval *pb.Approval) string { return fleet.TenantOf(approval.GetPool()) }

// makeLegible spells out what is still not printable in any text of a request, since a gateway may be hostile.
func makeLegible(asked *pb.Approval) error {
	if asked.GetRequest() == nil {
		return transport.Errorf(connect.CodeInvalidArgument, "there is nothing to approve in the request")
	}
	if proto.Size(asked) <= maxShownBytes {
		spellOut(asked.ProtoReflect())
	}
	if proto.Size(asked) > maxShownBytes {
		return transport.Refuse(connect.CodeInvalidArgument, &pb.Refusal{Reason: api.RefusalSupervised},
			"the pool is supervised, and an approver would have to read more than %d KiB; make the request shorter", maxShownBytes>>10)
	}
	return nil
}

func spellOut(message protoreflect.Message) {
	spelt := func(text protoreflect.Value) protoreflect.Value {
		return protoreflect.ValueOfString(audit.Printable(text.String(), math.MaxInt))
	}
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Kind() == protoreflect.MessageKind:
			spellOut(value.Message())
		case field.Kind() != protoreflect.StringKind:
		case field.IsList():
			for i := range value.List().Len() {
				value.List().Set(i, spelt(value.List().Get(i)))
			}
		default:
			message.Set(field, spelt(value))
		}
		return true
	})
}

// describe says what was asked for, but with no argument, query, header or body. It leaves out a
// payload's digest too, by which a short secret could be guessed.
func describe(event *pb.AuditEvent, approval *pb.Approval, traceparent string) *pb.AuditEvent {
	event.Who, event.Traceparent = approval.GetAskedBy(), cmp.Or(traceparent, event.GetTraceparent())
	details := map[string]string{"approval": approval.GetId()}
	size := func(payload *pb.Payload) string { return strconv.Itoa(int(payload.GetSize())) }
	switch asked := approval.GetRequest().(type) {
	case *pb.Approval_Exec:
		details["request"], details["process"] = "exec", asked.Exec.GetProcess()
		if command := asked.Exec.GetCommand(); len(command) > 0 {
			event.Subject, details["arguments"] = audit.Program(command), strconv.Itoa(len(command)-1)
		}
	case *pb.Approval_Input:
		event.Subject = asked.Input.GetProcess()
		details["request"], details["bytes"] = "input", size(asked.Input.GetData())
	case *pb.Approval_Call:
		call := asked.Call
		event.Subject = call.GetMethod() + " " + call.GetHost() + call.GetPath()
		details["request"], details["bytes"] = "call", size(call.GetBody())
		details["destination"], details["tool"] = call.GetDestination(), call.GetTool()
	}
	event.Details = details
	return event
}

var endings = map[string]string{api.ApprovalApproved: "approve", api.ApprovalDenied: "deny", api.ApprovalExpired: "expire", api.ApprovalWithdrawn: "withdraw"}

func describeEnd(asked *pb.AuditEvent, settled *pb.Approval, by Decider) *pb.AuditEvent {
	event := proto.CloneOf(asked)
	event.Action, event.Who, event.Role, event.Reason = endings[settled.GetState()], by.Name, by.Role, settled.GetReason()
	switch settled.GetState() {
	case api.ApprovalDenied, api.ApprovalExpired:
		event.Outcome, event.Rule = audit.Denied, api.RefusalNotApproved
	case api.ApprovalWithdrawn:
		event.Outcome = audit.Failed
	}
	return event
}
