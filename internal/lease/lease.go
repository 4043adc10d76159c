// Package lease is the client's side of the sync protocol. It feeds a holder the servers' state in
// order, and extends the holder's lease only once that state is known to be current.
package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

const (
	// firstTimeout bounds a renewal until the length of a lease is known.
	firstTimeout = 5 * time.Second
	// minLease leaves a renewal, which is given half a lease, time to finish.
	minLease = 100 * time.Millisecond
	minRetry = 50 * time.Millisecond
	maxRetry = time.Second
	// freshOutage is how long a stream must have lasted for its end to count as a new failure.
	freshOutage = 30 * time.Second
)

// startingUp keeps work away from a holder until it has shown that it can enforce a lease.
const startingUp = "it has not taken up its first lease yet"

// Holder is whatever enforces the state: a node, or a gateway.
type Holder interface {
	// Apply takes a snapshot or a change, never an older one than the last. Holds in it must be in
	// force when it returns.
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
	Log  zerolog.Logger
}

type client struct {
	Config

	mu sync.Mutex
	// applied is nil until the first snapshot: what an earlier life saw earns no lease.
	applied  *wire.Position
	advanced chan struct{}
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
	for pause := minRetry; ; pause = min(2*pause, maxRetry) {
		began := time.Now()
		err := attempt(ctx)
		if err == nil || Revoked(err) {
			return err
		}
		if time.Since(began) > freshOutage {
			pause, logged = minRetry, ""
		}
		if ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			log.Warn().Err(err).Msgf("cannot %s; trying again", action)
		}
		if err := sleep(ctx, pause/2+rand.N(pause/2)); err != nil {
			return err
		}
	}
}

func sleep(ctx context.Context, pause time.Duration) error {
	select {
	case <-time.After(pause):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// follow hangs up on a server that is behind: its later changes would build on what was ignored.
func (c *client) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := c.Servers.Follow(ctx, &wire.FollowRequest{})
	if err != nil {
		cancel()
		return err
	}
	defer stream.Close()
	defer cancel() // First, or Close would wait for the rest of the stream.
	for first := true; stream.Receive(); first = false {
		update := stream.Msg()
		if update.GetPosition().Compare(c.Seen) < 0 {
			return fmt.Errorf("the server is at %v, behind the %v already seen", update.GetPosition(), c.Seen)
		}
		if first && !update.GetSnapshot() {
			return errors.New("the server did not begin with a snapshot")
		}
		c.Holder.Apply(update)
		c.Seen = update.GetPosition()

		c.mu.Lock()
		c.applied = update.GetPosition()
		close(c.advanced)
		c.advanced = make(chan struct{})
		c.mu.Unlock()
	}
	return cmp.Or(stream.Err(), errors.New("the server ended the stream"))
}

func (c *client) awaitApplied(ctx context.Context, position *wire.Position) error {
	for {
		c.mu.Lock()
		applied, advanced := c.applied, c.advanced
		c.mu.Unlock()
		if applied != nil && applied.Compare(position) >= 0 {
			return nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return errors.New("the state that the lease depends on has not arrived")
		}
	}
}

func (c *client) keepRenewing(ctx context.Context) error {
	lease, problem := firstTimeout, startingUp
	for {
		var sent time.Duration
		err := Retry(ctx, c.Log, "renew the lease", func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, lease/2)
			defer cancel()
			// Counting from before the request makes the lease end no later than the server reckons.
			sent = host.Uptime()
			request := &wire.RenewRequest{Problem: problem}
			if c.Describe != nil {
				c.Describe(request)
			}
			grant, err := c.Servers.Renew(ctx, request)
			if err != nil {
				return err
			}
			if granted := grant.GetLease().AsDuration(); granted < minLease || grant.GetPosition() == nil {
				return fmt.Errorf("the server's grant of %s at %v is not a usable lease", granted, grant.GetPosition())
			}
			lease = grant.GetLease().AsDuration()
			return c.awaitApplied(ctx, grant.GetPosition())
		})
		if err != nil {
			return err
		}

		told := problem
		problem = ""
		if err := c.Holder.Extend(ctx, sent+lease); err != nil {
			problem = err.Error()
		}
		period := lease / 4
		if told == startingUp || (problem == "") != (told == "") {
			c.Log.Info().Str("problem", problem).Bool("ready", problem == "").Msg("readiness changed")
			// The servers should hear soon, but a holder that flaps must not flood them.
			period = min(period, minRetry)
		}
		if err := sleep(ctx, sent+period-host.Uptime()); err != nil {
			return err
		}
	}
}
