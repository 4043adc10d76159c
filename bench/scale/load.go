package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

// churn ends sessions and asks for others, one after another, until enough returns true.
func (f *fleet) churn(ctx context.Context, enough func() bool) (replaced int, _ error) {
	for ; !enough(); replaced++ {
		err := rig.Until(ctx, func() error {
			if oldest, ok := f.nodes.takeOldest(); !ok || !f.Nodes[oldest.node].Exit(oldest.session, 0) {
				return errors.New("no session is running")
			}
			return nil
		})
		if err == nil {
			err = f.Create(ctx, 1, replaced)
		}
		if err != nil {
			return replaced, err
		}
	}
	return replaced, nil
}

// pauseProbe returns how long a pause takes to be acknowledged, and lifts it.
func (f *fleet) pauseProbe(ctx context.Context) (time.Duration, error) {
	request := &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopePool, Name: rig.EmptyPool}, Wait: durationpb.New(0)}
	began := time.Now()
	if _, err := f.Client.Stops.Pause(ctx, request); err != nil {
		return 0, err
	}
	took := time.Since(began)
	_, err := f.Client.Stops.Resume(ctx, request)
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
