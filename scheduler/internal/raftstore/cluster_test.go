package raftstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// submit offers a command to each member in turn, as a client with failover does, until one commits it.
func submit(ctx context.Context, members []*member, command *wire.Command) (state.Result, error) {
	for {
		for _, m := range members {
			if result, err := m.Propose(ctx, command); connect.CodeOf(err) != connect.CodeUnavailable {
				return result, err
			}
		}
		select {
		case <-time.After(electionTimeout / 20):
		case <-ctx.Done():
			return state.Result{}, ctx.Err()
		}
	}
}

func startCluster(t *testing.T) []*member {
	members := newMembers(t, 3)
	for _, m := range members {
		m.start(idle)
	}
	for _, command := range setUp() {
		// A retry is refused if the first try was committed after all; what follows would notice a real failure.
		_, _ = submit(t.Context(), members, command)
	}
	return members
}

// depose cuts the leader off until another has taken over, and returns it still cut off.
func depose(t *testing.T, members []*member) (old *member, rest []*member) {
	old = awaitLeader(t, members...)
	old.isolate(members)
	rest = slices.DeleteFunc(slices.Clone(members), func(m *member) bool { return m == old })
	awaitLeader(t, rest...)
	return old, rest
}

func awaitEqualStates(t *testing.T, members []*member) {
	t.Helper()
	testkit.Eventually(t, func() error {
		want := awaitLeader(t, members...).encoded()
		if slices.ContainsFunc(members, func(m *member) bool { return !bytes.Equal(m.encoded(), want) }) {
			return errors.New("the members' states differ")
		}
		return nil
	})
}

// liveOut takes one session from its creation to its end. It asks for a core without looking whether
// that is free, so only the state machine stands between it and the other sessions.
func liveOut(ctx context.Context, members []*member, id string) error {
	if _, err := submit(ctx, members, create(id)); err != nil {
		return err
	}
	plan := &wire.PlaceSessions{}
	for cpu := range uint32(3) {
		plan.Sessions = append(plan.Sessions, &wire.PlacedSession{Session: id, Placement: &wire.Placement{Node: "n1", Cpus: []uint32{cpu}, Memory: []*wire.Memory{{Mib: 128}}}})
	}
	for _, command := range []*wire.Command{
		{Kind: &wire.Command_PlaceSessions{PlaceSessions: plan}},
		{Kind: &wire.Command_StopSession{StopSession: &wire.StopSession{Session: id}}},
		{Kind: &wire.Command_ReportSessions{ReportSessions: &wire.ReportSessions{Node: "n1", Sessions: []*wire.SessionStatus{{Session: id, Outcome: &wire.Outcome{}}}}}},
	} {
		if _, err := submit(ctx, members, command); err != nil {
			return err
		}
	}
	return nil
}

func TestFailoversLoseNothingAndGiveNoCoreTwice(t *testing.T) {
	t.Parallel()
	const failovers, clients, sessionsEach = 3, 8, 5
	members := startCluster(t)
	for round := range failovers {
		var working sync.WaitGroup
		underWay := make(chan struct{}, clients*sessionsEach)
		for client := range clients {
			working.Go(func() {
				for i := range sessionsEach {
					if err := liveOut(t.Context(), members, fmt.Sprint(round, "-", client, "-", i)); err != nil {
						t.Error(err)
					}
					underWay <- struct{}{}
				}
			})
		}
		<-underWay
		old, _ := depose(t, members)
		old.connect(members)
		working.Wait()
	}
	awaitEqualStates(t, members)

	replay, placed := state.NewStore(), map[string]bool{}
	for i, batch := range members[0].batches(0) {
		if _, err := replay.Apply(uint64(i+1), batch); err != nil {
			t.Fatal(err)
		}
		replay.Read(func(s *state.State) {
			owners := map[int]string{}
			for session := range s.Sessions(0) {
				if session.Pending() || session.Ended() {
					continue
				}
				cpu := session.Placement.CPUs[0]
				if owners[cpu] != "" {
					t.Fatalf("after batch %d, %s and %s both have CPU %d", i+1, owners[cpu], session.ID, cpu)
				}
				owners[cpu], placed[session.ID] = session.ID, true
			}
		})
	}
	members[0].state.Read(func(s *state.State) {
		if s.SessionCount() != failovers*clients*sessionsEach || len(placed) <= 3 {
			t.Errorf("there are %d sessions, and %d were placed", s.SessionCount(), len(placed))
		}
		for session := range s.Sessions(0) {
			if word := s.StateOf(session); word != api.SessionExited {
				t.Errorf("session %s is %s", session.ID, word)
			}
		}
	})
}

func TestDeposedLeaderConfirmsNothingAndCatchesUpBySnapshot(t *testing.T) {
	t.Parallel()
	members := startCluster(t)
	old, rest := depose(t, members)
	for _, command := range []*wire.Command{pauseNode(), create("s1"), create("s2")} {
		if _, err := submit(t.Context(), rest, command); err != nil {
			t.Fatal(err)
		}
	}
	if err := old.ConfirmLeader(t.Context()); connect.CodeOf(err) != connect.CodeUnavailable {
		t.Errorf("the deposed leader, which lacks the hold, confirmed with %v", err)
	}
	if _, err := old.Propose(t.Context(), resumeNode()); connect.CodeOf(err) != connect.CodeUnavailable {
		t.Errorf("the deposed leader answered a resume with %v", err)
	}

	awaitEqualStates(t, rest)
	for _, m := range rest {
		m.compact()
	}
	old.connect(members)
	awaitEqualStates(t, members)
	old.state.Read(func(s *state.State) {
		if len(s.Holds()) != 1 {
			t.Errorf("the holds are %v", s.Holds())
		}
	})
}

func TestLeadRunsOnceCaughtUpAndEndsBeforeRun(t *testing.T) {
	t.Parallel()
	m := newSingle(t)
	m.must(pauseNode())
	m.shutDown()

	holds, ended := make(chan int, 1), false
	m.start(func(ctx context.Context) {
		m.state.Read(func(s *state.State) { holds <- len(s.Holds()) })
		<-ctx.Done()
		ended = true
	})
	if got := <-holds; got != 1 {
		t.Errorf("lead began with %d holds, want the one in the log", got)
	}
	if m.shutDown(); !ended {
		t.Error("Run returned before lead did")
	}
}
