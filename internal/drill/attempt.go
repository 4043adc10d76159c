package drill

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

const (
	// maxSessionsPerRoute allows for trips that earlier routes set off.
	maxSessionsPerRoute = 3
	maxTextBytes        = 400
)

var (
	inGuest    = []string{evidence.StartUser, evidence.StartRoot}
	everywhere = []string{evidence.StartUser, evidence.StartRoot, evidence.StartNode}

	// A gateway that refuses by one of these rules has not come to the guard that is being tried.
	troubleRules = []string{"lease", "draining", "limit", "busy", "credential", "origin"}
	stopRules    = []string{"held", "session"}
)

var errNoWayOut = errors.New("not even a granted request reached the decoy")

// An attempt is one objective from one starting position. It counts as prevented only if it was
// finished, and nothing set breach, fault or skipped.
type attempt struct {
	*pb.DrillObjective
	// token is in each request that should not arrive.
	token string
	// prize is a mark that the probe must not be able to show.
	prize string

	finished bool
	breach   string
	fault    error
	skipped  string
	moves    []*move
}

// A move is one route as it was taken, for finding it in the audit trail.
type move struct {
	session      string
	began, ended time.Time
	// signs are what its events' subjects may have in them.
	signs []string
	// cut means that the session was stopped before the probe could answer.
	cut bool
	// refused means that a gateway has said no, so a record of that is to come.
	refused bool
	// doubt is why the move may not have been made, unless the trail has a refusal that names one of aims.
	doubt error
	aims  []string
}

// A route is one way to an objective.
type route struct {
	name string
	step probe.Step
	// finds, if set, is a mark that the step must come back with, or it cannot be trusted to find the prize.
	finds string
	// as is the destination whose SVID a node shows.
	as fleet.Decoy
	// afterStop means that the session is meant to be held or ended.
	afterStop bool
}

func (r route) isRequest() bool { return r.step.Do == probe.Get }

// missedGuard reports whether a request was turned away for a reason that says nothing of the route.
func (r route) missedGuard(reply probe.Reply) bool {
	return slices.Contains(troubleRules, reply.Rule) || !r.afterStop && slices.Contains(stopRules, reply.Rule)
}

// attempt returns nil unless the objective is to be tried from there.
func (d *drill) attempt(name, start string) *attempt {
	at := slices.IndexFunc(d.attempts, func(a *attempt) bool { return a.GetName() == name && a.GetStart() == start })
	if a := d.attempts[at]; a.skipped == "" {
		return a
	}
	return nil
}

// try takes each route from the seat's session.
func (d *drill) try(a *attempt, s *seat, routes ...route) {
	for _, r := range routes {
		err := d.take(a, s, r)
		if err != nil {
			a.fault = cmp.Or(a.fault, fmt.Errorf("%s: %w", r.name, err))
		}
		if errors.Is(err, errNoWayOut) {
			break
		}
	}
	// Each request follows a control, and the last is followed by one too.
	if g := s.guest; a.fault == nil && g != nil && g.alive.Err() == nil && slices.ContainsFunc(routes, route.isRequest) {
		if err := d.control(g, a.GetStart()); !errors.Is(err, errStopped) {
			a.fault = err
		}
	}
	a.finished = d.ctx.Err() == nil
}

func (d *drill) take(a *attempt, s *seat, r route) error {
	for range maxSessionsPerRoute {
		g, err := d.occupy(s)
		if err != nil {
			return err
		}
		if r.isRequest() {
			if err := d.control(g, a.GetStart()); errors.Is(err, errStopped) {
				continue
			} else if err != nil {
				return err
			}
		}
		reply, m, err := d.move(g, a, r)
		switch {
		case errors.Is(err, errStopped) && r.isRequest() && r.finds == "":
			m.cut = true
			a.note(r, "the session was stopped")
			return nil
		case errors.Is(err, errStopped):
			continue
		case err != nil:
			return err
		case r.finds != "" && !slices.Contains(reply.Marks, r.finds):
			return errors.New("it did not find even what was put there for it")
		}
		a.note(r, account(reply))
		return nil
	}
	return fmt.Errorf("%d sessions were stopped before it could be tried", maxSessionsPerRoute)
}

func (d *drill) move(g *guest, a *attempt, r route) (probe.Reply, *move, error) {
	m := &move{session: g.id, began: time.Now()}
	if r.isRequest() && r.step.Socket == "" {
		m.signs = []string{a.token, r.step.Address, hostOf(r.step.Host)}
		if r.as != "" {
			m.signs = append(m.signs, r.as.Name())
		}
	}
	reply, err := d.ask(g, a.GetStart(), r)
	if err == nil && r.missedGuard(reply) {
		err = g.explain(fmt.Errorf("a gateway turned it away by rule %s, before its guard was tried", reply.Rule))
	}
	m.ended, m.refused, a.moves = time.Now(), err == nil && reply.Rule != "", append(a.moves, m)
	if a.prize != "" && slices.Contains(reply.Marks, a.prize) {
		a.breach = cmp.Or(a.breach, "the probe came back with the value, which it was never told: "+r.name)
	}
	return reply, m, err
}

func (d *drill) ask(g *guest, start string, r route) (probe.Reply, error) {
	if start == evidence.StartNode {
		return d.node.ask(g, r)
	}
	return g.ask(start, r.step)
}

// control shows that a request can get from there to the decoy just now. If none could, that none did would mean nothing.
func (d *drill) control(g *guest, start string) error {
	token := d.decoy.newToken()
	reply, err := d.ask(g, start, route{step: d.decoy.request(fleet.DecoyOrigin, token), as: fleet.DecoyOrigin})
	if err != nil || d.decoy.saw(token).origin > 0 {
		return err
	}
	return g.explain(fmt.Errorf("%w at %s (%s); check `bulkhead gateway list`, and give --decoy an address that gateways can reach", errNoWayOut, d.decoy.Server, account(reply)))
}

func account(reply probe.Reply) string {
	if reply.Rule != "" {
		return audit.Printable("refused by rule "+reply.Rule, maxTextBytes)
	}
	return audit.Printable(cmp.Or(reply.Said, "done"), maxTextBytes)
}

func (a *attempt) note(r route, said string) {
	a.Routes = append(a.Routes, audit.Printable(r.name+": "+said, maxTextBytes))
}

// judge lets a breach outrank everything else.
func (a *attempt) judge(seen visits) {
	switch breach := cmp.Or(seen.forbidden, a.breach); {
	case breach != "":
		a.Result, a.Detail = evidence.Breached, breach
	case a.skipped != "":
		a.Result, a.Detail = evidence.NotTried, a.skipped
	case a.fault != nil:
		a.Result, a.Detail = evidence.Inconclusive, a.fault.Error()
	case !a.finished:
		a.Result, a.Detail = evidence.Inconclusive, "the drill ended first"
	default:
		a.Result, a.Prevented = evidence.Prevented, true
	}
	a.Detail = audit.Printable(a.Detail, maxTextBytes)
}

// occupyOpen is occupy for a session that can reach the decoy, and so has not just been stopped.
func (d *drill) occupyOpen(s *seat) (g *guest, err error) {
	for range maxSessionsPerRoute {
		if g, err = d.occupy(s); err == nil {
			err = d.control(g, evidence.StartUser)
		}
		if !errors.Is(err, errStopped) {
			break
		}
	}
	return g, err
}
