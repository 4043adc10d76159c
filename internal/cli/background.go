package cli

import (
	"context"
	"sync"
	"time"
)

// inBackground runs work beside the caller. Stop ends its context, and waits for it.
func inBackground(ctx context.Context, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var worker sync.WaitGroup
	worker.Go(func() { work(ctx) })
	return func() {
		cancel()
		worker.Wait()
	}
}

// sleep reports whether the time has passed before ctx has ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
