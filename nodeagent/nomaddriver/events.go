package nomaddriver

import (
	"context"
	"fmt"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const (
	// maxQueuedEvents wait for an agent that is down. Later ones are only logged.
	maxQueuedEvents = 1024
	maxMessageBytes = 1024
)

// printable is for messages that may quote a guest, and that Nomad shows on a terminal.
func printable(message string) string { return audit.Printable(message, maxMessageBytes) }

// announce tells of a change of state, unless Nomad's own events do. Nomad keeps only a task's last few.
func (d *driver) announce(t *task, was string, session *pb.Session) {
	switch was, now := unparked(was), unparked(session.GetState()); {
	case now == was:
	case now == api.SessionPaused:
		d.emit(t.handle, "Bulkhead paused session %s: %s", t.session, describeHolds(session.GetHolds()))
	case was == api.SessionPaused && (now == api.SessionRunning || now == api.SessionStarting):
		d.emit(t.handle, "Bulkhead resumed session %s", t.session)
	case now == api.SessionRunning:
		d.emit(t.handle, "Bulkhead runs session %s with isolation %s", t.session, session.GetIsolation())
	case now == api.SessionRevoked:
		d.emit(t.handle, "Bulkhead revoked session %s", t.session)
	}
}

// unparked is a state as Nomad is to see it: a task runs on while its session parks and wakes.
func unparked(state string) string {
	if state == api.SessionParked {
		return api.SessionRunning
	}
	return state
}

// describeHolds leaves out who placed them and why, which not every reader of a job may know.
func describeHolds(holds []*pb.Hold) string {
	var described []string
	for _, hold := range holds {
		described = append(described, fmt.Sprintf("%s hold %s on its %s", hold.GetKind(), hold.GetId(), hold.GetScope().GetKind()))
	}
	return strings.Join(described, ", ")
}

func (d *driver) emit(handle *plugpb.Handle, format string, args ...any) {
	task := handle.GetTask()
	d.queue(&plugpb.Event{
		Id: task.GetId(), AllocId: task.GetAllocId(), TaskName: task.GetName(), Time: timestamppb.Now(),
		Message: printable(fmt.Sprintf(format, args...)), Annotations: map[string]string{"session": string(handle.GetSession())},
	})
}

func (d *driver) queue(event *plugpb.Event) {
	select {
	case d.events <- event:
	default:
		d.log.Warn().Str("task", event.GetId()).Str("event", event.GetMessage()).Msg("Nomad is taking no events; dropped one")
	}
}

func (d *driver) sendEvents(ctx context.Context, _ *plugpb.Empty, send func(*plugpb.Event) error) error {
	for {
		select {
		case event := <-d.events:
			if err := send(event); err != nil {
				d.queue(event) // For the next agent.
				return err
			}
		case <-ctx.Done():
			return nil
		}
	}
}
