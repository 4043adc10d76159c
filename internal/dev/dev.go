// Package dev runs a whole fleet on one machine: the real daemons, as children of one process.
package dev

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/nodeagent"
)

const (
	layoutVersion = 1
	// dirtyFile exists from when a fleet is ready until its VMs have been destroyed.
	dirtyFile = "dirty"
	// startTimeout covers a first start on a busy host, with its probe for KVM.
	startTimeout = 3 * time.Minute
	pollPeriod   = 50 * time.Millisecond
	wipeTimeout  = time.Minute
)

// Config describes a dev fleet.
type Config struct {
	Dir     string
	Servers int
	// Partitions has one entry for each node.
	Partitions []*pb.Partition
	// CPUs are split among the nodes: all that the process may use, if nil.
	CPUs    []int
	Lease   time.Duration
	Runtime nodeagent.RuntimeConfig
	// ServerFlags are passed on to each server.
	ServerFlags []string
	// Hosts are the gateway's.
	Hosts map[string][]netip.Addr
	// AlsoMetadata is the gateway's and the nodes', and the webhook the servers'.
	AlsoMetadata                  []netip.Prefix
	WebhookURL, WebhookSecretFile string
	// Ready is called once the fleet takes sessions.
	Ready func(Env, []*pb.Node)
	// Notify tells the user of anything else.
	Notify func(format string, args ...any)
}

type fleet struct {
	Config
	children *children
	client   *api.Client
	// e2bAddresses has one for each server.
	e2bAddresses []string
}

// Run returns once ctx has ended, and the daemons and their VMs with it.
func Run(ctx context.Context, config Config) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("a dev fleet needs root, to give each VM a cgroup and a network namespace; run `sudo bulkhead dev`")
	}
	shares, err := splitHost(config.CPUs, len(config.Partitions))
	if err != nil {
		return err
	}
	f := &fleet{Config: config}
	unlock, err := f.lockDir()
	if err != nil {
		return err
	}
	defer unlock()

	f.fetchGuestFiles(ctx)
	f.children = &children{dir: f.Dir, notify: f.Notify}
	if err := errors.Join(durable.Remove(f.path(envFile)), f.children.endLeftovers(), f.freezeVMs()); err != nil {
		return err
	}
	if err = f.start(ctx, shares); err == nil {
		<-ctx.Done()
		f.Notify("stopping the daemons and destroying their VMs")
	} else if ctx.Err() != nil {
		err = nil
	}
	f.children.stop("node", "watchdog", "gateway", "server")
	if _, absent := os.Stat(f.path(dirtyFile)); err != nil && absent == nil {
		f.Notify("any VMs of the run that was killed stay frozen until a start succeeds")
		return err
	}
	if failure := f.destroyVMs(func(string) bool { return true }); failure != nil {
		return errors.Join(err, failure)
	}
	return errors.Join(err, durable.Remove(f.path(envFile)), durable.Remove(f.path(dirtyFile)))
}

func (f *fleet) path(elements ...string) string {
	return filepath.Join(append([]string{f.Dir}, elements...)...)
}

func (f *fleet) lockDir() (unlock func(), err error) {
	if f.Dir, err = filepath.Abs(f.Dir); err != nil {
		return nil, err
	}
	if err := durable.CheckLayout(f.Dir, layoutVersion); err != nil {
		return nil, err
	}
	// Others may pass through, so that whoever ran sudo can reach the env file.
	if err := os.MkdirAll(f.Dir, 0o711); err != nil {
		return nil, fmt.Errorf("cannot use data directory %s: %w", f.Dir, err)
	}
	unlock, err = durable.LockDir(f.Dir)
	if errors.Is(err, durable.ErrLocked) {
		return nil, fmt.Errorf("a dev fleet is already running in %s; use that one, or pass another --data-dir", f.Dir)
	}
	return unlock, err
}

func (f *fleet) start(ctx context.Context, shares []share) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	env, err := f.startServers(ctx)
	if f.client != nil {
		defer f.client.Close()
	}
	if err != nil {
		return err
	}
	if err := f.seed(ctx); err != nil {
		return err
	}
	if env.E2BKey, err = f.e2bKey(ctx); err != nil {
		return err
	}
	if err := f.startGateway(ctx, env); err != nil {
		return err
	}
	nodes, err := f.startNodes(ctx, env, shares)
	if err != nil {
		return err
	}
	if err := errors.Join(durable.WriteFile(f.path(dirtyFile), nil, 0o600), env.write(f.Dir)); err != nil {
		return err
	}
	if uid, err := strconv.Atoi(os.Getenv("SUDO_UID")); err == nil {
		if err := os.Lchown(f.path(envFile), uid, -1); err != nil {
			return err
		}
	}
	f.children.announceDeaths()
	f.Ready(env, nodes)
	return nil
}

// await polls until check passes, and gives up at once if a child has died.
func (f *fleet) await(ctx context.Context, what string, check func() error) error {
	for {
		err := check()
		if err == nil {
			return nil
		}
		if death := f.children.firstDeath(); death != nil {
			return death
		}
		select {
		case <-time.After(pollPeriod):
		case <-ctx.Done():
			return fmt.Errorf("gave up waiting for %s: %w; the logs are in %s", what, err, f.Dir)
		}
	}
}

// eachNode visits the directory of every node that has ever run here, not only this run's.
func (f *fleet) eachNode(visit func(dir string) error) error {
	entries, err := os.ReadDir(f.Dir)
	for _, entry := range entries {
		if entry.IsDir() && roleOf(entry.Name()) == "node" {
			err = errors.Join(err, visit(f.path(entry.Name())))
		}
	}
	return err
}

// freezeVMs stops the VMs of a run that was killed, which nothing guards until this one has started.
// A watchdog that is told to end does just that.
func (f *fleet) freezeVMs() error {
	ended, end := context.WithCancel(context.Background())
	end()
	return f.eachNode(func(dir string) error { return nodeagent.RunWatchdog(ended, dir, zerolog.Nop()) })
}

func (f *fleet) destroyVMs(selected func(dir string) bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), wipeTimeout)
	defer cancel()
	return f.eachNode(func(dir string) error {
		if !selected(dir) {
			return nil
		}
		return nodeagent.DestroyVMs(ctx, dir, zerolog.Nop())
	})
}
