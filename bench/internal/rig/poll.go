package rig

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// hopeless marks a failure that waiting will not mend.
type hopeless struct{ error }

// Until repeats check every 20 ms until it passes, or is hopeless.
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
