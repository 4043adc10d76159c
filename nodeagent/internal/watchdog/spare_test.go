package watchdog

import (
	"fmt"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

func TestSparesOnlyWhatItWasLastTold(t *testing.T) {
	n := newNode(t)
	stop := n.guard(t)
	n.lease(t, maxExtension)
	kept, dropped, other := n.startVM(t, "kept"), n.startVM(t, "dropped"), n.startVM(t, "other")

	must(t, n.client.Extend(t.Context(), host.Uptime(), "kept", "dropped"))
	awaitFrozen(t, other)
	wantRunning(t, dropped)
	must(t, n.client.Extend(t.Context(), host.Uptime(), "kept", "other"))
	awaitFrozen(t, dropped)
	wantRunning(t, kept)
	if !isFrozen(t, other) {
		t.Error("sparing a frozen VM thawed it")
	}

	must(t, stop())
	if !isFrozen(t, kept) {
		t.Error("the spared VM runs on unguarded")
	}
	must(t, kept.Thaw())
	n.guard(t)
	awaitFrozen(t, kept)
}

func TestTooManyToSpareCostsNoLease(t *testing.T) {
	path, listener := listenAt(t)
	awaitFreeze := serveOneGroup(t, listener)
	var spare []string
	for i := range maxSpared {
		spare = append(spare, fmt.Sprintf("%064d", i))
	}
	must(t, newClient(t, path).Extend(t.Context(), 0, append(spare, "a")...))
	awaitFreeze()
	awaitFreeze()
}
