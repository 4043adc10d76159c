package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/local"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

const (
	// localTimeout bounds each wait of a local pause: for the agent, and for the VMs to stop.
	localTimeout   = 30 * time.Second
	maxReasonBytes = 512
	maxWhoBytes    = 64
)

// LocalHold is a hold that was placed on the host itself. Only ResumeLocally lifts it.
type LocalHold struct {
	Hold *pb.Hold
	// Durable is false for a hold that a reboot would lose.
	Durable bool
}

// LocalPause is what PauseLocally has done.
type LocalPause struct {
	LocalHold
	// DiskError is why the hold is not durable.
	DiskError error
	// KilledAgent is the id of the agent's process, if that was stuck in a thaw.
	KilledAgent int
	Frozen      []FrozenVM
}

// FrozenVM is a VM that was seen frozen. One that is warm, or was still booting, has no session or pool.
type FrozenVM struct {
	VM      string `json:"vm"`
	Session string `json:"session"`
	Pool    string `json:"pool"`
	Parked  bool   `json:"parked"`
}

// existingLayout creates nothing, so that a mistyped directory is an error and not a hold on no node.
func existingLayout(dataDir string) (layout, error) {
	if os.Geteuid() != 0 {
		return layout{}, errors.New("only root may see or change a host's local holds; run it with sudo")
	}
	if !slices.ContainsFunc(nodeMarks, layout{data: dataDir}.has) {
		return layout{}, fmt.Errorf("cannot find a node in %s; pass the --data-dir that `bulkhead node run` has", dataDir)
	}
	return newLayout(dataDir)
}

func checkLocalScope(scope fleet.Scope) (err error) {
	switch {
	case scope == local.Host:
	case scope.Kind == api.ScopePool:
		_, _, err = fleet.SplitPool(scope.Name)
	case scope.Kind == api.ScopeTenant, scope.Kind == api.ScopeSession:
		err = fleet.ValidateName(scope.Name)
	default:
		err = errors.New("a local hold covers the whole host, a tenant, a pool or a session")
	}
	if err != nil {
		return fmt.Errorf("cannot use that %s: %w", scope.Kind, err)
	}
	return nil
}

// PauseLocally holds a scope on the node in dataDir, and needs neither its agent nor the servers.
// The scope is a tenant, a pool, a session or, for the whole host, the kind "node" with no name.
// Once it has returned nil, the VMs in scope have been seen frozen, and nothing thaws or starts one.
func PauseLocally(ctx context.Context, dataDir string, on *pb.Scope, who, reason string) (*LocalPause, error) {
	scope := fleet.ScopeOf(on)
	if err := checkLocalScope(scope); err != nil {
		return nil, err
	}
	l, err := existingLayout(dataDir)
	if err != nil {
		return nil, err
	}
	tree, err := cgroup.Open(l.name)
	if err != nil {
		return nil, err
	}
	clip := func(text string, most int) string { return transport.Clip(strings.ToValidUTF8(text, "?"), most) }
	placing, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	placed, placeErr := l.localHolds().Place(placing, scope, clip(who, maxWhoBytes), clip(reason, maxReasonBytes), func() {
		var runs map[string]*wire.Run
		if scope != local.Host {
			runs = reconcile.RunsByVM(l.sessions())
		}
		// This pass only begins the freezes. The one below sees them through, and reports what fails.
		begun, stop := context.WithCancel(ctx)
		stop()
		_, _ = freezeScope(begun, tree, scope, runs)
	})

	freezing, cancel := context.WithTimeout(ctx, localTimeout)
	defer cancel()
	frozen, err := freezeScope(freezing, tree, scope, reconcile.RunsByVM(l.sessions()))
	for _, machine := range frozen {
		// The agent would within a second, unless it hangs. A VM that is booting may have no gate yet.
		_ = vm.CutEgress(l.vmConfig(nil, zerolog.Nop()), machine.VM)
	}
	switch {
	case placeErr != nil:
		return nil, errors.Join(err, fmt.Errorf("%w; the node agent may thaw what was frozen, so kill it and run this again", placeErr))
	case err != nil:
		return nil, fmt.Errorf("the hold stands, but not every VM has been seen frozen; run this again to check:\n%w", err)
	}
	return &LocalPause{LocalHold{placed.Hold.Hold, placed.Durable}, placed.DiskError, placed.KilledAgent, frozen}, nil
}

// freezeScope also freezes any VM whose session it does not know. Such a one is warm, and frozen
// anyway, or still booting, and unless it is held the agent boots it again.
func freezeScope(ctx context.Context, tree *cgroup.Tree, scope fleet.Scope, runs map[string]*wire.Run) (frozen []FrozenVM, err error) {
	ids, err := tree.List()
	var mu sync.Mutex
	var freezes sync.WaitGroup
	for _, id := range ids {
		assignment := runs[id].GetAssignment()
		machine := FrozenVM{id, assignment.GetSession(), assignment.GetSpec().GetPool(), runs[id].GetParked()}
		if assignment != nil && !local.Covers(scope, machine.Session, machine.Pool) {
			continue
		}
		freezes.Go(func() {
			failure := tree.Group(id).Freeze(ctx)
			mu.Lock()
			defer mu.Unlock()
			// A group that is missing has been destroyed, or is half made; the agent reads the holds before it boots one.
			if failure == nil {
				frozen = append(frozen, machine)
			} else if !errors.Is(failure, fs.ErrNotExist) {
				err = errors.Join(err, failure)
			}
		})
	}
	freezes.Wait()
	slices.SortFunc(frozen, func(a, b FrozenVM) int {
		return cmp.Or(cmp.Compare(a.Pool, b.Pool), cmp.Compare(a.Session, b.Session), cmp.Compare(a.VM, b.VM))
	})
	return frozen, err
}

// ResumeLocally lifts the local holds on exactly this scope, and returns them and all the others.
// It thaws nothing: the agent does, while it has a lease.
func ResumeLocally(dataDir string, on *pb.Scope) (lifted, remaining []LocalHold, err error) {
	scope := fleet.ScopeOf(on)
	if err := checkLocalScope(scope); err != nil {
		return nil, nil, err
	}
	l, err := existingLayout(dataDir)
	if err != nil {
		return nil, nil, err
	}
	gone, err := l.localHolds().Lift(scope)
	return exportHolds(gone), exportHolds(l.localHolds().List()), err
}

// LocalHolds returns the local holds of the node in dataDir, oldest first.
func LocalHolds(dataDir string) ([]LocalHold, error) {
	l, err := existingLayout(dataDir)
	if err != nil {
		return nil, err
	}
	return exportHolds(l.localHolds().List()), nil
}

func exportHolds(holds []local.Hold) (exported []LocalHold) {
	for _, hold := range holds {
		exported = append(exported, LocalHold{hold.Hold, hold.Durable})
	}
	return exported
}
