package relay

import (
	"context"
	"sync"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// AttachProcess relays a process's output, and tells the client of pauses and parking in between.
func (v *Service) AttachProcess(ctx context.Context, request *pb.AttachProcessRequest, stream *connect.ServerStream[pb.ProcessEvent]) error {
	client := &attached{stream: stream, said: [2]string{api.SessionRunning, api.SessionRunning}}
	send := client.sendFrom(byNode)

	notices, stopNotices := context.WithCancel(ctx)
	var noticing sync.WaitGroup
	if !request.GetNoFollow() {
		noticing.Go(func() { v.announceStates(notices, request.GetSession(), client.sendFrom(byServers)) })
	}
	relayOutput := v.relayProcess
	if request.GetProcess() == api.MainProcess {
		relayOutput = v.relayLog
	}
	exit, err := relayOutput(ctx, request, send)
	stopNotices()
	noticing.Wait()
	if exit == nil || err != nil {
		return err
	}
	return send(&pb.ProcessEvent{Event: &pb.ProcessEvent_ExitCode{ExitCode: *exit}})
}

// Who holds a session. Only its node knows of a local hold.
const (
	byServers = iota
	byNode
)

// attached is a client's stream. It says "paused" when either source does, and otherwise what the servers say.
type attached struct {
	mu     sync.Mutex
	stream *connect.ServerStream[pb.ProcessEvent]
	said   [2]string
}

// state passes on no word of a node's unread.
func (a *attached) state() string {
	if a.said[byNode] == api.SessionPaused {
		return api.SessionPaused
	}
	return a.said[byServers]
}

func (a *attached) sendFrom(source int) func(*pb.ProcessEvent) error {
	return func(event *pb.ProcessEvent) error {
		a.mu.Lock()
		defer a.mu.Unlock()
		if notice, ok := event.GetEvent().(*pb.ProcessEvent_SessionState); ok {
			was := a.state()
			a.said[source] = notice.SessionState
			if notice.SessionState = a.state(); notice.SessionState == was {
				return nil
			}
		}
		return a.stream.Send(event)
	}
}

func (v *Service) announceStates(ctx context.Context, id string, send func(*pb.ProcessEvent) error) {
	for word := api.SessionRunning; ; {
		last := word
		err := v.await(ctx, id, func(s *state.State, session *state.Session) (bool, error) {
			word = s.StateOf(session)
			return word != last && (word == api.SessionPaused || word == api.SessionParked || word == api.SessionRunning), nil
		})
		if err != nil || send(&pb.ProcessEvent{Event: &pb.ProcessEvent_SessionState{SessionState: word}}) != nil {
			return
		}
	}
}

func (v *Service) relayProcess(ctx context.Context, request *pb.AttachProcessRequest, send func(*pb.ProcessEvent) error) (*int32, error) {
	return v.relayOutput(ctx, request, started("attach to"), send)
}

// relayLog takes the exit code from the state and not from the node, so that a client that has it
// also finds the session ended and its cores free.
func (v *Service) relayLog(ctx context.Context, request *pb.AttachProcessRequest, send func(*pb.ProcessEvent) error) (exit *int32, err error) {
	id, follow := request.GetSession(), !request.GetNoFollow()
	var hasLog bool
	err = v.await(ctx, id, func(_ *state.State, session *state.Session) (bool, error) {
		hasLog = session.Started()
		return hasLog || session.Ended() || !follow, nil
	})
	if err == nil && hasLog {
		_, err = v.relayOutput(ctx, request, func(*state.State, *state.Session) (bool, error) { return true, nil }, send)
	}
	if err != nil {
		return nil, err
	}
	err = v.await(ctx, id, func(s *state.State, session *state.Session) (bool, error) {
		if exit = session.ExitCode; follow && session.Ended() && exit == nil {
			return false, s.CheckLive(session, "follow")
		}
		return session.Ended() || !follow, nil
	})
	return exit, err
}

func (v *Service) relayOutput(ctx context.Context, request *pb.AttachProcessRequest, ready condition, send func(*pb.ProcessEvent) error) (exit *int32, err error) {
	l, err := v.reach(ctx, request.GetSession(), ready)
	if err != nil {
		return nil, err
	}
	upstream, cancel := context.WithCancel(ctx)
	defer cancel()
	events, err := l.AttachProcess(upstream, request)
	if err != nil {
		return nil, v.explain(ctx, request.GetSession(), l, err)
	}
	for events.Receive() {
		switch event := events.Msg().GetEvent().(type) {
		case *pb.ProcessEvent_ExitCode:
			exit = &event.ExitCode
		case *pb.ProcessEvent_Output, *pb.ProcessEvent_SessionState:
			if err := send(events.Msg()); err != nil {
				return nil, err
			}
		}
	}
	defer events.Close()
	return exit, v.explain(ctx, request.GetSession(), l, events.Err())
}
