package raftstore

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// meddler is a member's transport, with the faults that a test sets.
type meddler struct {
	Transport
	// delayed keeps back the answers to the messages that it selects, until it is closed.
	delayed atomic.Pointer[delay]
	// cutSnapshots sends only the first half of each, and counts them.
	cutSnapshots atomic.Bool
	cut          atomic.Int32
}

type delay struct {
	selects func(*raft.AppendEntriesRequest) bool
	until   chan struct{}
}

func (m *meddler) AppendEntries(id raft.ServerID, to raft.ServerAddress, request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse) error {
	err := m.Transport.AppendEntries(id, to, request, response)
	if d := m.delayed.Load(); d != nil && d.selects(request) {
		<-d.until
	}
	return err
}

func (m *meddler) InstallSnapshot(id raft.ServerID, to raft.ServerAddress, request *raft.InstallSnapshotRequest, response *raft.InstallSnapshotResponse, data io.Reader) error {
	if !m.cutSnapshots.Load() {
		return m.Transport.InstallSnapshot(id, to, request, response, data)
	}
	defer m.cut.Add(1)
	half := *request
	half.Size /= 2
	return m.Transport.InstallSnapshot(id, to, &half, response, io.LimitReader(data, half.Size))
}

func (m *member) meddler() *meddler { return m.config.Transport.(*meddler) }

func (m *member) delay(selects func(*raft.AppendEntriesRequest) bool) (release func()) {
	d := &delay{selects, make(chan struct{})}
	m.meddler().delayed.Store(d)
	return sync.OnceFunc(func() { close(d.until) })
}

func (m *member) holds() (count int) {
	m.state.Read(func(s *state.State) { count = len(s.Holds()) })
	return count
}

// confirming asks for a confirmation, as a lease does, and returns where the answer will be.
func (m *member) confirming() <-chan error {
	answer := make(chan error, 1)
	go func() { answer <- m.ConfirmLeader(context.Background()) }()
	synctest.Wait()
	return answer
}

func startMeddled(t *testing.T) (all []*member, leader *member, followers []*member) {
	all = newMembers(t, 3)
	for _, m := range all {
		m.config.Transport = &meddler{Transport: m.peers}
		m.start(idle)
	}
	for _, command := range setUp() {
		_, _ = submit(t.Context(), all, command) // As in startCluster.
	}
	leader = awaitLeader(t, all...)
	return all, leader, slices.DeleteFunc(slices.Clone(all), func(m *member) bool { return m == leader })
}

// withClockStopped runs a scenario in which no timeout fires unless the test waits for it, as for a
// leader whose process was stopped.
func withClockStopped(t *testing.T, scenario func(t *testing.T, all []*member, leader *member, followers []*member)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) }) // Lets the transport's timeouts run out.
		all, leader, followers := startMeddled(t)
		synctest.Wait()
		scenario(t, all, leader, followers)
	})
}

func TestADeposedLeaderIsNotConfirmedByAnswersThatWereUnderWay(t *testing.T) {
	withClockStopped(t, func(t *testing.T, all []*member, old *member, rest []*member) {
		release := old.delay(func(*raft.AppendEntriesRequest) bool { return true })
		defer release()
		// Both followers accept this heartbeat, and their answers are held up.
		early := old.confirming()

		old.isolate(all)
		election := &raft.TimeoutNowRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}}
		if err := rest[1].peers.TimeoutNow(rest[0].id, rest[0].peers.LocalAddr(), election, &raft.TimeoutNowResponse{}); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		rest[0].must(pauseNode())

		late := old.confirming()
		if old.raft.State() != raft.Leader || old.holds() != 0 {
			t.Fatal("the old leader has noticed, so this shows nothing")
		}
		release()
		if err := <-early; err != nil {
			t.Errorf("a lease asked for before the hold: %v", err)
		}
		if err := <-late; api.RefusalOf(err).GetReason() != api.RefusalNoLeader {
			t.Errorf("a lease asked for after the hold: %v", err)
		}
	})
}

func TestALeaseWaitsForAStopThatIsAlreadyDated(t *testing.T) {
	withClockStopped(t, func(t *testing.T, _ []*member, leader *member, _ []*member) {
		release := leader.delay(func(r *raft.AppendEntriesRequest) bool { return len(r.Entries) > 0 })
		defer release()
		go func() { _, _ = leader.Propose(t.Context(), pauseNode()) }()
		synctest.Wait()

		answer := leader.confirming()
		if len(answer) > 0 {
			t.Fatalf("answered (%v) while the stop was in flight", <-answer)
		}
		release()
		if err := <-answer; err != nil || leader.holds() != 1 {
			t.Errorf("answered (%v) with %d holds", err, leader.holds())
		}
	})
}

func TestAMemberWithNoVoteConfirmsNothing(t *testing.T) {
	withClockStopped(t, func(t *testing.T, all []*member, leader *member, followers []*member) {
		if err := leader.raft.DemoteVoter(followers[0].id, 0, 0).Error(); err != nil {
			t.Fatal(err)
		}
		if err := <-leader.confirming(); err != nil {
			t.Fatalf("with both voters: %v", err)
		}
		followers[1].isolate(all)
		if err := <-leader.confirming(); err == nil {
			t.Error("confirmed with one voter of two")
		}
	})
}

