package approval

import (
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Decider is the token that approves or denies.
type Decider struct{ Name, Role string }

// Visible says whether a caller may know of a request. To it, the others do not exist.
type Visible func(*pb.Approval) bool

// Decide settles a request as api.ApprovalApproved or api.ApprovalDenied, and returns it with its content.
// A repeat by the same token changes nothing.
func (d *Desk) Decide(id string, visible Visible, outcome string, by Decider, reason string) (*pb.Approval, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	r, err := d.find(id, visible)
	if err != nil {
		return nil, err
	}
	asked := r.approval
	if outcome == api.ApprovalApproved && asked.GetAskedBy() == by.Name {
		return nil, transport.Errorf(connect.CodePermissionDenied, "token %s made request %s, and so cannot approve it; ask someone else to", by.Name, id)
	}
	// Whoever waits may not yet have woken to a pause that has been acknowledged.
	var hindrance string
	d.config.State.Read(func(s *state.State) { hindrance = obstacle(s, asked.GetSession()) })
	if hindrance != "" {
		d.settle(r, api.ApprovalWithdrawn, Decider{}, hindrance)
	}
	d.settle(r, outcome, by, reason)
	if r.approval.GetState() != outcome || r.approval.GetDecidedBy() != by.Name {
		return nil, transport.Errorf(connect.CodeFailedPrecondition, "request %s is already %s, and nothing changes that; `bulkhead approval show %[1]s` says why", id, r.approval.GetState())
	}
	decided := proto.CloneOf(r.approval)
	decided.Request = asked.GetRequest()
	return decided, nil
}

// Get returns a request that waits, or what became of one.
func (d *Desk) Get(id string, visible Visible) (*pb.Approval, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	r, err := d.find(id, visible)
	if err != nil {
		return nil, err
	}
	return r.approval, nil
}

func (d *Desk) find(id string, visible Visible) (*request, error) {
	for _, requests := range [][]*request{d.pending, d.settled} {
		if at := slices.IndexFunc(requests, func(r *request) bool { return r.approval.GetId() == id }); at >= 0 && visible(requests[at].approval) {
			return requests[at], nil
		}
	}
	return nil, transport.Errorf(connect.CodeNotFound, "there is no request %.64q; `bulkhead approval list` shows those that wait, and a change of leader ends them all", id)
}

// Waiting is a request that waits, with its place in the order in which they came.
type Waiting struct {
	Sequence uint64
	*pb.Approval
}

// Pending returns the requests that wait, oldest first. The channel closes at the next change.
func (d *Desk) Pending(visible Visible) (waiting []Waiting, changed <-chan struct{}) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, r := range d.pending {
		if visible(r.approval) {
			waiting = append(waiting, Waiting{r.sequence, r.approval})
		}
	}
	return waiting, d.changed
}
