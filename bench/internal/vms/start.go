package vms

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

// These are the samples in a run. Each of Bulkhead's waits for a boot, or for a session to park.
const ctrSamples, comparedSamples, otherSamples = 11, 5, 1

func compareStarts(ctx context.Context, b *measure.Bench) error {
	containerd, err := devfleet.StartContainerd(ctx, b)
	if err != nil {
		return err
	}
	defer containerd.Stop()
	if err := importBusybox(ctx); err != nil {
		return err
	}
	if err := withStarter(ctx, b, emulationFlags, func(s *starter) error { return s.compare(ctx, b) }); err != nil {
		return err
	}
	return withStarter(ctx, b, devfleet.RuncFlags, func(s *starter) error {
		warm := newSeries(b, "Bulkhead without VMs: warm start", devfleet.Runc, 3, s.claim(s.lone, s.createByAPI))
		wake := newSeries(b, "Bulkhead without VMs: wake", devfleet.Runc, 3, s.atRest(s.execByAPI))
		err := takeTurns(ctx, b, warm, wake)
		b.Figure(warm.Figure)
		b.Figure(wake.Figure)
		return err
	})
}

func (s *starter) compare(ctx context.Context, b *measure.Bench) error {
	peer := newSeries(b, "ctr run with runc", "", ctrSamples, s.atRest(timeCtrRun))
	warm := newSeries(b, "Bulkhead: warm start", emulated, comparedSamples, s.claim(s.lone, s.createByAPI))
	wake := newSeries(b, "Bulkhead: wake", emulated, comparedSamples, s.atRest(s.execByAPI))
	others := []*series{
		newSeries(b, "ctr version", "", comparedSamples, s.atRest(timeCtrVersion)),
		newSeries(b, "Bulkhead: wake by `bulkhead session exec`", emulated, otherSamples, s.atRest(s.execByCLI)),
		newSeries(b, "Bulkhead: warm start by `bulkhead run`", emulated, otherSamples, s.claim(s.lone, s.createByCLI)),
		newSeries(b, "Bulkhead: warm start while the next VM boots", emulated, otherSamples, s.claim(s.refilled, s.createByAPI)),
	}
	if err := takeTurns(ctx, b, append([]*series{peer, warm, wake}, others...)...); err != nil {
		return err
	}
	b.Ratio("warm_start_vs_runc", measure.AtMost(0.5), warm.Figure, peer.Figure)
	b.Ratio("wake_vs_runc", measure.AtMost(0.5), wake.Figure, peer.Figure)
	for _, other := range others {
		b.Figure(other.Figure)
	}
	return nil
}

// A starter is a fleet with two warm pools and a session that parks.
type starter struct {
	fleet
	// lone is the pool that has one core, and refilled the one that has no quota.
	lone, refilled string
	sleeper        string
}

func withStarter(ctx context.Context, b *measure.Bench, flags []string, use func(*starter) error) error {
	dev, err := devfleet.Start(ctx, b, flags...)
	if err != nil {
		return err
	}
	defer dev.Close()
	frugal := &pb.Tenant{Name: "frugal", Quota: &pb.Quota{Cores: new(uint32(1))}}
	lone, refilled, parking := newPool(frugal.GetName(), "warm"), newPool(tenant, "warm"), newPool(tenant, "parking")
	lone.Warm, refilled.Warm, parking.ParkAfter = 1, 1, durationpb.New(time.Second)
	s := &starter{fleet: fleet{dev}, lone: nameOf(lone), refilled: nameOf(refilled)}
	if err := errors.Join(s.apply(ctx, lone, frugal), s.apply(ctx, refilled), s.apply(ctx, parking)); err != nil {
		return err
	}
	if s.sleeper, err = s.create(ctx, &pb.SessionSpec{Pool: nameOf(parking), Command: idleCommand}); err != nil {
		return err
	}
	return use(s)
}

// atRest first waits until the session is parked and the pools are full, so that no VM runs.
func (s *starter) atRest(timed trial) trial {
	return func(ctx context.Context) (time.Duration, error) {
		if err := s.await(ctx, api.SessionParked, s.sleeper); err != nil {
			return 0, err
		}
		err := devfleet.Until(ctx, func() error {
			list, err := s.Sessions.ListWarmPools(ctx, &pb.ListWarmPoolsRequest{})
			for _, pool := range list.GetPools() {
				if vms := pool.GetVms(); len(vms) != 1 || vms[0].GetState() != api.WarmReady {
					return fmt.Errorf("a warm pool is not ready: %v", pool)
				}
			}
			return err
		})
		if err != nil {
			return 0, err
		}
		time.Sleep(rest)
		return timed(ctx)
	}
}

// claim fails unless every session that the pool has had was a warm start.
func (s *starter) claim(pool string, create func(ctx context.Context, pool string) (time.Duration, error)) trial {
	return s.atRest(func(ctx context.Context) (time.Duration, error) {
		took, err := create(ctx, pool)
		if err != nil {
			return 0, err
		}
		list, err := s.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{Filter: &pb.SessionFilter{Pool: pool, States: []string{api.SessionExited}}})
		cold := func(session *pb.Session) bool { return !session.GetWarmStart() }
		if err == nil && (len(list.GetSessions()) == 0 || slices.ContainsFunc(list.GetSessions(), cold)) {
			err = errors.New("the session did not claim a warm VM")
		}
		return took, err
	})
}

func (s *starter) createByAPI(ctx context.Context, pool string) (time.Duration, error) {
	watch := startStopwatch()
	id, err := s.create(ctx, &pb.SessionSpec{Pool: pool, Command: greet})
	if err != nil {
		return 0, err
	}
	return watch.read(s.Attach(ctx, id, api.MainProcess, api.AttachOptions{Stdout: watch}))
}

func (s *starter) createByCLI(ctx context.Context, pool string) (time.Duration, error) {
	return timeProcess(s.Command(ctx, append([]string{"run", "--pool", pool, "--"}, greet...)...))
}

func (s *starter) execByAPI(ctx context.Context) (time.Duration, error) {
	watch := startStopwatch()
	started, err := s.Guest.StartProcess(ctx, &pb.StartProcessRequest{Session: s.sleeper, Command: greet})
	if err != nil {
		return 0, err
	}
	return watch.read(s.Attach(ctx, s.sleeper, started.GetProcess(), api.AttachOptions{Stdout: watch}))
}

func (s *starter) execByCLI(ctx context.Context) (time.Duration, error) {
	return timeProcess(s.Command(ctx, append([]string{"session", "exec", s.sleeper, "--"}, greet...)...))
}
