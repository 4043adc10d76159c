package reconcile

import (
	"strings"
	"sync"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/local"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// holdLocally does what `node local pause` does, given the sessions in scope.
func (n *node) holdLocally(scope fleet.Scope, covered ...string) {
	n.t.Helper()
	_, err := n.Local.Place(n.t.Context(), scope, "root", "", func() {})
	must(n.t, err)
	for _, id := range covered {
		must(n.t, n.groups[id].Freeze(n.t.Context()))
	}
}

func (n *node) liftLocally(scope fleet.Scope) {
	n.t.Helper()
	_, err := n.Local.Lift(scope)
	must(n.t, err)
}

func (n *node) renewal() *wire.RenewRequest {
	request := &wire.RenewRequest{}
	n.Describe(request)
	return request
}

func TestALocalHoldLastsUntilItIsLifted(t *testing.T) {
	n := newNode(t)
	n.place("held", poolA)
	n.place("free", poolB)
	n.runAll()
	acme := fleet.Scope{Kind: api.ScopeTenant, Name: "acme"}

	// An agent that has yet to read the hold does not thaw.
	n.reading.Lock()
	letRead := sync.OnceFunc(n.reading.Unlock)
	defer letRead()
	n.holdLocally(acme, "held")
	held := n.wantStill("held")
	n.lease()
	letRead()
	held()

	// Nor does a resume, a restart or a fresh lease; and nothing new starts.
	n.place("later", poolA)
	n.Apply(n.snapshot(poolA))
	n.Apply(n.snapshot())
	n.restart()
	n.Apply(n.snapshot())
	n.lease()
	n.wantRunning("free")
	elapsed := n.elapsed("held")
	n.passes()
	held()
	if machines, _ := n.Host.List(); len(machines) != 2 || n.elapsed("held") != elapsed {
		t.Errorf("the host has %v, and the held lifetime went from %s to %s", machines, elapsed, n.elapsed("held"))
	}
	if told := n.renewal(); len(told.GetLocalHolds()) != 1 || told.GetLocalHolds()[0].GetKind() != api.HoldLocal || told.GetProblem() != "" {
		t.Errorf("the servers are told %v, want one local hold and no problem", told)
	}

	// The agent enforces a hold on the whole host by itself too, and turns work away.
	n.holdLocally(local.Host)
	n.until("everything is frozen", func() bool { return n.frozen("free") })
	if told := n.renewal(); told.GetLocalHolds()[1].GetScope().GetName() != "n" || !strings.Contains(told.GetProblem(), "local hold") {
		t.Errorf("the servers are told %v, want a hold on node n and a problem", told)
	}

	// Lifting thaws nothing without a lease.
	n.endLease()
	n.liftLocally(local.Host)
	n.liftLocally(acme)
	n.until("the agent has noticed", func() bool { return len(n.renewal().GetLocalHolds()) == 0 })
	n.passes()
	held()
	n.lease()
	n.wantRunning("held")
	n.awaitStart("later")
}

func TestALocalHoldCoversABootInFlight(t *testing.T) {
	n := newNode(t)
	release := n.stall(&n.starts)
	n.place("held", poolA)
	n.place("bystander", poolB)
	n.Apply(n.snapshot())
	n.lease()
	var booting []string
	n.until("both are booting", func() bool {
		booting, _ = n.tree.List()
		return n.HasGuest("held") && n.HasGuest("bystander") && len(booting) == 2
	})

	// The command cannot tell whose these VMs are, and freezes both.
	session := fleet.Scope{Kind: api.ScopeSession, Name: "held"}
	n.holdLocally(session)
	for _, id := range booting {
		must(t, n.tree.Group(id).Freeze(t.Context()))
	}
	release()
	n.awaitStart("bystander")
	n.until("the held VM is gone", func() bool {
		machines, _ := n.Host.List()
		return len(machines) == 1
	})
	if status := n.status("held"); status != nil {
		t.Fatalf("the held session reports %v", status)
	}
	n.liftLocally(session)
	n.awaitStart("held")
}

func TestARenewalNamesTheClaim(t *testing.T) {
	config, dir := Config{Host: newNode(t).Host}, t.TempDir()
	for _, a := range []*admission{
		admitting(t, testNode(placement.Claimable), dir, onCPUs("a", "acme", 1, 4)),
		admitting(t, testNode(placement.Claimable), dir),
	} {
		if told := (&node{Reconciler: &Reconciler{Config: config, admission: a}}).renewal(); told.GetClaimedBy() != "acme" {
			t.Errorf("the servers are told %v, want the claim of acme", told)
		}
	}
}
