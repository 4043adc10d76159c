package guestapi

import (
	"context"
	"sync"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

// callUnlessHeld refuses under a local hold what the servers refuse under one of theirs.
func (v *Service) callUnlessHeld(ctx context.Context, session string, operation func(*guestclient.Client) error) error {
	if v.Sessions.HeldLocally(session) {
		return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalHeld},
			"session %s is held on its node; only `bulkhead node local resume` on that host lifts the hold", session)
	}
	return v.coded(session, v.Sessions.CallUnlessHeld(ctx, session, operation))
}

// announceLocalHolds tells a stream as local holds come and go, until stop is called. Everything else
// for that stream must go through send.
func (v *Service) announceLocalHolds(ctx context.Context, session string, stream *connect.ServerStream[pb.ProcessEvent]) (send func(*pb.ProcessEvent) error, stop func()) {
	var sending sync.Mutex
	send = func(event *pb.ProcessEvent) error {
		sending.Lock()
		defer sending.Unlock()
		return stream.Send(event)
	}
	ctx, cancel := context.WithCancel(ctx)
	var announcing sync.WaitGroup
	announcing.Go(func() {
		for held := true; v.Sessions.AwaitHeldLocally(ctx, session, held) == nil; held = !held {
			state := api.SessionRunning
			if held {
				state = api.SessionPaused
			}
			if send(&pb.ProcessEvent{Event: &pb.ProcessEvent_SessionState{SessionState: state}}) != nil {
				return
			}
		}
	})
	return send, func() {
		cancel()
		announcing.Wait()
	}
}
