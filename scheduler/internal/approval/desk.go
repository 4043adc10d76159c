// Package approval keeps the requests of supervised pools that wait for a person.
//
// They are in the leader's memory and not in the log: each stands for a call that someone holds open,
// and may quote a secret. A request therefore ends with that call and with the leader's term, and an
// approval is never a thing that could be kept or used twice. It is only that call's answer.
package approval

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// DefaultTimeout is how long a request waits for a decision.
	DefaultTimeout = 5 * time.Minute
	maxTimeout     = time.Hour

	maxPerSession = 8
	maxPerTenant  = 256
	maxInAll      = 1024
	// keptSettled is how many requests are remembered, without their content, once they are settled.
	keptSettled = 1024
)

// Timeout gives a zero its default, and refuses a timeout that could not work.
func Timeout(configured time.Duration) (time.Duration, error) {
	if configured < 0 || configured > maxTimeout {
		return 0, fmt.Errorf("cannot have requests wait %s for approval: give a time of up to %s", configured, maxTimeout)
	}
	return cmp.Or(configured, DefaultTimeout), nil
}

// Config is what a Desk works on.
type Config struct {
	State   *state.Store
	Timeout time.Duration
	Audit   audit.Recorder
}

// Desk holds the requests of one term of leadership. The messages that it returns must not be changed.
type Desk struct {
	config Config
	term   context.Context

	mu       sync.Mutex // taken before the state's lock
	sequence uint64
	// Both are oldest first.
	pending, settled []*request
	// changed is closed and replaced when either is.
	changed chan struct{}
}

// A request is settled once, under the desk's lock.
type request struct {
	sequence uint64
	// approval is replaced when it is settled, and done is closed.
	approval *pb.Approval
	done     chan struct{}
	// event holds what its audit events have in common.
	event *pb.AuditEvent
}

// NewDesk returns a desk that withdraws every request when term ends.
func NewDesk(term context.Context, config Config) *Desk {
	return &Desk{config: config, term: term, changed: make(chan struct{})}
}

// Ask puts a request before the approvers, and returns once it is settled. An error means that it is
// not approved either. The desk owns the message afterwards.
func (d *Desk) Ask(ctx context.Context, ask *wire.AskRequest) (*wire.AskResponse, error) {
	r, err := d.admit(ask)
	if err != nil {
		return nil, err
	}
	outcome, reason, err := d.wait(ctx, r, ask.GetApproval().GetSession())
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.settle(r, outcome, Decider{}, reason) && err != nil {
		return nil, err
	}
	return &wire.AskResponse{Id: r.approval.GetId(), State: r.approval.GetState(), Reason: r.approval.GetReason()}, nil
}

var errTermOver = transport.Errorf(connect.CodeUnavailable, "the leader changed before anyone had decided, so the request was not carried out; try again")

// wait returns how to settle a request, unless someone has done that first.
func (d *Desk) wait(ctx context.Context, r *request, session string) (outcome, reason string, _ error) {
	timeout := time.NewTimer(d.config.Timeout)
	defer timeout.Stop()
	for {
		changed := d.config.State.Read(func(s *state.State) { reason = obstacle(s, session) })
		if reason != "" {
			return api.ApprovalWithdrawn, reason, nil
		}
		select {
		case <-changed:
			continue
		case <-r.done:
			return "", "", nil
		case <-timeout.C:
			return api.ApprovalExpired, fmt.Sprintf("nobody decided within %s", d.config.Timeout), nil
		case <-d.term.Done():
		case <-ctx.Done():
		}
		if d.term.Err() != nil {
			return api.ApprovalWithdrawn, "the leader changed", errTermOver
		}
		return api.ApprovalWithdrawn, "whoever asked has stopped waiting", ctx.Err()
	}
}

// obstacle says why no request of a session can be approved just now, if so. Lifting the supervision
// is one: that must not let through what an approver has chosen to leave waiting.
func obstacle(s *state.State, id string) string {
	session, err := s.Session(id)
	if err != nil {
		return "the session has ended"
	}
	if word := s.StateOf(session); word != api.SessionRunning && word != api.SessionParked && word != api.SessionStarting {
		return "the session is " + word
	}
	if !s.Supervised(session.Spec.GetPool()) {
		return "the pool is no longer supervised"
	}
	return ""
}

func (d *Desk) admit(ask *wire.AskRequest) (*request, error) {
	if err := makeLegible(ask.GetApproval()); err != nil {
		return nil, err
	}
	now, asked := time.Now(), ask.GetApproval()
	r := &request{done: make(chan struct{}), approval: &pb.Approval{
		Id: "a-" + random.Text(16), State: api.ApprovalPending, Session: asked.GetSession(), AskedBy: asked.GetAskedBy(),
		Request: asked.GetRequest(), CreatedAt: timestamppb.New(now), ExpiresAt: timestamppb.New(now.Add(d.config.Timeout)),
	}}
	var err error
	d.config.State.Read(func(s *state.State) {
		var session *state.Session
		if session, err = s.Session(asked.GetSession()); err == nil {
			r.approval.Pool, r.approval.User = session.Spec.GetPool(), session.Spec.GetUser()
			r.event = describe(session.Event(audit.KindApproval, "ask"), r.approval, ask.GetTraceparent())
		}
	})
	if err != nil {
		return nil, err
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkRoom(r.approval); err != nil {
		r.event.Outcome, r.event.Rule = audit.Denied, api.RefusalQueueFull
		d.config.Audit.Record(r.event)
		return nil, err
	}
	d.sequence++
	r.sequence, d.pending = d.sequence, append(d.pending, r)
	d.config.Audit.Record(proto.CloneOf(r.event))
	d.announce()
	return r, nil
}

func (d *Desk) checkRoom(next *pb.Approval) error {
	var ofSession, ofTenant int
	for _, r := range d.pending {
		if r.approval.GetSession() == next.GetSession() {
			ofSession++
		}
		if tenantOf(r.approval) == tenantOf(next) {
			ofTenant++
		}
	}
	var whose string
	switch {
	case ofSession >= maxPerSession:
		whose = "session " + next.GetSession()
	case ofTenant >= maxPerTenant:
		whose = "tenant " + tenantOf(next)
	case len(d.pending) >= maxInAll:
		whose = "the fleet"
	default:
		return nil
	}
	return transport.Refuse(connect.CodeResourceExhausted, &pb.Refusal{Reason: api.RefusalQueueFull},
		"%s has as many requests waiting for approval as it may; try again once some are decided", whose)
}

// settle reports whether the request was still pending. It needs the lock.
func (d *Desk) settle(r *request, outcome string, by Decider, reason string) bool {
	at := slices.Index(d.pending, r)
	if at < 0 {
		return false
	}
	was := r.approval
	r.approval = &pb.Approval{
		Id: was.GetId(), State: outcome, Session: was.GetSession(), Pool: was.GetPool(), User: was.GetUser(), AskedBy: was.GetAskedBy(),
		CreatedAt: was.GetCreatedAt(), ExpiresAt: was.GetExpiresAt(), DecidedBy: by.Name, Reason: reason,
	}
	d.pending, d.settled = slices.Delete(d.pending, at, at+1), append(d.settled, r)
	if len(d.settled) > keptSettled {
		d.settled = slices.Delete(d.settled, 0, 1)
	}
	d.config.Audit.Record(describeEnd(r.event, r.approval, by))
	close(r.done)
	d.announce()
	return true
}

func (d *Desk) announce() {
	close(d.changed)
	d.changed = make(chan struct{})
}
