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
	select {
	case <-time.After(b.ceiling/2 + rand.N(b.ceiling/2)):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
