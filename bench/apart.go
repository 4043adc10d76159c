package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

// orderEnv has this program run one suite. Its value is an order, as JSON.
const orderEnv = "BULKHEAD_BENCH_SUITE"

// tidyTime is how long an interrupted suite has to end what it started.
const tidyTime = time.Minute

type order struct {
	Suite string
	Bench measure.Bench
}

func (o order) findingsFile() string { return o.Bench.Dir + "/findings.json" }

// runApart runs a suite in a new process, so that it inherits no heap, and can have namespaces of its own.
func runApart(ctx context.Context, suite measure.Suite, bench measure.Bench, parent string) (_ outcome, err error) {
	if suite.Isolated && os.Geteuid() != 0 {
		return outcome{}, errors.New("it needs root, for namespaces of its own; run it with `make bench`")
	}
	self, err := os.Executable()
	if err != nil {
		return outcome{}, err
	}
	if bench.Dir, err = os.MkdirTemp(parent, "bench-"); err != nil {
		return outcome{}, err
	}
	order := order{suite.Name, bench}
	encoded, err := json.Marshal(order)
	if err != nil {
		return outcome{}, err
	}
	cmd := exec.CommandContext(ctx, self)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), orderEnv+"="+string(encoded)), os.Stderr, os.Stderr
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, tidyTime
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	if suite.Isolated {
		cmd.SysProcAttr.Unshareflags = unix.CLONE_NEWNET | unix.CLONE_NEWNS
	}
	runtime.LockOSThread() // Pdeathsig follows the thread.
	defer runtime.UnlockOSThread()

	result := outcome{Suite: suite.Name, Began: time.Now().UTC(), Runs: bench.Runs, Commit: commit(), Machine: thisMachine(), LoadBefore: measure.LoadAverage()}
	if err := cmd.Run(); err != nil {
		return outcome{}, fmt.Errorf("%w; its logs and data are in %s", err, bench.Dir)
	}
	result.Seconds, result.LoadAfter = time.Since(result.Began).Seconds(), measure.LoadAverage()
	if err := readJSON(order.findingsFile(), &result.Findings); err != nil {
		return outcome{}, err
	}
	return result, os.RemoveAll(bench.Dir)
}

// obey is the other side of runApart.
func obey(ctx context.Context, encoded string) error {
	var order order
	if err := errors.Join(json.Unmarshal([]byte(encoded), &order), os.Unsetenv(orderEnv)); err != nil {
		return err
	}
	chosen, err := choose(order.Suite)
	if err != nil {
		return err
	}
	if chosen[0].Isolated {
		if err := furnishNamespaces(); err != nil {
			return fmt.Errorf("cannot set up its namespaces: %w", err)
		}
	}
	if err := chosen[0].Run(ctx, &order.Bench); err != nil {
		return err
	}
	if err := order.Bench.Findings.Check(); err != nil {
		return err
	}
	return writeJSON(order.findingsFile(), order.Bench.Findings)
}

func furnishNamespaces() error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	// The mounts are cut off from the host's already, and are now shared anew, as containerd's shims need.
	return errors.Join(netlink.LinkSetUp(loopback), unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""))
}
