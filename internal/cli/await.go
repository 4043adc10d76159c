package cli

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// awaitStart waits while a session is pending or starting. What it has become is for the next call to judge.
func (a *app) awaitStart(ctx context.Context, id string) error {
	session, err := a.getSession(ctx, id)
	if err != nil {
		return err
	}
	_, err = a.await(ctx, session, func(s *pb.Session) bool { return !isOnItsWay(s) })
	return err
}

func isOnItsWay(session *pb.Session) bool {
	return session.State == api.SessionPending || session.State == api.SessionStarting
}

// await follows a session until it satisfies done or has ended, and says why if it is kept from starting.
func (a *app) await(ctx context.Context, session *pb.Session, done func(*pb.Session) bool) (*pb.Session, error) {
	over := func() bool { return api.Ended(session.State) || done(session) }
	if over() {
		return session, nil
	}
	id, known := session.Id, false
	if session.StartedAt == nil {
		defer inBackground(ctx, func(ctx context.Context) { a.explainWait(ctx, id) })()
	}
	var latest atomic.Pointer[pb.Session]
	latest.Store(session)
	defer a.showProgress(ctx, func(ctx context.Context) string { return a.describeChange(ctx, latest.Load()) })()
	for update, err := range a.client.Watch(ctx, &pb.SessionFilter{Ids: []string{id}}) {
		if err != nil {
			return nil, err
		}
		for _, session = range update.Sessions {
			known = true
			latest.Store(session)
			if over() {
				return session, nil
			}
		}
		if update.CaughtUp && !known {
			break
		}
	}
	return nil, fmt.Errorf("cannot wait for session %s: the fleet no longer knows it", id)
}

// describeChange says what is being done to a session, if anything is.
func (a *app) describeChange(ctx context.Context, session *pb.Session) string {
	switch session.State {
	case api.SessionPending:
		return "session " + session.Id + " waits for a node"
	case api.SessionStarting:
		// Only the explanation knows of an image that is being pulled.
		if explanation, err := a.client.Sessions.ExplainSession(ctx, &pb.ExplainSessionRequest{Id: session.Id}); err == nil {
			return "session " + session.Id + ": " + explanation.Summary
		}
	case api.SessionStopping:
	default:
		return ""
	}
	return fmt.Sprintf("session %s is %s on node %s", session.Id, session.State, session.Node)
}

// explainWait says why a session does not start, and again whenever the reason changes, until it is placed.
func (a *app) explainWait(ctx context.Context, id string) {
	a.explainWhile(ctx, id, func(explanation *pb.Explanation) (waits, over bool) {
		waits = explanation.State == api.SessionPending || explanation.State == api.SessionPaused
		return waits, !waits
	})
}

func (a *app) explainWhile(ctx context.Context, id string, judge func(*pb.Explanation) (waits, over bool)) {
	for said := ""; sleep(ctx, a.explainEvery); {
		explanation, err := a.client.Sessions.ExplainSession(ctx, &pb.ExplainSessionRequest{Id: id})
		if err != nil {
			continue // If this lasts, the wait itself fails and says why.
		}
		waits, over := judge(explanation)
		if over {
			return
		}
		if waits && explanation.Summary != said {
			said = explanation.Summary
			a.notef("session %s is waiting: %s", id, said)
		}
	}
}

// explainWake says why a call on a parked session waits for cores, until the session runs or stop is called.
func (a *app) explainWake(ctx context.Context, id string) (stop func()) {
	if !a.explainingWake.TryLock() { // Of the connections that are forwarded, one speaks for all.
		return func() {}
	}
	return inBackground(ctx, func(ctx context.Context) {
		defer a.explainingWake.Unlock()
		a.explainWhile(ctx, id, func(explanation *pb.Explanation) (waits, over bool) {
			if explanation.State != api.SessionParked {
				return false, true
			}
			session, _ := a.getSession(ctx, id) // No answer says nothing.
			return session.GetWaking() && session.GetState() == api.SessionParked, false
		})
	})
}
