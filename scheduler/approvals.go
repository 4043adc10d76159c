package scheduler

import (
	"context"
	"errors"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/approval"
)

// DefaultApprovalTimeout is how long a request in a supervised pool waits for a decision.
const DefaultApprovalTimeout = approval.DefaultTimeout

// openDesk makes the desk of a term. It comes before the term's calls are served, so ask finds it.
func (s *server) openDesk(term context.Context) *approval.Desk {
	desk := approval.NewDesk(term, approval.Config{State: s.state, Timeout: s.ApprovalTimeout, Audit: s.audit})
	s.desk.Store(desk)
	return desk
}

// ask is the relay's way to the leader's desk, from whichever server a guest's call has come to.
func (s *server) ask(ctx context.Context, request *wire.AskRequest) (*wire.AskResponse, error) {
	line, err := s.cluster.LineToLeader(ctx)
	if err != nil {
		return nil, err
	}
	if line == nil {
		return s.desk.Load().Ask(ctx, request)
	}
	answer, err := wireconnect.NewAskServiceClient(line, transport.BaseURL).Ask(ctx, request)
	failure, coded := errors.AsType[*connect.Error](err)
	switch refusal := api.RefusalOf(err); {
	case err == nil:
		return answer, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case coded && refusal != nil:
		return nil, transport.Refuse(failure.Code(), refusal, "%s", failure.Message())
	}
	return nil, transport.Errorf(connect.CodeUnavailable, "the leader was lost before its answer came, so the request was not carried out; try again")
}
