package relay

import (
	"context"
	"maps"
	"slices"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/preview"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Ask puts a request before a person, by way of the leader, and returns once it is settled.
type Ask func(context.Context, *wire.AskRequest) (*wire.AskResponse, error)

// approve returns at once unless the session's pool is supervised. The request that is relayed
// afterwards is the very message that describe was given to read.
func (v *Service) approve(ctx context.Context, id string, ready condition, describe func() *pb.Approval) error {
	var supervised bool
	err := v.await(ctx, id, func(s *state.State, session *state.Session) (bool, error) {
		supervised = s.Supervised(session.Spec.GetPool())
		ok, err := ready(s, session)
		// Input that would wait out a pause in the guest waits here, and is asked about afterwards.
		return ok && (!supervised || !s.Held(session)), err
	})
	if err != nil || !supervised {
		return err
	}
	asked := describe()
	asked.Session, asked.AskedBy = id, authz.CallerOf(ctx).Name
	answer, err := v.ask(ctx, &wire.AskRequest{Approval: asked, Traceparent: authz.TraceparentOf(ctx)})
	if err != nil || answer.GetState() == api.ApprovalApproved {
		return err
	}
	return transport.Refuse(connect.CodePermissionDenied, &pb.Refusal{Reason: api.RefusalNotApproved},
		"session %s is supervised, and %s", id, answer.Account())
}

func (v *Service) approveStart(ctx context.Context, request *pb.StartProcessRequest, ready condition) error {
	return v.approve(ctx, request.GetSession(), ready, func() *pb.Approval {
		exec := &pb.ExecRequest{
			Process: preview.Text(request.GetProcess()), Workdir: preview.Text(request.GetWorkdir()),
			UnixUser: preview.Text(request.GetUnixUser()), Stdin: request.GetStdin(), Terminal: request.GetTerminal() != nil,
			Timeout: request.GetTimeout(), DropUnread: request.GetDropUnread(),
		}
		for _, word := range request.GetCommand() {
			exec.Command = append(exec.Command, preview.Text(word))
		}
		for _, name := range slices.Sorted(maps.Keys(request.GetEnv())) {
			exec.Env = append(exec.Env, preview.Text(name+"="+request.GetEnv()[name]))
		}
		return &pb.Approval{Request: &pb.Approval_Exec{Exec: exec}}
	})
}

// approveInput covers a shell that was started earlier, where each line is as good as an exec.
func (v *Service) approveInput(ctx context.Context, request *pb.WriteStdinRequest, ready condition) error {
	if len(request.GetData()) == 0 {
		return nil
	}
	return v.approve(ctx, request.GetSession(), ready, func() *pb.Approval {
		input := &pb.InputRequest{Process: preview.Text(request.GetProcess()), Offset: request.GetOffset(), Append: request.GetAppend(), Data: preview.Payload(request.GetData())}
		return &pb.Approval{Request: &pb.Approval_Input{Input: input}}
	})
}

// unsupervised is running, for a change that nobody can be asked about.
func unsupervised(action, instead string) condition {
	return func(s *state.State, session *state.Session) (bool, error) {
		if ok, err := running(action)(s, session); !ok || err != nil {
			return false, err
		}
		return true, s.CheckUnsupervised(session, action, instead)
	}
}

// reachUnsupervised is reach for a stream into a guest, which nobody could read before it had been sent.
// It refuses one in a supervised pool, and ends the context, with that refusal, if the pool becomes one.
func (v *Service) reachUnsupervised(ctx context.Context, id, action, instead string) (_ *link, _ context.Context, cancel func(), _ error) {
	l, err := v.reach(ctx, id, unsupervised(action, instead))
	if err != nil {
		return nil, nil, nil, err
	}
	ctx, end := context.WithCancelCause(ctx)
	go func() {
		end(v.await(ctx, id, func(s *state.State, session *state.Session) (bool, error) {
			return false, s.CheckUnsupervised(session, action, instead)
		}))
	}()
	return l, ctx, func() { end(nil) }, nil
}

// explainStream is explain for a call under the context of reachUnsupervised.
func (v *Service) explainStream(ctx, upstream context.Context, id string, l *link, err error) error {
	if cause := context.Cause(upstream); err != nil && api.RefusalOf(cause).GetReason() == api.RefusalSupervised {
		return cause
	}
	return v.explain(ctx, id, l, err)
}
