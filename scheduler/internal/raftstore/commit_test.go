package raftstore

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type backlog struct {
	entries []*wire.Batch
	results []state.Result
}

// commitBacklog queues commands, in order, behind an entry that cannot commit, and then lets it.
// The clock stands still meanwhile, so the leader keeps its term.
func commitBacklog(t *testing.T, commands []*wire.Command, withEach ...*wire.Command) (b backlog) {
	synctest.Test(t, func(t *testing.T) {
		members := newMembers(t, 2)
		t.Cleanup(func() { time.Sleep(time.Minute) }) // Lets the transport's timeouts run out.
		for _, m := range members {
			m.start(idle)
		}
		leader := awaitLeader(t, members...)
		leader.must(setUp()...)
		synctest.Wait()
		from := leader.raft.LastIndex()

		leader.isolate(members)
		var proposers sync.WaitGroup
		results := make([]state.Result, 1+len(commands))
		for i, command := range append([]*wire.Command{create("in flight")}, commands...) {
			proposers.Go(func() {
				result, err := leader.ProposeWith(t.Context(), command, withEach...)
				result.Err = err
				results[i] = result
			})
			synctest.Wait()
		}
		leader.connect(members)
		proposers.Wait()
		synctest.Wait()
		b = backlog{leader.batches(from), results[1:]}
	})
	return b
}

func (b backlog) expectSizes(t *testing.T, want ...int) {
	t.Helper()
	var sizes []int
	for _, entry := range b.entries {
		sizes = append(sizes, len(entry.GetCommands()))
	}
	if !slices.Equal(sizes, want) {
		t.Fatalf("the entries hold %v commands, want %v", sizes, want)
	}
}

func creates(count int) (commands []*wire.Command) {
	for i := range count {
		commands = append(commands, create(fmt.Sprint("s", i)))
	}
	return commands
}

func TestConcurrentProposalsShareBoundedEntries(t *testing.T) {
	b := commitBacklog(t, creates(maxBatchCommands+10))
	b.expectSizes(t, 1, maxBatchCommands, 10)
	for i, result := range b.results {
		if want := fmt.Sprint("s", i); result.Err != nil || !slices.Equal(result.Sessions, []string{want}) {
			t.Fatalf("the proposer of %s was told %+v", want, result)
		}
	}

	large := creates(3)
	for _, command := range large {
		command.GetCreateSessions().Specs[0].Files = []*pb.File{{Content: make([]byte, maxBatchBytes/2)}}
	}
	commitBacklog(t, large).expectSizes(t, 1, 2, 1)
}

func TestEachProposerHearsOfItsFirstCommand(t *testing.T) {
	b := commitBacklog(t, creates(3), create("another"))
	b.expectSizes(t, 2, 6)
	for i, result := range b.results {
		if want := fmt.Sprint("s", i); !slices.Equal(result.Sessions, []string{want}) {
			t.Errorf("the proposer of %s was told %+v", want, result)
		}
	}
}

func TestStopWaitsBehindAtMostOneBatch(t *testing.T) {
	b := commitBacklog(t, append(creates(maxBatchCommands+10), pauseNode()))
	b.expectSizes(t, 1, 1, maxBatchCommands, 10)
	if b.entries[1].GetCommands()[0].GetAddHold() == nil {
		t.Fatalf("the entry after the one in flight is %v", b.entries[1])
	}
}

func TestAFloodOfStopsLetsOtherWorkThrough(t *testing.T) {
	commands := creates(3)
	for range maxUrgentInARow + 1 {
		stop := pauseNode()
		stop.GetAddHold().Hold.Reason = strings.Repeat("x", maxBatchBytes) // Each fills a batch.
		commands = append(commands, stop)
	}
	commitBacklog(t, commands).expectSizes(t, 1, 1, 1, 1, 1, 3, 1)
}

func TestEarlierResumeDoesNotLiftALaterPause(t *testing.T) {
	b := commitBacklog(t, []*wire.Command{resumeNode(), pauseNode()})
	if resume := b.results[0]; resume.Err != nil || len(resume.Stop.Lifted) > 0 {
		t.Fatalf("the resume gave %v, %+v", resume.Err, resume.Stop)
	}
}

func TestBadCommandFailsAlone(t *testing.T) {
	b := commitBacklog(t, []*wire.Command{create("s1"), create("not UTF-8 \xff"), {}, setUp()[0], create("s2")})
	for i, wantErr := range []bool{false, true, true, true, false} {
		if err := b.results[i].Err; (err != nil) != wantErr {
			t.Errorf("command %d gave %v", i, err)
		}
	}
}
