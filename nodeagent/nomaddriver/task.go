package nomaddriver

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const (
	// exitFailed is what `bulkhead run` exits with for a failure that is not the command's.
	exitFailed = 125
	// outputPatience is how long an exit is kept from Nomad for the sake of the last output.
	outputPatience = 30 * time.Second
)

// task is one run of a Nomad task, and its session.
type task struct {
	handle  *plugpb.Handle
	session string
	// latest is nil until the servers have been heard from.
	latest atomic.Pointer[pb.Session]
	// done is closed when the session has ended and Nomad has its output, or after abandon.
	done    chan struct{}
	abandon context.CancelFunc
}

// adopt follows a task's session. Its output is nil if there is no more to relay, and told is the
// state that Nomad's events already show.
func (d *driver) adopt(handle *plugpb.Handle, output *output, told string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.tasks[handle.GetTask().GetId()] != nil {
		if output != nil {
			output.pipes.close()
		}
		return
	}
	ctx, abandon := context.WithCancel(context.Background())
	t := &task{handle: handle, session: string(handle.GetSession()), done: make(chan struct{}), abandon: abandon}
	d.tasks[handle.GetTask().GetId()] = t
	go func() {
		defer close(t.done)
		defer abandon()
		d.follow(ctx, t, output, told)
	}()
}

func (d *driver) follow(ctx context.Context, t *task, output *output, told string) {
	relayed := make(chan struct{})
	if output == nil {
		close(relayed)
	} else {
		defer output.end()
		go func() {
			defer close(relayed)
			output.keepRelaying(ctx)
		}()
	}
	d.noteRoomChanged()
	d.watch(ctx, t, func(session *pb.Session) {
		t.latest.Store(session)
		d.announce(t, told, session)
		told = session.GetState()
	})
	if told == api.SessionRevoked {
		if err := markRevoked(t.handle.GetTask()); err != nil {
			d.emit(t.handle, "Bulkhead cannot keep the task from being restarted (%v); stop its job", err)
		}
	}
	d.noteRoomChanged()
	select {
	case <-relayed:
	case <-ctx.Done():
	case <-time.After(outputPatience):
		d.emit(t.handle, "Not all of the task's output has reached Nomad; try `bulkhead session logs %s`", t.session)
	}
}

// watch calls see with the session as it changes, until it has ended. It outlasts any outage: to
// report an exit that it has not seen would have Nomad start a second session beside the first.
func (d *driver) watch(ctx context.Context, t *task, see func(*pb.Session)) {
	lost := func(reason string) { see(&pb.Session{Id: t.session, State: api.SessionLost, Reason: reason}) }
	err := lease.Retry(ctx, d.log, "follow session "+t.session, func(ctx context.Context) error {
		servers, err := d.node.connect()
		if err != nil {
			return err
		}
		for change, err := range servers.Watch(ctx, &pb.SessionFilter{Ids: []string{t.session}}) {
			if err != nil {
				return err
			}
			sessions := change.GetSessions()
			if len(sessions) == 0 {
				// The watch says nothing of a session that was pruned while nobody looked.
				session, err := servers.Sessions.GetSession(ctx, &pb.GetSessionRequest{Id: t.session})
				if connect.CodeOf(err) == connect.CodeNotFound {
					lost("the servers no longer know it")
					return nil
				} else if err != nil {
					return err
				}
				if api.Ended(session.GetState()) {
					sessions = []*pb.Session{session}
				}
			}
			for _, session := range sessions {
				if see(session); api.Ended(session.GetState()) {
					return nil
				}
			}
		}
		return nil
	})
	if lease.Revoked(err) {
		lost("its node was revoked")
	}
}

// await returns once the task is done.
func (t *task) await(ctx context.Context) error {
	select {
	case <-t.done:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("session %s has not been seen to end: %w", t.session, ctx.Err())
	}
}

func (t *task) ended() bool { return api.Ended(t.latest.Load().GetState()) }

// exitOf never gives a success that the command did not.
func exitOf(id string, session *pb.Session) *plugpb.WaitReply {
	if session != nil && session.ExitCode != nil {
		return &plugpb.WaitReply{Exit: &plugpb.Exit{Code: session.GetExitCode()}}
	}
	exit := &plugpb.Exit{Code: exitFailed}
	if state := session.GetState(); state == api.SessionExited || state == api.SessionRevoked {
		exit = &plugpb.Exit{Code: 128 + int32(syscall.SIGKILL), Signal: int32(syscall.SIGKILL)}
	}
	reason := cmp.Or(session.GetReason(), "its task was destroyed")
	return &plugpb.WaitReply{Exit: exit, Error: printable(fmt.Sprintf("session %s has ended (%s): %s", id, cmp.Or(session.GetState(), api.SessionLost), reason))}
}
