package lease

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// assumedLease stands in until the length of a lease is known.
	assumedLease = 10 * time.Second
	// minLease leaves a renewal, which is given at most half a lease, time to finish.
	minLease = 100 * time.Millisecond
	// minPeriod keeps a holder whose readiness flaps from flooding the servers.
	minPeriod = 50 * time.Millisecond
)

// startingUp keeps work away from a holder until it has shown that it can enforce a lease.
const startingUp = "it has not taken up its first lease yet"

// renewal is what the loop remembers from one attempt to the next.
type renewal struct {
	lease   time.Duration
	problem string
	// sent is when the latest attempt began, on host.Uptime's clock.
	sent, took time.Duration
}

// timeout is short, so that a lease has room for a hung server and an election as well. It follows
// the last attempt's length, so that a leader that is only slow still gets its answer through.
func (r *renewal) timeout() time.Duration {
	return min(max(r.lease/8, time.Second, 2*r.took), r.lease/2)
}

// period varies, so that holders that came back together drift apart.
func (r *renewal) period() time.Duration { return r.lease/4 - rand.N(r.lease/20) }

func (c *client) keepRenewing(ctx context.Context) error {
	r := &renewal{lease: assumedLease, problem: startingUp}
	for {
		if err := Retry(ctx, c.Log, "renew the lease", func(ctx context.Context) error { return c.renew(ctx, r) }); err != nil {
			return err
		}
		told := r.problem
		r.problem = ""
		if err := c.Holder.Extend(ctx, r.sent+r.lease); err != nil {
			r.problem = err.Error()
		}
		period := r.period()
		if told == startingUp || (r.problem == "") != (told == "") {
			c.Log.Info().Str("problem", r.problem).Bool("ready", r.problem == "").Msg("readiness changed")
			period = min(period, minPeriod)
		}
		select {
		case <-time.After(r.sent + period - host.Uptime()):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c *client) renew(ctx context.Context, r *renewal) error {
	ctx, cancel := context.WithTimeout(ctx, r.timeout())
	defer cancel()
	// Counting from before the request makes the lease end no later than the server reckons.
	r.sent = host.Uptime()
	request := &wire.RenewRequest{Problem: r.problem}
	if c.Describe != nil {
		c.Describe(request)
	}
	grant, err := c.Servers.Renew(ctx, request)
	r.took = host.Uptime() - r.sent
	if err != nil {
		return err
	}
	if granted := grant.GetLease().AsDuration(); granted < minLease || grant.GetPosition() == nil {
		return fmt.Errorf("the server's grant of %s at %v is not a usable lease", granted, grant.GetPosition())
	}
	r.lease = grant.GetLease().AsDuration()
	if c.Learn != nil {
		c.Learn(grant)
	}
	return c.awaitApplied(ctx, grant)
}