func TestANewLeaderThatLagsIsNotConfirmedUntilItHasTheHold(t *testing.T) {
	t.Parallel()
	all, _, followers := startMeddled(t)
	awaitEqualStates(t, all)
	slow, stalled, resume := followers[0], make(chan struct{}), make(chan struct{})
	unstall := sync.OnceFunc(func() { close(resume) })
	defer unstall()
	go slow.state.Read(func(*state.State) {
		close(stalled)
		<-resume
	})
	<-stalled
	others := slices.DeleteFunc(slices.Clone(all), func(m *member) bool { return m == slow })
	if _, err := submit(t.Context(), others, pauseNode()); err != nil {
		t.Fatal(err)
	}

	testkit.Eventually(t, func() error {
		for _, m := range others {
			_ = m.raft.LeadershipTransferToServer(slow.id, slow.peers.LocalAddr()).Error() // One at most leads.
		}
		if slow.raft.VerifyLeader().Error() != nil {
			return errors.New("it does not lead")
		}
		return nil
	})
	if err := slow.ConfirmLeader(t.Context()); err == nil {
		t.Error("confirmed before it had applied the hold")
	}
	unstall()
	if holds := awaitLeader(t, all...).holds(); holds == 0 {
		t.Error("confirmed without the hold")
	}
}

func TestATruncatedSnapshotFromTheLeaderChangesNothing(t *testing.T) {
	t.Parallel()
	all, _, followers := startMeddled(t)
	awaitEqualStates(t, all)
	behind, others := followers[0], slices.DeleteFunc(slices.Clone(all), func(m *member) bool { return m == followers[0] })
	behind.isolate(all)
	for _, id := range []string{"s1", "s2", "s3", "s4"} {
		for range entriesPerMessage { // More than the message that is being offered to it can hold.
			if _, err := submit(t.Context(), others, create(id)); err != nil {
				t.Fatal(err)
			}
		}
	}
	awaitEqualStates(t, others)
	for _, m := range others {
		m.compact()
		m.meddler().cutSnapshots.Store(true)
	}
	cuts := func(atLeast int32) func() error {
		return func() error {
			if others[0].meddler().cut.Load()+others[1].meddler().cut.Load() < atLeast {
				return errors.New("too few snapshots were sent")
			}
			return nil
		}
	}

	behind.connect(all)
	testkit.Eventually(t, cuts(2))
	behind.state.Read(func(s *state.State) {
		if s.Cluster() == nil || s.SessionCount() > 1 {
			t.Errorf("it has %d sessions, and settings %v", s.SessionCount(), s.Cluster())
		}
	})
	before := behind.encoded()
	testkit.Eventually(t, cuts(4))
	if !bytes.Equal(behind.encoded(), before) {
		t.Error("half a snapshot changed the state")
	}
	for _, m := range others {
		m.meddler().cutSnapshots.Store(false)
	}
	awaitEqualStates(t, all)
}

func TestAMemberThatCannotWriteItsLogStops(t *testing.T) {
	t.Parallel()
	m := newSingle(t)
	if err := m.logs.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := m.Propose(t.Context(), pauseNode()); err == nil {
		t.Error("the write was acknowledged")
	}
	if err := m.wait(); err == nil || !strings.Contains(err.Error(), "cannot write the Raft log") {
		t.Errorf("it ended with %v", err)
	}
}

func TestAMemberThatCannotWriteItsTermStopsWithoutAPanic(t *testing.T) {
	t.Parallel()
	m := newSingle(t)
	if err := m.logs.Close(); err != nil {
		t.Fatal(err)
	}
	_, other := raft.NewInmemTransport("")
	other.Connect(m.peers.LocalAddr(), m.peers)
	heartbeat := &raft.AppendEntriesRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}, Term: 99}
	var response raft.AppendEntriesResponse
	if err := other.AppendEntries(m.id, m.peers.LocalAddr(), heartbeat, &response); err == nil && response.Success {
		t.Error("it followed a term that it could not record")
	}
	if err := m.wait(); err == nil || !strings.Contains(err.Error(), "cannot write the Raft log") {
		t.Errorf("it ended with %v", err)
	}
}

func TestALeaderWhoseDiskHangsIsReplaced(t *testing.T) {
	t.Parallel()
	_, leader, followers := startMeddled(t)
	// Simulated: a write that began long ago, and has not returned.
	leader.logs.appending.Store(new(time.Now().Add(-stallLimit)))
	awaitLeader(t, followers...)
}

func TestLeasesDoNotKeepALeaderWhoseDiskHangsInOffice(t *testing.T) {
	withClockStopped(t, func(t *testing.T, _ []*member, leader *member, followers []*member) {
		leader.logs.appending.Store(new(time.Now().Add(-2 * stallLimit))) // Simulated, as above.
		if leader.ConfirmLeader(t.Context()) == nil {
			t.Error("it would grant a lease, though it can commit no stop")
		}
		awaitLeader(t, followers...)
	})
}

// unanswered is a future of a member whose main loop is waiting for the disk.
type unanswered <-chan struct{}

func (u unanswered) Error() error {
	<-u
	return raft.ErrRaftShutdown
}

func TestAWriteDoesNotWaitForTheDiskOfAFormerLeader(t *testing.T) {
	withClockStopped(t, func(t *testing.T, _ []*member, _ *member, followers []*member) {
		former := followers[0]
		former.logs.appending.Store(new(time.Now()))
		ctx, cancel := context.WithTimeout(t.Context(), 2*stallLimit)
		defer cancel()
		if err := former.await(ctx, unanswered(t.Context().Done())); !errors.Is(err, raft.ErrLeadershipLost) {
			t.Errorf("the wait ended with %v", err)
		}
	})
}
