package raftstore

import (
	"context"
	"strings"

	"github.com/hashicorp/raft"
)

// Member is one server in the cluster's configuration.
type Member struct {
	ID string
	// Address is the HOST:PORT at which it joined.
	Address string
	Voter   bool
}

// RaftAddress is "ID@ADDRESS". The transport then knows whom it is to reach, wherever that member
// has moved, and two members may swap addresses.
func (m Member) RaftAddress() raft.ServerAddress { return raft.ServerAddress(m.ID + "@" + m.Address) }

// MemberAt reverses RaftAddress.
func MemberAt(address raft.ServerAddress) Member {
	id, hostPort, _ := strings.Cut(string(address), "@")
	return Member{ID: id, Address: hostPort}
}

// Members returns the latest configuration that this member has, committed or not.
func (s *Store) Members() (members []Member) {
	for _, server := range s.raft.GetConfiguration().Configuration().Servers {
		members = append(members, Member{string(server.ID), MemberAt(server.Address).Address, server.Suffrage == raft.Voter})
	}
	return members
}

// Put adds a member, or gives it a vote. It never takes a vote away.
func (s *Store) Put(ctx context.Context, m Member) error {
	add := s.raft.AddNonvoter
	if m.Voter {
		add = s.raft.AddVoter
	}
	return s.change(ctx, func() raft.Future { return add(raft.ServerID(m.ID), m.RaftAddress(), 0, 0) })
}

// Remove takes a member out of the cluster. A leader that removes itself steps down.
func (s *Store) Remove(ctx context.Context, id string) error {
	return s.change(ctx, func() raft.Future { return s.raft.RemoveServer(raft.ServerID(id), 0, 0) })
}

// Transfer hands leadership to a voter. It waits for the batch in flight and keeps the next back,
// so that no write is left in doubt.
func (s *Store) Transfer(ctx context.Context, to Member) error {
	s.committing.Lock()
	defer s.committing.Unlock()
	return s.await(ctx, s.raft.LeadershipTransferToServer(raft.ServerID(to.ID), to.RaftAddress()))
}

// change outlasts the term, whose end it may be the cause of.
func (s *Store) change(ctx context.Context, propose func() raft.Future) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := s.await(context.WithoutCancel(ctx), propose()); err != nil {
		return unavailable(err)
	}
	return nil
}

// Settled reports whether this member leads, and all that it had proposed is committed.
func (s *Store) Settled(ctx context.Context) bool { return s.await(ctx, s.raft.Barrier(0)) == nil }

// Status is one member's view of the cluster.
type Status struct {
	// Role is "leader", "follower", "candidate" or "shutdown".
	Role string
	// Leader is the leader's id, if this member knows one.
	Leader                               string
	Term                                 uint64
	LastIndex, CommitIndex, AppliedIndex uint64
}

// Status takes no lock that a write would wait for.
func (s *Store) Status() Status {
	leader, _ := s.Leader()
	return Status{
		Role: strings.ToLower(s.raft.State().String()), Leader: leader, Term: s.raft.CurrentTerm(),
		LastIndex: s.raft.LastIndex(), CommitIndex: s.raft.CommitIndex(), AppliedIndex: s.raft.AppliedIndex(),
	}
}
