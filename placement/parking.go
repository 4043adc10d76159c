package placement

import (
	"errors"
	"fmt"
	"math"
)

// Sessions that park take turns on the cores that no other kind of session keeps. A node takes
// ParkedPerCore of them for each such core. It counts one even if there is none, so that a few parked
// sessions keep no core idle.

func (k *groupKey) takesTurns() bool { return k.parks && !k.warm }

// turns is how many more sessions that park the node takes.
func (n *node) turns() int { return max(len(n.cores)-n.keptCores, 1)*n.parkedPerCore - n.takingTurns }

// coresToKeep is how many more cores may go to sessions that never park.
func (n *node) coresToKeep() int {
	if n.takingTurns <= n.parkedPerCore {
		return math.MaxInt
	}
	return max(len(n.cores)-n.keptCores-divideUp(n.takingTurns, n.parkedPerCore), 0)
}

// leavesTurns reports whether the bound holds once r has taken this many cores from others. A warm VM
// counts for nothing, but is of no use where its pool's sessions would be refused.
func (o *offer) leavesTurns(r *Request, cores int) bool {
	if r.Parks {
		return o.turns > 0
	}
	return cores <= o.coresToKeep
}

// Park frees the cores of a session that parks, or of a warm VM, and leaves it the rest. It reports
// whether there were any to free.
func (c *Cluster) Park(session string) bool {
	s := c.sessions[session]
	if s == nil || s.parked() || !s.group.parks && !s.group.warm {
		return false
	}
	c.reseat(s, nil)
	c.listWarm(s)
	return true
}

// PlaceWake decides which CPUs of its node a parked session should get, or returns the rule that
// refuses it any. It changes nothing.
func (c *Cluster) PlaceWake(session string) ([]int, Rule) {
	s := c.sessions[session]
	if s == nil || !s.parked() || s.group.warm {
		return nil, RuleInvalidRequest
	}
	n, r := s.group.node, s.request()
	if r.VCPUs > len(n.threads) {
		return nil, RuleTooLarge
	}
	p := newPicker(n, &r)
	p.home = s.memory
	switch idle, open := p.countThreads(); {
	case idle < p.fresh:
		return nil, RuleCores
	case open < p.fresh:
		return nil, RuleCPUIsolation
	}
	cores := p.pick(c.CoresLeft(r.Tenant)) // It has kept the rest of its quota.
	if cores == nil {
		return nil, RuleQuotaCores
	}
	return n.cpusOf(cores), ""
}

// WakesInTurn reports whether a parked session would have cores if every session on its node that can
// park did. If not, it waits for one to end, which may take any time.
func (c *Cluster) WakesInTurn(session string) bool {
	s := c.sessions[session]
	if s == nil {
		return false
	}
	n, threads := s.group.node, 0
	for i := range n.cores {
		if core := &n.cores[i]; n.isOpen(core, nil, IsolateCore) || core.owner != nil && (core.owner.parks || core.owner.warm) {
			threads += len(core.cpus)
		}
	}
	return threads >= s.vcpus
}

// Wake gives a parked session cores again. The CPUs are as untrusted as in Assign.
func (c *Cluster) Wake(session string, cpus []int) error {
	s := c.sessions[session]
	cores, err := c.checkWake(s, cpus)
	if err != nil {
		return fmt.Errorf("cannot wake session %q: %w", session, err)
	}
	c.reseat(s, cores)
	return nil
}

func (c *Cluster) checkWake(s *session, cpus []int) ([]int, error) {
	if s == nil || !s.parked() || s.group.warm {
		return nil, errors.New("it is not parked")
	}
	n, r := s.group.node, s.request()
	cores, err := n.checkCPUs(&r, cpus)
	switch {
	case err != nil:
		return nil, err
	case len(cores) == 0:
		return nil, errors.New("it is given no cores")
	case n.coreCost(n.groupOf(&r), r.Isolation, cores) > c.CoresLeft(r.Tenant):
		return nil, errors.New(RuleQuotaCores.Describe())
	}
	return cores, nil
}

func (c *Cluster) reseat(s *session, cores []int) {
	n, r, former := s.group.node, s.request(), s.group
	c.unindex(n)
	freed := n.unseat(s)
	c.indexGroup(former)
	c.charge(r.Tenant, Usage{Cores: n.seat(s, &r, cores) - freed})
	c.indexGroup(s.group)
	c.index(n)
}
