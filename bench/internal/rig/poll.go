package rig

import (
	"context"
	"errors"
	"fmt"
	"time"
)

type hopeless struct{ error }

// Hopeless marks a failure that waiting will not mend.
func Hopeless(err error) error { return hopeless{err} }

// Until repeats check every 20 ms until it passes, or is Hopeless.
func Until(ctx context.Context, check func() error) error {
	return Poll(ctx, 20*time.Millisecond, check)
}

// SlowlyUntil is Until for checks that are costly.
func SlowlyUntil(ctx context.Context, check func() error) error {
	return Poll(ctx, 250*time.Millisecond, check)
}

// Poll is Until at any pace.
func Poll(ctx context.Context, period time.Duration, check func() error) error {
	for {
		err := check()
		if err == nil || errors.As(err, new(hopeless)) {
			return err
		}
		select {
		case <-time.After(period):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}
