package nomaddriver

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const (
	// maxGrace is the servers' limit.
	maxGrace = 10 * time.Minute
	// stopTimeout is how long after its grace a session may take to end, its last output included.
	stopTimeout = 2 * outputPatience
)

func (d *driver) wait(ctx context.Context, request *plugpb.TaskRequest) (*plugpb.WaitReply, error) {
	t, err := d.task(request.GetId())
	if err != nil {
		return nil, err
	}
	if err := t.await(ctx); err != nil {
		return nil, err
	}
	return exitOf(t.session, t.latest.Load()), nil
}

func (d *driver) inspect(_ context.Context, request *plugpb.TaskRequest) (*plugpb.InspectReply, error) {
	t, err := d.task(request.GetId())
	if err != nil {
		return nil, err
	}
	session := t.latest.Load()
	status := &plugpb.InspectReply_Status{
		Id: request.GetId(), Name: t.handle.GetTask().GetName(), State: plugpb.State_STATE_RUNNING, StartedAt: session.GetCreatedAt(), EndedAt: session.GetEndedAt(),
	}
	if api.Ended(session.GetState()) {
		status.State, status.Exit = plugpb.State_STATE_EXITED, exitOf(t.session, session).GetExit()
	}
	return &plugpb.InspectReply{Status: status, Details: &plugpb.InspectReply_Details{Attributes: map[string]string{"session": t.session, "state": session.GetState()}}}, nil
}

func (d *driver) signal(ctx context.Context, request *plugpb.SignalRequest) (*plugpb.Empty, error) {
	t, err := d.task(request.GetId())
	if err != nil {
		return nil, err
	}
	signal, err := parseSignal(request.GetSignal())
	if err != nil {
		return nil, err
	}
	return &plugpb.Empty{}, d.signalProcess(ctx, t.session, api.MainProcess, signal)
}

func parseSignal(name string) (syscall.Signal, error) {
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")); signal != 0 {
		return signal, nil
	}
	return 0, fmt.Errorf("%q is no signal; give a name, such as SIGHUP", name)
}

func (d *driver) signalProcess(ctx context.Context, session, process string, signal syscall.Signal) error {
	servers, err := d.node.connect()
	if err != nil {
		return err
	}
	_, err = servers.Guest.SignalProcess(ctx, &pb.SignalProcessRequest{Session: session, Process: process, Signal: uint32(signal)})
	return err
}

// stop returns once the session has ended.
func (d *driver) stop(ctx context.Context, request *plugpb.StopRequest) (*plugpb.Empty, error) {
	t, err := d.task(request.GetId())
	if err != nil {
		return nil, err
	}
	grace := min(max(request.GetGrace().AsDuration(), 0), maxGrace)
	ctx, cancel := context.WithTimeout(ctx, grace+stopTimeout)
	defer cancel()
	// A node sends SIGTERM and no other, so the grace after any other is kept here. A session that
	// cannot be sent it, such as one that is paused, is stopped in the usual way.
	if signal, err := parseSignal(request.GetSignal()); err == nil && signal != syscall.SIGTERM {
		graceful, cancel := context.WithTimeout(ctx, grace)
		defer cancel()
		if d.signalProcess(graceful, t.session, api.MainProcess, signal) == nil {
			_ = t.await(graceful) // One that is late is stopped below.
		}
		if graceful.Err() != nil {
			grace = 0
		}
	}
	return &plugpb.Empty{}, d.end(ctx, t, grace)
}

func (d *driver) end(ctx context.Context, t *task, grace time.Duration) error {
	if !t.ended() {
		if err := d.stopSession(ctx, t.session, grace); err != nil {
			return err
		}
	}
	return t.await(ctx)
}

func (d *driver) stopSession(ctx context.Context, session string, grace time.Duration) error {
	servers, err := d.node.connect()
	if err == nil {
		_, err = servers.Sessions.StopSession(ctx, &pb.StopSessionRequest{Id: session, Grace: durationpb.New(grace)})
	}
	if err != nil && connect.CodeOf(err) != connect.CodeNotFound {
		return fmt.Errorf("cannot stop session %s: %s", session, messageOf(err))
	}
	return nil
}

// destroy forgets a task even if its session cannot be stopped. The servers end a session whose
// allocation has gone.
func (d *driver) destroy(ctx context.Context, request *plugpb.DestroyRequest) (*plugpb.Empty, error) {
	t, err := d.task(request.GetId())
	if err != nil {
		return &plugpb.Empty{}, nil // It is destroyed already.
	}
	if !request.GetForce() && !t.ended() {
		return nil, fmt.Errorf("session %s is still running; stop the task first", t.session)
	}
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	err = d.end(ctx, t, 0)
	t.abandon()
	<-t.done
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.tasks, request.GetId())
	return &plugpb.Empty{}, err
}
