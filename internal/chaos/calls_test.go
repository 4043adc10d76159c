package chaos

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// numberLabel holds a session's number in its pool. A hold's number is its reason.
const numberLabel = "number"

// errAbsurd marks an answer that no order of the calls could explain.
var errAbsurd = errors.New("absurd answer")

// pool turns the model's operations into calls, and their answers into the model's terms.
type pool struct {
	name string

	mu sync.Mutex
	// ids has each session that any answer has shown, by number.
	ids map[int]string
	// numbered counts the sessions and holds that were asked for, and pauses the holds alone.
	numbered, pauses int
	// doubts counts the writes that have, or may yet have, an unknown outcome.
	doubts int
}

// call is an operation that is yet to be made. Every attempt sends the same request.
type call struct {
	operation
	attempt func(context.Context, *api.Client, *operation) error
}

func (p *pool) call(verb verb, subject set, attempt func(context.Context, *api.Client, *operation) error) call {
	return call{operation{pool: p.name, verb: verb, subject: subject}, attempt}
}

func (p *pool) create(number int, group string) call {
	spec := &pb.SessionSpec{Pool: p.name, Group: group, Labels: map[string]string{numberLabel: strconv.Itoa(number)}}
	request := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{spec}, IdempotencyKey: rand.Text()}
	return p.call(create, only(number), func(ctx context.Context, client *api.Client, op *operation) error {
		response, err := client.Sessions.CreateSessions(ctx, request)
		if refusal := api.RefusalOf(err); refusal.GetReason() == api.RefusalHeld {
			op.outcome, op.saw.holds = refused, numbersOf(refusal.GetHolds())
			return nil
		}
		if err != nil {
			return err
		}
		return p.identify(number, response.GetSessions()[0].GetId())
	})
}

func (p *pool) identify(number int, id string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if known := p.ids[number]; known != "" && known != id {
		return fmt.Errorf("%w: one create made both %s and %s", errAbsurd, known, id)
	}
	p.ids[number] = id
	return nil
}

func (p *pool) stop(number int, id string) call {
	return p.call(stop, only(number), func(ctx context.Context, client *api.Client, op *operation) error {
		_, err := client.Sessions.StopSession(ctx, &pb.StopSessionRequest{Id: id})
		if connect.CodeOf(err) == connect.CodeNotFound {
			op.outcome = refused
			return nil
		}
		return err
	})
}

func (p *pool) hold(verb verb, number int, wait time.Duration) call {
	request := &pb.StopRequest{Scope: poolScope(p.name), Reason: strconv.Itoa(number), Wait: durationpb.New(wait), IdempotencyKey: rand.Text()}
	return p.call(verb, only(number), func(ctx context.Context, client *api.Client, op *operation) error {
		place := client.Stops.Pause
		if verb == revoke {
			place = client.Stops.Revoke
		}
		receipt, err := place(ctx, request)
		if op.inForce = deadlineOf(receipt); receipt.GetConfirmed() {
			op.inForce = min(op.inForce, host.Uptime())
		}
		return err
	})
}

func (p *pool) resume() call {
	request := &pb.StopRequest{Scope: poolScope(p.name), Wait: durationpb.New(0), IdempotencyKey: rand.Text()}
	return p.call(resume, 0, func(ctx context.Context, client *api.Client, op *operation) error {
		receipt, err := client.Stops.Resume(ctx, request)
		op.saw.holds = numbersOf(receipt.GetLifted())
		return err
	})
}

func (p *pool) listHolds() call {
	return p.call(listHolds, 0, func(ctx context.Context, client *api.Client, op *operation) error {
		page, err := client.Stops.ListHolds(ctx, &pb.ListHoldsRequest{Scope: poolScope(p.name)})
		op.saw.holds = numbersOf(page.GetHolds())
		return err
	})
}

func (p *pool) listSessions() call {
	return p.call(listSessions, 0, func(ctx context.Context, client *api.Client, op *operation) error {
		page, err := client.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{Filter: &pb.SessionFilter{Pool: p.name}})
		for _, session := range page.GetSessions() {
			number := must(strconv.Atoi(session.GetLabels()[numberLabel]))
			err = errors.Join(err, p.identify(number, session.GetId()))
			op.saw.created |= only(number)
			if state := session.GetState(); state == api.SessionStopping || api.Ended(state) {
				op.saw.ended |= only(number)
			} else {
				op.saw.holds |= numbersOf(session.GetHolds())
			}
		}
		return err
	})
}

func numbersOf(holds []*pb.Hold) (numbers set) {
	for _, hold := range holds {
		numbers |= only(must(strconv.Atoi(hold.GetReason())))
	}
	return numbers
}
