package raftstore

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// reign proves that a quorum still follows this member in one term, by heartbeats that were sent
// after the question was asked. Raft's own VerifyLeader also counts answers to earlier heartbeats,
// and answers from members with no vote, so a deposed leader can pass it.
//
// Each voter has at most one heartbeat under way, which serves all who asked before it left.
type reign struct {
	store *Store
	term  uint64
	ended <-chan struct{}

	mu sync.Mutex
	// asked numbers the questions, and answered holds the latest that each voter has answered.
	asked    uint64
	answered map[raft.ServerID]uint64
	probing  map[raft.ServerID]bool
	waiting  int
	// heard is closed and replaced at each answer.
	heard chan struct{}
}

func newReign(store *Store, term uint64, ended <-chan struct{}) *reign {
	return &reign{
		store: store, term: term, ended: ended,
		answered: map[raft.ServerID]uint64{}, probing: map[raft.ServerID]bool{}, heard: make(chan struct{}),
	}
}

func (r *reign) lasts() bool {
	return r.store.raft.State() == raft.Leader && r.store.raft.CurrentTerm() == r.term && r.store.machine.failure() == nil
}

func (r *reign) confirm(ctx context.Context) error {
	r.mu.Lock()
	r.asked++
	r.waiting++
	question := r.asked
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.waiting--
	}()

	for ctx.Err() == nil {
		if !r.lasts() {
			return ErrDeposed
		}
		quorum, heard := r.poll(question)
		if quorum {
			return nil
		}
		select {
		case <-heard:
		case <-time.After(stallLimit): // Raft does not announce the end of a term while its disk hangs.
		case <-r.ended:
			return ErrDeposed
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// poll counts the voters that have answered a question, and sees to it that the rest are asked.
func (r *reign) poll(question uint64) (quorum bool, heard <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	voters, following := 0, 0
	for _, server := range r.store.raft.GetConfiguration().Configuration().Servers {
		if server.Suffrage != raft.Voter {
			continue
		}
		voters++
		if server.ID == r.store.id || r.answered[server.ID] >= question {
			following++
		} else if !r.probing[server.ID] {
			r.probing[server.ID] = true
			go r.probe(server)
		}
	}
	return following > voters/2, r.heard
}

func (r *reign) probe(voter raft.Server) {
	for {
		r.mu.Lock()
		question := r.asked
		if r.waiting == 0 || r.answered[voter.ID] == question || !r.lasts() {
			r.probing[voter.ID] = false
			r.mu.Unlock()
			return
		}
		r.mu.Unlock()

		if !r.follows(voter) {
			time.Sleep(retryPause)
			continue
		}
		r.mu.Lock()
		r.answered[voter.ID] = question
		close(r.heard)
		r.heard = make(chan struct{})
		r.mu.Unlock()
	}
}

// follows sends the heartbeat that Raft itself would, and so none while the disk hangs.
func (r *reign) follows(voter raft.Server) bool {
	if r.store.logs.stalled() {
		return false
	}
	peers := r.store.peers
	request := &raft.AppendEntriesRequest{Term: r.term, RPCHeader: raft.RPCHeader{
		ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(r.store.id), Addr: peers.EncodePeer(r.store.id, peers.LocalAddr()),
	}}
	var response raft.AppendEntriesResponse
	return peers.AppendEntries(voter.ID, voter.Address, request, &response) == nil && response.Success && response.Term == r.term
}
