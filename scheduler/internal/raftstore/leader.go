package raftstore

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// ErrDeposed is the cause of the end of a term's context.
var ErrDeposed = errors.New("this server has stopped leading")

// Leader returns the id of the member that this one takes for the leader, if any, and a channel
// that closes when that changes.
func (s *Store) Leader() (id string, changed <-chan struct{}) {
	changed = *s.leaderChanged.Load()
	_, leader := s.raft.LeaderWithID()
	return string(leader), changed
}

func (s *Store) announceLeaders(ctx context.Context) {
	observations := make(chan raft.Observation, 1)
	observer := raft.NewObserver(observations, false, func(o *raft.Observation) bool {
		_, ofLeader := o.Data.(raft.LeaderObservation)
		return ofLeader
	})
	s.raft.RegisterObserver(observer)
	defer s.raft.DeregisterObserver(observer)
	for {
		close(*s.leaderChanged.Swap(new(make(chan struct{}))))
		select {
		case <-observations:
		case <-ctx.Done():
			return
		}
	}
}

func (s *Store) followLeadership(ctx context.Context, lead func(context.Context)) {
	endTerm := func() {}
	defer func() { endTerm() }()
	for {
		select {
		case <-ctx.Done():
			return
		case leading := <-s.raft.LeaderCh():
			endTerm()
			if leading {
				endTerm = s.beginTerm(lead)
			}
		}
	}
}

func (s *Store) beginTerm(lead func(context.Context)) (end func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	var leading sync.WaitGroup
	leading.Go(func() {
		if s.catchUp(ctx) {
			lead(ctx)
		}
	})
	return func() {
		cancel(ErrDeposed)
		leading.Wait()
	}
}

// catchUp keeps trying, because a barrier can fail in a term that goes on, as during a transfer of
// leadership that comes to nothing.
func (s *Store) catchUp(ctx context.Context) bool {
	for {
		term := s.raft.CurrentTerm()
		if s.await(ctx, s.raft.Barrier(0)) == nil && s.machine.failure() == nil && s.raft.CurrentTerm() == term {
			s.reign.Store(newReign(s, term, ctx.Done()))
			return true
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return false
		}
	}
}

// ConfirmLeader returns nil only if the state now holds every write that was acknowledged before
// the call: this member has caught up in its term, and a quorum still follows it.
//
// The state then also holds every stop whose batch is dated before the call. A lease that misses a
// stop was therefore asked for before the stop's date, from which its receipt's deadline counts.
func (s *Store) ConfirmLeader(ctx context.Context) error {
	reign, stop := s.reign.Load(), s.stopInFlight.Load()
	if reign == nil {
		return NoLeader("this server does not lead")
	}
	if stop != nil {
		select {
		case <-*stop:
		case <-ctx.Done():
		}
	}
	err := reign.confirm(ctx)
	if err != nil && (ctx.Err() == nil || errors.Is(context.Cause(ctx), ErrDeposed)) {
		return NoLeader(ErrDeposed.Error())
	}
	return err
}
