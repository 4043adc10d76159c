package reconcile

import (
	"context"
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
)

// How often a VM's cpuset is checked. A node may have a great many that are parked, and they do not run.
const (
	confinePeriod       = 2 * time.Second
	parkedConfinePeriod = 10 * time.Second
)

// tendCores is all that moves a booted VM: it parks it, wakes it, and in between holds it to its
// CPUs. It returns when ctx ends, or the VM can no longer be held there.
func (w *worker) tendCores(ctx context.Context) (err error) {
	for err == nil {
		w.r.mu.Lock()
		seat := w.s.seat
		w.r.mu.Unlock()
		switch seat {
		case seated:
			err = w.stay(ctx)
		case moving:
			err = w.leave(ctx)
		case parked:
			err = w.awaitWake(ctx)
		}
	}
	return err
}

// stay returns nil once the VM is to leave its cores.
func (w *worker) stay(ctx context.Context) error {
	idle := w.watchIdleness()
	displaced := func() bool {
		if !w.s.onItsCores() {
			w.s.seat = moving
		}
		return w.s.seat == moving
	}
	for confined := time.Now(); ; {
		if done, err := w.r.awaitFor(ctx, min(idle.untilSample(), confinePeriod), displaced); done || err != nil {
			return err
		}
		if idle.sample() {
			if w.tryToPark(ctx, idle.since) {
				return w.vacate()
			}
			idle.since = time.Now()
		}
		if time.Since(confined) >= confinePeriod {
			if err := w.confine(); err != nil {
				return err
			}
			confined = time.Now()
		}
	}
}

func (w *worker) confine() error {
	repaired, err := w.machine.Confine()
	if err != nil {
		return fmt.Errorf("its VM could not be kept on its cores: %w", err)
	}
	if repaired {
		w.log.Warn().Str("event", "affinity_repaired").Msg("the VM's CPUs were changed from outside, and have been restored")
		w.r.record(w.assignment, audit.KindPlacement, "repair", "the VM's CPUs were changed from outside")
	}
	return nil
}
