//go:build lab

package e2e

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestLabAParkedVMLeavesItsCores(t *testing.T) {
	onEachRuntime(t, func(t *testing.T, f *fleet) { f.checkReservedCore(t) })
}

func TestLabCPUGoesOffline(t *testing.T) {
	if !inLab() {
		t.Fatal("it takes a CPU offline, so it runs only in the lab: `make test-lab`")
	}
	f := startFleetOn(t, runc(t))
	kept, lost := f.twoTenants()
	if cpusOf(lost).Contains(0) { // CPU 0 cannot go.
		kept, lost = lost, kept
	}
	setOnline := func(state string) {
		for _, cpu := range slices.Backward(cpusOf(lost).List()) {
			check(t, os.WriteFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/online", cpu), []byte(state), 0))
		}
	}
	t.Cleanup(func() { setOnline("1") })

	setOnline("0")
	f.await(lost.GetId(), api.SessionFailed)
	testkit.Eventually(t, func() error {
		if node := f.node("node-1"); node.GetCores() != 1 || node.GetState() != api.NodeReady {
			return fmt.Errorf("the node is %v, want it ready with one core", node)
		}
		return nil
	})
	waiting := f.detach("demo/default", counter)
	f.awaitObstacle(waiting, "cores")
	f.awaitCounting(kept.GetId())

	setOnline("1")
	f.wantApart(f.await(waiting, api.SessionRunning), kept)
}
