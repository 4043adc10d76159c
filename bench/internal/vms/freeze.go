package vms

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

const (
	// pauses is how many there are in a run, on each side.
	pauses = 11
	// resumeRest lets each side finish what follows a resume: Bulkhead sets the guests' clocks, and Nomad reports its events.
	resumeRest = 400 * time.Millisecond
)

func compareFreezes(ctx context.Context, b *measure.Bench) error {
	count := measure.Size(b, 32, 3)
	ours, err := timePauses(ctx, b, count)
	if err != nil {
		return err
	}
	var best measure.Figure
	for _, build := range rig.NomadBuilds {
		theirs, err := timeSignals(ctx, b, build, count)
		if err != nil {
			return fmt.Errorf("with Nomad %s: %w", build.Version, err)
		}
		b.Figure(theirs)
		if best.Runs == nil || measure.Median(theirs.Runs) < measure.Median(best.Runs) {
			best = theirs
		}
	}
	b.Ratio("pause_vs_nomad", measure.AtLeast(5), best, ours)
	return nil
}

// group is running VMs, which are all that their pool has.
type group struct {
	fleet
	pool     string
	freezers []freezer
}

func timePauses(ctx context.Context, b *measure.Bench, count int) (none measure.Figure, _ error) {
	dev, err := devfleet.Start(ctx, b, emulationFlags...)
	if err != nil {
		return none, err
	}
	defer dev.Close()
	agent, err := dev.PID("node-1")
	if err != nil {
		return none, err
	}
	empty, emptyErr := measure.MemoryOf(agent)
	g := &group{fleet: fleet{dev}}
	if err := errors.Join(emptyErr, g.boot(ctx, count)); err != nil {
		return none, err
	}
	if g.freezers, err = freezersOfVMMs(agent); err != nil || len(g.freezers) != count {
		return none, errors.Join(fmt.Errorf("the node agent has %d VMMs for %d sessions", len(g.freezers), count), err)
	}
	s := newSeries(b, fmt.Sprintf("Bulkhead: pause of %d VMs", count), emulated, pauses, g.pauseAndResume)
	if err := takeTurns(ctx, b, s); err != nil {
		return none, err
	}
	full, err := measure.MemoryOf(agent)
	each := float64(full.Anonymous-empty.Anonymous) / float64(count)
	b.Figure(measure.Figure{Name: "node agent: memory for each session", Unit: "KiB", Label: emulated, Runs: []float64{each / 1024}})
	b.Figure(measure.Figure{Name: fmt.Sprintf("node agent: all memory with %d sessions", count), Unit: "MiB", Label: emulated, Runs: []float64{measure.MiB(full.Resident)}})
	return s.Figure, err
}

func (g *group) boot(ctx context.Context, count int) error {
	pool := newPool(tenant, "group")
	g.pool, pool.Overcommit = nameOf(pool), uint32((count+runtime.NumCPU()-1)/runtime.NumCPU())
	if err := g.apply(ctx, pool); err != nil {
		return err
	}
	spec := &pb.SessionSpec{Pool: g.pool, Group: "all", Command: idleCommand}
	created, err := g.Sessions.CreateSessions(ctx, &pb.CreateSessionsRequest{Sessions: slices.Repeat([]*pb.SessionSpec{spec}, count)})
	if err != nil {
		return err
	}
	var ids []string
	for _, session := range created.GetSessions() {
		ids = append(ids, session.GetId())
	}
	return g.await(ctx, api.SessionRunning, ids...)
}

func (g *group) pauseAndResume(ctx context.Context) (time.Duration, error) {
	took, err := g.timeStop(ctx, g.Stops.Pause, true)
	if err != nil {
		return 0, err
	}
	time.Sleep(rest)
	_, err = g.timeStop(ctx, g.Stops.Resume, false)
	time.Sleep(resumeRest)
	return took, err
}

func (g *group) timeStop(ctx context.Context, call func(context.Context, *pb.StopRequest) (*pb.Receipt, error), wantFrozen bool) (time.Duration, error) {
	began := time.Now()
	receipt, err := call(ctx, &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopePool, Name: g.pool}})
	took := time.Since(began)
	if err != nil {
		return 0, err
	}
	for _, freezer := range g.freezers {
		if frozen, err := freezer.frozen(); err != nil || frozen != wantFrozen {
			return 0, errors.Join(fmt.Errorf("after a %s, %s says frozen: %t", receipt.GetAction(), freezer, frozen), err)
		}
	}
	if !receipt.GetConfirmed() || int(receipt.GetSessions()) != len(g.freezers) {
		return 0, fmt.Errorf("the %s's receipt covers %d sessions, and %d parties have not confirmed", receipt.GetAction(), receipt.GetSessions(), receipt.GetUnconfirmed())
	}
	return took, nil
}
