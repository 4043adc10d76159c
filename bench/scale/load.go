package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/outage"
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

// probing pauses ten times a second while work runs, and reports how long that took.
func (f *fleet) probing(ctx context.Context, work func() error) error {
	var took []time.Duration
	var probes errgroup.Group
	done := make(chan struct{})
	probes.Go(func() error {
		for {
			one, err := outage.Probe(ctx, f.Fleet)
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
