package lease

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// stallAfter is how long a stream may keep back state that a lease depends on. It doubles for each
	// stream that is given up, at most maxDoublings times, so that a slow snapshot arrives in the end.
	stallAfter   = time.Second
	maxDoublings = 5
)

var errNotArrived = errors.New("the state that the lease depends on has not arrived")

// stream is one call of Follow. It can be stuck with no sign of it, as when the server that passes it
// on has lost the leader, so renewals check on it.
type stream struct {
	hangUp context.CancelCauseFunc
	// active is when it was opened, or last delivered.
	active time.Time
	term   uint64
}

// follow hangs up on a server that is behind: its later changes would build on what was ignored.
func (c *client) follow(ctx context.Context) error {
	ctx, hangUp := context.WithCancelCause(ctx)
	defer hangUp(nil)
	c.setStream(&stream{hangUp: hangUp, active: time.Now()})
	defer c.setStream(nil)
	updates, err := c.Servers.Follow(ctx, &wire.FollowRequest{Seen: c.Seen, Mark: c.mark})
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	defer updates.Close()
	defer hangUp(nil) // First, or Close would wait for the rest of the stream.
	for first := true; ; first = false {
		update := c.receive(updates)
		if update == nil {
			break
		}
		if update.GetPosition().Compare(c.Seen) < 0 {
			return fmt.Errorf("the server is at %v, behind the %v already seen", update.GetPosition(), c.Seen)
		}
		if resumed := c.mark != nil && bytes.Equal(update.GetMark(), c.mark); first && !update.GetSnapshot() && !resumed {
			return errors.New("the server did not begin with a snapshot")
		}
		c.Holder.Apply(update)
		c.Seen, c.mark = update.GetPosition(), update.GetMark()
		c.advance(update)
	}
	return cmp.Or(context.Cause(ctx), updates.Err(), errors.New("the server ended the stream"))
}

// receive returns the next update, whole however many messages it takes, or nil at the end of the stream.
func (c *client) receive(updates *connect.ServerStreamForClient[wire.FollowResponse]) (update *wire.FollowResponse) {
	for updates.Receive() {
		part := updates.Msg()
		part.RestorePools()
		if update == nil {
			update = part
		} else {
			proto.Merge(update, part)
		}
		if !part.GetMore() {
			update.More = false
			return update
		}
		c.mu.Lock()
		c.stream.active = time.Now()
		c.mu.Unlock()
	}
	return nil
}

func (c *client) setStream(s *stream) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stream = s
}

func (c *client) advance(update *wire.FollowResponse) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.applied, c.stalls = update.GetPosition(), 0
	c.stream.active, c.stream.term = time.Now(), update.GetTerm()
	close(c.advanced)
	c.advanced = make(chan struct{})
}

// awaitApplied returns once the holder has the state that a grant names.
func (c *client) awaitApplied(ctx context.Context, grant *wire.RenewResponse) error {
	c.checkTerm(grant.GetTerm())
	for {
		c.mu.Lock()
		applied, advanced := c.applied, c.advanced
		c.mu.Unlock()
		if applied.GetEpoch() > grant.GetPosition().GetEpoch() {
			// Its holds are not in the history that was applied, however far that has come.
			return fmt.Errorf("the grant at %v is from an earlier epoch than the %v already applied", grant.GetPosition(), applied)
		}
		if applied != nil && applied.Compare(grant.GetPosition()) >= 0 {
			return nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			c.checkStalled()
			return errNotArrived
		}
	}
}

// checkTerm ends a stream that is not from the leader that grants leases, before a hold is missed on it.
func (c *client) checkTerm(term uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch s := c.stream; {
	case s == nil:
	case s.term != 0 && s.term != term:
		s.hangUp(errors.New("the stream is from a former leader"))
	case s.term == 0 && term != 0:
		c.endIfStalled()
	}
}

func (c *client) checkStalled() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endIfStalled()
}

func (c *client) endIfStalled() {
	if s := c.stream; s != nil && time.Since(s.active) >= stallAfter<<c.stalls {
		s.hangUp(errors.New("the stream is stuck"))
		c.stalls = min(c.stalls+1, maxDoublings)
	}
}
