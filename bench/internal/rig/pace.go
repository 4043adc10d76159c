package rig

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"
)

// maxOpenCalls bounds those of one Pace. Beyond it, the schedule slips until some have returned.
const maxOpenCalls = 10_000

// Pace makes so many calls a second, each without waiting for the last, until done is closed or one fails.
func Pace(ctx context.Context, done <-chan struct{}, rate float64, call func() error) error {
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(maxOpenCalls)
	for began, made := time.Now(), 0.0; ; made++ {
		select {
		case <-time.After(time.Until(began.Add(time.Duration(made / rate * float64(time.Second))))):
			calls.Go(call)
		case <-done:
			return calls.Wait()
		case <-ctx.Done():
			return calls.Wait()
		}
	}
}
