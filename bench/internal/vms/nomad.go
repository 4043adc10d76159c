package vms

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/nomadtest"
)

const (
	// These are free, because the network namespace is the suite's own.
	serverPort, clientPort = 14646, 14649
	nomadServer            = `server {
  enabled          = true
  bootstrap_expect = 1
  heartbeat_grace  = "5m"
}`
	rawExec = `
plugin "raw_exec" {
  config { enabled = true }
}`
	// signalTimeout is far beyond any time that is worth reporting.
	signalTimeout = time.Minute
)

// A task has an allocation to itself, and a connection of its own to the Nomad client.
type task struct {
	client     *nomad.Client
	allocation *nomad.Allocation
	pid        int
}

type tasks []task

func timeSignals(ctx context.Context, b *measure.Bench, build rig.NomadBuild, count int) (none measure.Figure, err error) {
	dir, err := b.TempDir("nomad")
	if err != nil {
		return none, err
	}
	giveBack, err := nomadtest.BorrowCgroups()
	if err != nil {
		return none, err
	}
	defer func() {
		// What a client starts outlives it.
		err = errors.Join(err, devfleet.Until(context.WithoutCancel(ctx), func() error { return nomadtest.KillProcessesIn(dir) }), giveBack())
	}()
	server, err := rig.StartNomad(ctx, build, filepath.Join(dir, "server"), serverPort, nomadServer)
	if err != nil {
		return none, err
	}
	defer server.Kill()
	if err := server.AwaitSigningKey(ctx); err != nil {
		return none, err
	}
	client, err := rig.StartNomad(ctx, build, filepath.Join(dir, "client"), clientPort, nomadtest.ClientConfig(server.RPC, "raw_exec")+rawExec)
	if err != nil {
		return none, err
	}
	defer client.Kill()
	all, err := runTasks(ctx, client, dir, count)
	if err != nil {
		return none, err
	}
	// The first opens the connections.
	if _, err := all.stopAndContinue(ctx); err != nil {
		return none, err
	}
	s := newSeries(b, fmt.Sprintf("Nomad %s: SIGSTOP to %d tasks", build.Version, count), "", pauses, all.stopAndContinue)
	err = takeTurns(ctx, b, s)
	return s.Figure, err
}

func runTasks(ctx context.Context, agent *rig.NomadAgent, dir string, count int) (all tasks, _ error) {
	const name = "idle"
	spec := nomad.NewTask(name, "raw_exec").SetConfig("command", idleCommand[0]).SetConfig("args", idleCommand[1:]).
		Require(&nomad.Resources{CPU: new(20), MemoryMB: new(32)})
	group := nomad.NewTaskGroup(name, count).AddTask(spec).RequireDisk(&nomad.EphemeralDisk{SizeMB: new(128)})
	if _, _, err := agent.API.Jobs().Register(nomad.NewBatchJob(name, name, "global", nomad.JobDefaultPriority).AddDatacenter("dc1").AddTaskGroup(group), nil); err != nil {
		return nil, err
	}
	var running []*nomad.AllocationListStub
	err := devfleet.Until(ctx, func() error {
		listed, _, err := agent.API.Jobs().Allocations(name, false, nil)
		running = slices.DeleteFunc(listed, func(a *nomad.AllocationListStub) bool { return a.ClientStatus != nomad.AllocClientStatusRunning })
		if err == nil && len(running) != count {
			err = fmt.Errorf("%d of %d tasks run", len(running), count)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	for _, allocation := range running {
		client, clientErr := agent.NewClient()
		pids, err := nomadtest.ProcessesIn(filepath.Join(dir, "client/data/alloc", allocation.ID))
		pids = slices.DeleteFunc(pids, func(pid int) bool { return processOf(pid).name != filepath.Base(idleCommand[0]) })
		if clientErr != nil || len(pids) != 1 {
			return nil, errors.Join(fmt.Errorf("allocation %s has the tasks %v", allocation.ID, pids), clientErr, err)
		}
		all = append(all, task{client, &nomad.Allocation{ID: allocation.ID}, pids[0]})
	}
	return all, nil
}

func (all tasks) stopAndContinue(ctx context.Context) (time.Duration, error) {
	began := time.Now()
	if err := all.signal(ctx, "SIGSTOP", true); err != nil {
		return 0, err
	}
	took := time.Since(began)
	time.Sleep(rest)
	err := all.signal(ctx, "SIGCONT", false)
	time.Sleep(resumeRest)
	return took, err
}

func (all tasks) signal(ctx context.Context, name string, wantStopped bool) error {
	ctx, cancel := context.WithTimeout(ctx, signalTimeout)
	defer cancel()
	var signals errgroup.Group
	for _, t := range all {
		signals.Go(func() error {
			if err := t.client.Allocations().Signal(t.allocation, new(nomad.QueryOptions).WithContext(ctx), "", name); err != nil {
				return err
			}
			return rig.Poll(ctx, 100*time.Microsecond, func() error {
				if state := processOf(t.pid).state; state == "" || (state == "T") != wantStopped {
					return fmt.Errorf("after %s, process %d has the state %q", name, t.pid, state)
				}
				return nil
			})
		})
	}
	return signals.Wait()
}
