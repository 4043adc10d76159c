package reconcile

import (
	"context"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// session is what converge and a worker share. The reconciler's lock guards it.
type session struct {
	assignment *wire.Assignment
	// doom interrupts the worker, which then destroys the VM.
	doom   context.CancelCauseFunc
	doomed bool
	// keep means that the VM goes to the Keeper before it is destroyed.
	keep bool
	// unlisted means that the servers have dropped it, so it is forgotten once its VM is gone.
	unlisted bool

	// vm is set from the moment that its cgroup exists until it is frozen for destruction.
	vm *vm.VM
	// cancelBoot is set while the VM boots.
	cancelBoot context.CancelFunc
	frozen     bool
	// confirmed is when the kernel last said so, or zero if it may have run since. ForTurn means that it was frozen for want of cores.
	confirmed time.Time
	forTurn   bool
	// loose means that the VM is out of converge's hands, not known to be frozen, and not yet destroyed.
	loose bool
	// dying is when its destruction began, for as long as that lasts.
	dying time.Time
	// The guest's clock is behind until it has been set after the latest thaw.
	thaws, clockSetAfter int
	// elapsed is how much of its ttl it has used, and timeoutFrom what that was when its timeout began.
	elapsed, timeoutFrom time.Duration

	turn turn
	seat seat
	// offer is set while a warm VM can be claimed.
	offer *warmVM
	// calls counts the clients' open calls, and lastCall is when one last ended.
	calls    int
	lastCall time.Time
	writing  activity
	// stirred means that the guest turned out to have something under way when it was parked.
	stirred bool
	// held is as of the last pass, and holds counts how often it has become true.
	held  bool
	holds int

	audience audience

	started   bool
	isolation string
	// outcome is set once nothing of the VM is left.
	outcome *wire.Outcome
}

func (s *session) condemn(cause error) {
	s.doomed = true
	s.doom(cause)
}
