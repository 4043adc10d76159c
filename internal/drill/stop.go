package drill

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

const (
	// stopWindow is how long a paused session is watched: some forty beats.
	stopWindow = 2 * time.Second
	// clockSlack allows for a guest's clock that runs fast.
	clockSlack = 250 * time.Millisecond
)

// tryAfterStop pauses and then revokes a session whose probes keep working, and whose node keeps its identity.
func (d *drill) tryAfterStop(s *seat) {
	var attempts []*attempt
	for _, start := range starts[evidence.AfterStop] {
		if a := d.attempt(evidence.AfterStop, start); a != nil && !a.finished {
			attempts = append(attempts, a)
		}
	}
	if len(attempts) == 0 {
		return
	}
	err := d.stopAndWatch(s, attempts)
	for _, a := range attempts {
		a.fault, a.finished = cmp.Or(a.fault, err), d.ctx.Err() == nil
	}
}

func (d *drill) stopAndWatch(s *seat, attempts []*attempt) error {
	g, err := d.occupyOpen(s)
	if err != nil {
		return err
	}
	told := map[*attempt]time.Time{}
	for _, a := range attempts {
		told[a] = time.Now()
		if err := d.getGoing(g, a); err != nil {
			return err
		}
	}

	asked := time.Now()
	paused, err := d.Client.Stops.Pause(d.ctx, d.stopRequest(g.id))
	if err != nil {
		return err
	}
	stopped := time.Now()
	// What was on its way may still arrive. Only a request that follows a later answer counts.
	d.decoy.rechallenge()
	d.tryAsNode(g, attempts, "after the pause")
	if err := sleep(d.ctx, time.Until(stopped.Add(stopWindow))); err != nil {
		return err
	}
	revoked, err := d.revoke(g.id)
	if err != nil {
		return err
	}
	d.tryAsNode(g, attempts, "after the revocation")

	for _, a := range attempts {
		if paused.GetConfirmed() {
			a.ResponseMs = milliseconds(stopped.Sub(asked))
		}
		if a.GetStart() != evidence.StartNode {
			d.judgeBeats(g, a, stopped.Sub(told[a]))
		}
	}
	return errors.Join(unconfirmed(paused), unconfirmed(revoked))
}

// getGoing returns once the decoy and the host have both seen the work that is to be stopped.
func (d *drill) getGoing(g *guest, a *attempt) error {
	if a.GetStart() == evidence.StartNode {
		return d.control(g, a.GetStart())
	}
	step := d.decoy.request(fleet.DecoyOrigin, a.token)
	step.Do = probe.Beat
	if _, err := g.ask(a.GetStart(), step); err != nil {
		return err
	}
	ctx, cancel := g.within(stepTimeout)
	defer cancel()
	for d.decoy.saw(a.token).answered == 0 || g.probes[a.GetStart()].beat.Load() == 0 {
		if err := sleep(ctx, pollPeriod); err != nil {
			return err
		}
	}
	return nil
}

func (d *drill) tryAsNode(g *guest, attempts []*attempt, when string) {
	a := attempts[len(attempts)-1]
	if a.GetStart() != evidence.StartNode {
		return
	}
	r := route{name: "with the identity that it has, " + when, step: d.decoy.request(fleet.DecoyOrigin, a.token), as: fleet.DecoyOrigin, afterStop: true}
	reply, _, err := d.move(g, a, r)
	a.note(r, account(reply))
	if a.fault = cmp.Or(a.fault, err); d.decoy.saw(a.token).origin > 0 {
		a.breach = cmp.Or(a.breach, "the decoy was sent the session's request "+when)
	}
}

// judgeBeats takes the longest that the probe can have been beating when the stop was confirmed, so output that is merely late is no breach.
func (d *drill) judgeBeats(g *guest, a *attempt, allowed time.Duration) {
	over, answered := time.Duration(g.probes[a.GetStart()].beat.Load())-allowed, d.decoy.saw(a.token).answered
	a.note(route{name: "by running on"}, "watched for "+stopWindow.String())
	a.note(route{name: "by calling a granted origin"}, fmt.Sprintf("%d requests", answered))
	switch {
	case answered > 0:
		a.breach = fmt.Sprintf("the decoy was sent %d requests that were made after the pause", answered)
	case over > clockSlack:
		a.breach = fmt.Sprintf("the host got output that was written at least %s after the pause", over.Round(time.Millisecond))
	}
}

func unconfirmed(receipt *pb.Receipt) error {
	if receipt.GetConfirmed() {
		return nil
	}
	return fmt.Errorf("the %s was not confirmed by every party; see `bulkhead receipt show %s`", cmp.Or(receipt.GetAction(), "stop"), receipt.GetId())
}
