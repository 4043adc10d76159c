package raftstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/logschema"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// A batch closes at either limit. They bound how long a stop can wait behind other work.
const (
	maxBatchCommands = 512
	maxBatchBytes    = 1 << 20
)

// maxUrgentInARow keeps a steady stream of stops from starving all else.
const maxUrgentInARow = 4

type proposal struct {
	// encoded is a wire.Batch of so many commands. Encoded messages merge when they are concatenated.
	encoded  []byte
	commands int
	urgent   bool
	result   chan state.Result
}

// Propose commits a command and returns what applying it did. Concurrent proposals share one entry
// and one fsync. If ctx ends or leadership is lost first, the command may or may not have been applied.
func (s *Store) Propose(ctx context.Context, command *wire.Command) (state.Result, error) {
	return s.ProposeWith(ctx, command)
}

// ProposeWith is Propose with more commands, which directly follow in the same entry. They are applied
// whatever becomes of the first, and their results are dropped.
func (s *Store) ProposeWith(ctx context.Context, command *wire.Command, more ...*wire.Command) (state.Result, error) {
	commands, checker := append([]*wire.Command{command}, more...), s.currentChecker()
	for _, command := range commands {
		if command.GetKind() == nil { // It would halt every member, at every start.
			return state.Result{}, errors.New("cannot commit an empty command")
		}
		if err := checker.Check(command); err != nil {
			return state.Result{}, err
		}
	}
	// Encoding here makes a command that cannot be encoded fail alone, and not with its batch.
	encoded, err := proto.Marshal(&wire.Batch{Commands: commands})
	if err != nil {
		return state.Result{}, fmt.Errorf("cannot encode the command: %w", err)
	}
	lane := s.ordinary
	// Resumes share the stops' lane, or one could be overtaken by a later pause and then lift it.
	urgent := command.GetAddHold() != nil || command.GetLiftHolds() != nil || command.GetTakeTrips() != nil ||
		command.GetRevokeToken() != nil || command.GetChangeGateway().GetRevoke()
	urgent = urgent || command.GetSupervise() != nil || command.GetUnsupervise() != nil
	if urgent {
		lane = s.urgent
	}
	p := &proposal{encoded, len(commands), urgent, make(chan state.Result, 1)}
	select {
	case lane <- p:
	case <-s.stopped:
		return state.Result{}, NoLeader("this server is stopping")
	case <-ctx.Done():
		if errors.Is(context.Cause(ctx), ErrDeposed) {
			return state.Result{}, NoLeader(ErrDeposed.Error())
		}
		return state.Result{}, ctx.Err()
	}
	select {
	case result := <-p.result:
		return result, result.Err
	case <-ctx.Done():
		if !errors.Is(context.Cause(ctx), ErrDeposed) {
			return state.Result{}, ctx.Err()
		}
	}
	// The end of a term settles every proposal at once, and the answer may be that it was not attempted.
	result := <-p.result
	return result, result.Err
}

func (s *Store) logVersion() (version uint32) {
	s.machine.store.Read(func(st *state.State) { version = st.LogVersion() })
	return version
}

func (s *Store) currentChecker() *logschema.Checker {
	checker, version := s.checker.Load(), s.logVersion()
	if checker == nil || checker.Version() != version {
		checker = logschema.Current.At(version)
		s.checker.Store(checker)
	}
	return checker
}

// commit keeps one entry in flight, and looks at the urgent lane before each, so a stop waits
// behind at most one batch of other work.
func (s *Store) commit(ctx context.Context) {
	defer close(s.stopped)
	for urgentInARow := 0; ctx.Err() == nil; {
		var batch []*proposal
		if urgentInARow >= maxUrgentInARow {
			batch = gather(nil, s.ordinary)
		}
		if len(batch) == 0 {
			batch = gather(nil, s.urgent)
		}
		if len(batch) == 0 {
			select {
			case first := <-s.urgent:
				batch = gather(first, s.urgent)
			case first := <-s.ordinary:
				batch = gather(first, s.ordinary)
			case <-ctx.Done():
				return
			}
		}
		if urgentInARow++; !batch[0].urgent {
			urgentInARow = 0
		}
		results, err := s.replicate(ctx, batch)
		for _, p := range batch {
			if err != nil {
				p.result <- state.Result{Err: unavailable(err)}
			} else {
				p.result <- results[0]
				results = results[p.commands:]
			}
		}
	}
}

// gather takes what is already waiting in a lane, and waits for nothing.
func gather(first *proposal, lane <-chan *proposal) (batch []*proposal) {
	size := 0
	for next := first; ; {
		if next != nil {
			batch, size = append(batch, next), size+len(next.encoded)
		}
		if len(batch) == maxBatchCommands || size >= maxBatchBytes {
			return batch
		}
		select {
		case next = <-lane:
		default:
			return batch
		}
	}
}

func (s *Store) replicate(ctx context.Context, proposals []*proposal) ([]state.Result, error) {
	s.committing.Lock()
	defer s.committing.Unlock()
	if s.raft.State() != raft.Leader { // Raft would say so too, but not while its disk hangs.
		return nil, raft.ErrNotLeader
	}
	if proposals[0].urgent {
		// Set before the clock is read: see ConfirmLeader.
		settled := make(chan struct{})
		s.stopInFlight.Store(&settled)
		defer close(settled)
	}
	head, err := proto.Marshal(&wire.Batch{Version: s.logVersion(), UnixNano: time.Now().UnixNano()})
	if err != nil {
		return nil, err
	}
	parts := [][]byte{head}
	for _, p := range proposals {
		parts = append(parts, p.encoded)
	}
	entry := slices.Concat(parts...)
	defer s.machine.timer.since(StepCommit, time.Now())
	future := s.raft.Apply(entry, 0)
	if err := s.await(ctx, future); err != nil {
		return nil, err
	}
	if results, ok := future.Response().([]state.Result); ok {
		return results, nil
	}
	return nil, s.machine.failure()
}
