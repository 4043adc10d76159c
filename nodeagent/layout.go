package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/containerd"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/datadir"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/local"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/watchdog"
)

// layoutVersion covers the files that have no version inside, and where each file is. Only the agent checks it:
// whatever freezes VMs must never refuse.
const layoutVersion = 1

// layout says where a node keeps things. Its cgroups and sockets are named after its data directory,
// so the agent, the watchdog and a wipe find them with nothing else to go on.
type layout struct{ data, name string }

func newLayout(dataDir string) (layout, error) {
	if os.Geteuid() != 0 {
		return layout{}, errors.New("a node needs root, to make cgroups and network namespaces; run it with sudo")
	}
	dir, err := filepath.Abs(dataDir)
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return layout{}, fmt.Errorf("cannot use data directory %s: %w", dataDir, err)
	}
	return layout{data: dir, name: datadir.Name(dir)}, nil
}

func (l layout) enrolment() string      { return datadir.Enrolment(l.data) }
func (l layout) sessions() string       { return datadir.Sessions(l.data) }
func (l layout) logs() string           { return filepath.Join(l.data, "logs") }
func (l layout) watchdogSocket() string { return filepath.Join("/run/bulkhead", l.name+".watchdog") }

func (l layout) localHolds() local.Store {
	return local.Store{DataDir: l.data, RunDir: "/run/bulkhead", Name: l.name}
}

func (l layout) vmConfig(runtime vm.Runtime, log zerolog.Logger) vm.Config {
	return vm.Config{
		Name: l.name, StateDir: l.data, RunDir: filepath.Join("/run/bulkhead", l.name),
		Runtime: runtime, Reaper: containerd.Reaper(l.data, log), Log: log,
	}
}

// RunWatchdog freezes the VMs of the node in dataDir whenever that node's lease has ended, and when
// ctx does. It must run in a process of its own, and a node takes no work without it.
func RunWatchdog(ctx context.Context, dataDir string, log zerolog.Logger) error {
	l, err := newLayout(dataDir)
	if err != nil {
		return err
	}
	return watchdog.Run(ctx, watchdog.Config{Socket: l.watchdogSocket(), Tree: l.name, Log: log})
}

// DestroyVMs destroys every VM of the node in dataDir, whose agent must not be running. The next
// agent reports their sessions as failed.
func DestroyVMs(ctx context.Context, dataDir string, log zerolog.Logger) error {
	l, err := newLayout(dataDir)
	if err != nil {
		return err
	}
	unlock, err := durable.LockDir(l.data)
	if err != nil {
		return fmt.Errorf("%w; stop the node agent first", err)
	}
	defer unlock()
	watchdog.RemoveStale(l.watchdogSocket())
	l.localHolds().RemoveFence()
	return errors.Join(vm.Wipe(ctx, l.vmConfig(nil, log)), reconcile.FailAll(l.sessions(), "its node was shut down"))
}
