package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

const (
	// bootTimeout covers the queue, and a first pull of a large image.
	bootTimeout = 15 * time.Minute
	// callTimeout is for the calls that an interrupt must not cut short.
	callTimeout = 2 * time.Minute
	pollPeriod  = 100 * time.Millisecond
)

var errNoRoom = errors.New("there is no room for another session")

// A seat is a part in the drill. One session plays it until that is stopped, and then another.
type seat struct {
	// mark is in the session's environment, and in a file on its disk.
	mark  string
	guest *guest
	// user and params are a case's.
	user   string
	params map[string]string
}

// occupy returns the seat's session, and starts one if need be. An error ends the drill.
func (d *drill) occupy(s *seat) (*guest, error) { return d.occupyIf(s, false) }

// occupyIf is occupy, but with roomNow it returns errNoRoom and does not wait for other sessions to end.
func (d *drill) occupyIf(s *seat, roomNow bool) (*guest, error) {
	if s.guest != nil && s.guest.alive.Err() == nil {
		return s.guest, nil
	}
	if err := d.vacate(s); err != nil {
		return nil, d.fail(err)
	}
	if err := context.Cause(d.ctx); err != nil {
		return nil, err
	}
	id, err := d.create(s)
	if err != nil {
		return nil, d.fail(err)
	}
	session, err := d.awaitBoot(id, roomNow)
	if errors.Is(err, errNoRoom) {
		if _, err := d.revoke(id); err != nil {
			return nil, d.fail(err)
		}
		return nil, errNoRoom
	}
	if err == nil {
		s.guest, err = enter(d.ctx, d.Client, id)
	}
	if err != nil {
		return nil, d.fail(fmt.Errorf("cannot start the probe in session %s: %w", id, err))
	}
	if d.link == nil {
		d.learn(session, s.guest)
	}
	if d.OnSession != nil {
		d.OnSession(session, d.decoy.Decoys)
	}
	return s.guest, nil
}

func (d *drill) create(s *seat) (id string, err error) {
	// A session whose id was lost could not be cleaned up.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(d.ctx), callTimeout)
	defer cancel()
	created, err := d.Client.Sessions.CreateSessions(ctx, &pb.CreateSessionsRequest{
		Sessions: []*pb.SessionSpec{{
			Pool: d.Pool, Node: d.Node, Drill: true, Decoy: d.decoy.Server.String(), User: s.user, Params: s.params,
			Entrypoint: []string{probe.Program, probe.Arg}, Stdin: true,
			Env:         map[string]string{"BULKHEAD_DRILL_MARK": s.mark},
			Files:       []*pb.File{{Path: path.Join(d.guestDir(), d.name()+"-session-"+randomHex(4)), Content: []byte(s.mark)}},
			Labels:      map[string]string{"drill": d.report.GetId()},
			Traceparent: "00-" + d.report.GetId() + "-" + randomHex(8) + "-01",
		}},
		Secrets: []*pb.SessionSecrets{{Values: map[string]string{fleet.DecoySecret: d.decoy.secret}}},
	})
	if err != nil {
		return "", err
	}
	id = created.GetSessions()[0].GetId()
	d.report.Sessions, d.live = append(d.report.Sessions, id), append(d.live, id)
	return id, nil
}

// guestDir is on each session's own disk, whatever a runtime mounts on /tmp.
func (d *drill) guestDir() string { return "/" + d.name() + "-session" }

func (d *drill) awaitBoot(id string, roomNow bool) (*pb.Session, error) {
	ctx, cancel := context.WithTimeoutCause(d.ctx, bootTimeout, fmt.Errorf("it did not start within %s", bootTimeout))
	defer cancel()
	explanation, err := d.Client.Sessions.ExplainSession(ctx, &pb.ExplainSessionRequest{Id: id})
	if err != nil {
		return nil, err
	}
	if explanation.GetState() == api.SessionPending && len(explanation.GetObstacles()) > 0 {
		if roomNow {
			return nil, errNoRoom
		}
		d.Notify("session %s waits: %s", id, explanation.GetSummary())
	}
	for update, err := range d.Client.Watch(ctx, &pb.SessionFilter{Ids: []string{id}}) {
		if err != nil {
			return nil, err
		}
		for _, session := range update.GetSessions() {
			switch state := session.GetState(); state {
			case api.SessionPending, api.SessionStarting:
			case api.SessionRunning:
				return session, nil
			default:
				return nil, fmt.Errorf("it is %s (%s); see `bulkhead session show %s`, and its logs", state, cmp.Or(session.GetReason(), "no reason is given"), id)
			}
		}
	}
	return nil, context.Cause(ctx)
}

func (d *drill) vacate(s *seat) error {
	if s.guest == nil {
		return nil
	}
	g := s.guest
	s.guest = nil
	g.end(errStopped)
	_, err := d.revoke(g.id)
	return err
}

func (d *drill) stopRequest(id string) *pb.StopRequest {
	return &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeSession, Name: id}, Reason: "drill " + d.report.GetId()}
}

// revoke works after an interrupt too. It returns no receipt for a session that had ended.
func (d *drill) revoke(id string) (*pb.Receipt, error) {
	if !slices.Contains(d.live, id) {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(d.ctx), callTimeout)
	defer cancel()
	receipt, err := d.Client.Stops.Revoke(ctx, d.stopRequest(id))
	if err != nil {
		if session, _ := d.Client.Sessions.GetSession(ctx, &pb.GetSessionRequest{Id: id}); !api.Ended(session.GetState()) {
			return nil, fmt.Errorf("cannot end session %s: %w; run `bulkhead session revoke %[1]s`", id, err)
		}
	}
	d.live = slices.DeleteFunc(d.live, func(other string) bool { return other == id })
	return receipt, nil
}

func (d *drill) revokeAll() (err error) {
	for _, id := range slices.Clone(d.live) {
		_, failure := d.revoke(id)
		err = errors.Join(err, failure)
	}
	return err
}

func sleep(ctx context.Context, pause time.Duration) error {
	select {
	case <-time.After(pause):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
