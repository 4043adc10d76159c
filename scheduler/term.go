package scheduler

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/absence"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/dispatch"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/drain"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/monitor"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nomad"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/ramp"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/rpc"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/signing"
)

const retryPause = 100 * time.Millisecond

// lead runs one term. Whatever a leader keeps in memory is made here, so none of it outlives the term.
func (s *server) lead(term context.Context, serve func(http.Handler)) error {
	if err := untilAnswered(term, s.prepare); err != nil {
		return err
	}
	if _, err := s.keys.Current(); err != nil {
		return fmt.Errorf("cannot read the fleet's keys with %s: %w", s.path(keyringFile), err)
	}
	defer s.state.Witness(s.audit)()
	rotator := signing.NewRotator(s.keys, s.raft, s.Log)
	presence, err := nodesync.NewPresence(s.Lease, s.MinIsolation)
	if err != nil {
		return err
	}
	presence.MinIsolationExpires = s.Exceptions.MinIsolationExpires
	dispatcher := dispatch.New(s.state, s.raft, presence, s.Log)
	receipts := receipt.NewBook(receipt.Config{State: s.state, Raft: s.raft, WallClock: time.Now, Log: s.Log})

	mux := http.NewServeMux()
	s.cluster.Mount(mux, s.options)
	rpc.Mount(mux, &rpc.Backend{
		State: s.state, Raft: s.raft, Dispatcher: dispatcher, Presence: presence, Receipts: receipts, Keyring: s.ring, Settings: s.weakenings(),
		Nomad: s.nomad, Log: s.Log, Keys: s.keys, Rotator: rotator, Approvals: s.openDesk(term), CA: s.ca,
	}, s.options)
	nodes := &nodesync.Service{
		State: s.state, Raft: s.raft, CA: s.ca, Presence: presence, Receipts: receipts, Servers: s.cluster.Addresses,
		CertificateLifetime: s.NodeCertificateLifetime, Keyring: s.ring, ToGateway: s.certificate.toGateway, Tripped: s.tripped,
	}
	mux.Handle(nodes.Handler(s.options))
	keepTrail := s.trail.Load().Lead(term, s.cluster, mux, s.options)
	defer s.monitor.Lead(monitor.Term{Presence: presence, CAExpiry: s.ca.Certificate().NotAfter})()
	serve(s.guard(mux))

	var loops sync.WaitGroup
	loops.Go(func() { dispatcher.Run(term) })
	loops.Go(func() {
		drain.Expire(term, drain.Config{State: s.state, Raft: s.raft, WallClock: time.Now, Log: s.Log})
	})
	loops.Go(func() { receipts.Run(term) })
	loops.Go(keepTrail)
	loops.Go(func() { ramp.Run(term, ramp.Config{State: s.state, Raft: s.raft, Log: s.Log}) })
	loops.Go(func() {
		absence.Watch(term, absence.Config{State: s.state, Raft: s.raft, Silence: presence.Silence, After: s.LostAfter, Log: s.Log})
	})
	loops.Go(func() { rotator.Run(term) })
	loops.Go(func() {
		nomad.Controller{Nomad: s.nomad, State: s.state, Raft: s.raft, Audit: s.audit, Log: s.Log}.Run(term)
	})
	loops.Go(func() { s.shortenLease(term) })
	loops.Go(func() { nodes.Beckon(term, s.certificate.toNode, s.Log) })
	loops.Wait()
	return nil
}

// untilAnswered repeats a step whose write failed in a term that goes on.
func untilAnswered(term context.Context, step func(context.Context) error) error {
	for {
		if err := step(term); connect.CodeOf(err) != connect.CodeUnavailable {
			return err
		}
		select {
		case <-time.After(retryPause):
		case <-term.Done():
			return term.Err()
		}
	}
}

// prepare writes what must be in the log before the first call is answered. That includes the
// longest lease that a node may hold, which deadlines count on: a longer one is recorded before it
// is granted.
func (s *server) prepare(ctx context.Context) error {
	if s.settings() == nil {
		return s.bootstrap(ctx)
	}
	if s.Lease > s.settings().GetLease().AsDuration() {
		return s.recordLease(ctx)
	}
	return nil
}

// shortenLease records a shorter lease once the longer ones of earlier terms have run out.
func (s *server) shortenLease(term context.Context) {
	recorded := s.settings().GetLease().AsDuration()
	if s.Lease >= recorded {
		return
	}
	select {
	case <-time.After(recorded):
		s.Log.Err(untilAnswered(term, s.recordLease)).Dur("lease_ms", s.Lease).Msg("shortening the lease that receipts count on")
	case <-term.Done():
	}
}

func (s *server) recordLease(ctx context.Context) error {
	_, err := s.raft.Propose(ctx, &wire.Command{Kind: &wire.Command_SetLease{SetLease: &wire.SetLease{Lease: durationpb.New(s.Lease)}}})
	return err
}
