package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const (
	tenants      = 20
	sessionBatch = 500
	// probePool has no sessions, so that pausing it measures the servers alone.
	probePool = "tenant-00/probe"
)

func poolName(i int) string { return fmt.Sprintf("tenant-%02d/agents", i%tenants) }

func (f *fleet) applyPools(ctx context.Context) error {
	spec := &pb.Fleet{}
	add := func(name string) (tenant string) {
		tenant, pool, _ := strings.Cut(name, "/")
		spec.Pools = append(spec.Pools, &pb.Pool{
			Tenant: tenant, Name: pool, Sensitivity: "internal", Vcpus: 2, Memory: "2GiB",
			Image: "registry.example.test/agent@sha256:" + strings.Repeat("0", 64),
		})
		return tenant
	}
	add(probePool)
	for i := range tenants {
		spec.Tenants = append(spec.Tenants, &pb.Tenant{Name: add(poolName(i))})
	}
	_, err := f.client.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: spec})
	return err
}

// sessionSpec is about 200 bytes long, and brings no files.
func sessionSpec(pool string) *pb.SessionSpec {
	task := strings.ToLower(rand.Text())
	return &pb.SessionSpec{
		Pool: pool, Command: []string{"agent", "run", "--task", task}, User: "someone@example.test",
		Env: map[string]string{"TASK": task, "LOG_LEVEL": "info"}, Labels: map[string]string{"run": "nightly"}, Params: map[string]string{"ticket": "4711"},
	}
}

// create asks for count sessions in batches, for the tenants in turn. It waits while it is told to slow down.
func (f *fleet) create(ctx context.Context, count, firstTenant int) error {
	for tenant := firstTenant; count > 0; tenant++ {
		request := &pb.CreateSessionsRequest{}
		for ; count > 0 && len(request.Sessions) < sessionBatch; count-- {
			request.Sessions = append(request.Sessions, sessionSpec(poolName(tenant)))
		}
		err := slowlyUntil(ctx, func() error {
			_, err := f.client.Sessions.CreateSessions(ctx, request)
			if err != nil && api.RefusalOf(err).GetReason() != api.RefusalRateLimited {
				return hopeless{err}
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// churn ends sessions and asks for others, one after another, until enough returns true.
func (f *fleet) churn(ctx context.Context, enough func() bool) (replaced int, _ error) {
	for ; !enough(); replaced++ {
		err := until(ctx, func() error {
			if oldest, ok := f.nodes.takeOldest(); !ok || !f.nodes.byName[oldest.node].Exit(oldest.session, 0) {
				return errors.New("no session is running")
			}
			return nil
		})
		if err == nil {
			err = f.create(ctx, 1, replaced)
		}
		if err != nil {
			return replaced, err
		}
	}
	return replaced, nil
}

// pauseProbe returns how long a pause takes to be acknowledged, and lifts it.
func (f *fleet) pauseProbe(ctx context.Context) (time.Duration, error) {
	request := &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopePool, Name: probePool}, Wait: durationpb.New(0)}
	began := time.Now()
	if _, err := f.client.Stops.Pause(ctx, request); err != nil {
		return 0, err
	}
	took := time.Since(began)
	_, err := f.client.Stops.Resume(ctx, request)
	return took, err
}

// probing pauses ten times a second while work runs, and reports how long that took.
func (f *fleet) probing(ctx context.Context, work func() error) error {
	var took []time.Duration
	var probes errgroup.Group
	done := make(chan struct{})
	probes.Go(func() error {
		for {
			one, err := f.pauseProbe(ctx)
			if err != nil {
				return err
			}
			took = append(took, one)
			select {
			case <-time.After(100 * time.Millisecond):
			case <-done:
				return nil
			}
		}
	})
	err := work()
	close(done)
	if err = errors.Join(err, probes.Wait()); err != nil {
		return err
	}
	slices.Sort(took)
	f.figure("meanwhile a pause was acknowledged in", "%s at the median and %s at worst, of %d", round(took[len(took)/2]), round(took[len(took)-1]), len(took))
	return nil
}
