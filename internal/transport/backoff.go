package transport

import (
	"context"
	"math/rand/v2"
	"time"
)

const (
	minBackoff = 50 * time.Millisecond
	maxBackoff = time.Second
)

// Backoff spaces out attempts. Its pauses double up to a second, and are random, so that callers that
// failed together do not come back together. The zero value starts with the shortest.
type Backoff struct{ ceiling time.Duration }

// Wait makes the next pause, unless ctx ends first.
func (b *Backoff) Wait(ctx context.Context) error {
	b.ceiling = min(max(2*b.ceiling, minBackoff), maxBackoff)
	if Sleep(ctx, b.ceiling/2+rand.N(b.ceiling/2)) {
		return nil
	}
	return ctx.Err()
}

// Sleep reports whether the time has passed before ctx has ended.
func Sleep(ctx context.Context, length time.Duration) bool {
	select {
	case <-time.After(length):
		return true
	case <-ctx.Done():
		return false
	}
}
