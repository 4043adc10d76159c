// Package lease is the client's side of the sync protocol. It feeds a holder the servers' state in
// order, and extends the holder's lease only once that state is known to be current.
package lease

import (
	"context"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

const (
	// freshOutage is how long a stream must have lasted for its end to count as a new failure.
	freshOutage = 30 * time.Second
	// CallTimeout bounds one attempt at a call to the servers.
	CallTimeout = 10 * time.Second
)

// Holder is whatever enforces the state: a node, or a gateway.
type Holder interface {
	// Apply takes a snapshot or a change, never an older one than the last. Holds in it must be in
	// force when it returns. Each new leader sends one or the other, and knows nothing of earlier reports.
	Apply(*wire.FollowResponse)
	// Extend allows running until a time on host.Uptime's clock. An error keeps new work away.
	Extend(ctx context.Context, until time.Duration) error
}

// Config describes one holder's link to the servers.
type Config struct {
	Servers wireconnect.SyncServiceClient
	Holder  Holder
	// Seen is the latest position that the holder acted on in an earlier life, if any.
	Seen *wire.Position
	// Describe, if set, adds to each renewal what else the holder has to say of itself.
	Describe func(*wire.RenewRequest)
	// Learn, if set, is shown each grant, which also says where the servers are. It must not block.
	Learn func(*wire.RenewResponse)
	Log   zerolog.Logger
}

type client struct {
	Config
	// mark is that of the last update applied. Like Seen, it belongs to follow.
	mark []byte

	mu sync.Mutex
	// applied is nil until the first snapshot: what an earlier life saw earns no lease.
	applied  *wire.Position
	advanced chan struct{}
	// stream is nil between two calls of Follow.
	stream *stream
	// stalls counts the streams that were given up since the last update.
	stalls int
}

// Run follows and renews through any outage. It returns when ctx ends, or the holder is revoked.
func Run(ctx context.Context, config Config) error {
	c := &client{Config: config, advanced: make(chan struct{})}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return Retry(ctx, c.Log, "follow the servers", c.follow) })
	group.Go(func() error { return c.keepRenewing(ctx) })
	return group.Wait()
}

// Revoked reports whether err says that the servers will never accept this holder again.
func Revoked(err error) bool { return api.RefusalOf(err).GetReason() == api.RefusalNodeRevoked }

// Retry calls attempt until it succeeds, ctx ends or the holder is revoked. It waits a random and
// growing time in between, so that holders do not come back all at once, and logs each new failure.
func Retry(ctx context.Context, log zerolog.Logger, action string, attempt func(context.Context) error) error {
	var logged string
	var pauses transport.Backoff
	for {
		began := time.Now()
		err := attempt(ctx)
		if err == nil || Revoked(err) {
			return err
		}
		if time.Since(began) > freshOutage {
			pauses, logged = transport.Backoff{}, ""
		}
		if ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			log.Warn().Err(err).Msgf("cannot %s; trying again", action)
		}
		if err := pauses.Wait(ctx); err != nil {
			return err
		}
	}
}

// RetryCall is Retry that gives each attempt CallTimeout.
func RetryCall(ctx context.Context, log zerolog.Logger, action string, attempt func(context.Context) error) error {
	return Retry(ctx, log, action, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, CallTimeout)
		defer cancel()
		return attempt(ctx)
	})
}
