package receipt

import (
	"context"
	"maps"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// savePause lets a fleet's confirmations share a few entries of the log. The first does not wait.
	savePause   = 50 * time.Millisecond
	retryPeriod = time.Second
	sweepPeriod = time.Minute
	// maxSaved bounds one command, and so how long a stop can wait behind it.
	maxSaved = 4096
)

// Run commits the confirmations that the book hears, until ctx ends.
func (b *Book) Run(ctx context.Context) {
	sweep := time.NewTicker(sweepPeriod)
	defer sweep.Stop()
	for ctx.Err() == nil {
		command := b.takeStock()
		if len(command.GetReceipts()) == 0 {
			select {
			case <-b.news:
			case <-sweep.C:
				b.sweep()
			case <-ctx.Done():
			}
			continue
		}
		pause := savePause
		if _, err := b.config.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ConfirmReceipts{ConfirmReceipts: command}}); err == nil {
			b.saved(command)
		} else if pause = retryPeriod; ctx.Err() == nil {
			b.config.Log.Warn().Err(err).Msg("cannot record the confirmations of receipts; trying again")
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

func (b *Book) takeStock() *wire.ConfirmReceipts {
	b.mu.Lock()
	defer b.mu.Unlock()
	command, room := &wire.ConfirmReceipts{}, maxSaved
	for sequence, e := range b.unsaved {
		nodes := e.unsaved[:min(len(e.unsaved), room)]
		command.Receipts = append(command.Receipts, &wire.ReceiptConfirmations{Receipt: e.record.GetHead().GetId(), Sequence: sequence, Nodes: nodes})
		if room -= len(nodes); room == 0 {
			break
		}
	}
	return command
}

// saved forgets each receipt of which the log now says everything.
func (b *Book) saved(command *wire.ConfirmReceipts) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, committed := range command.GetReceipts() {
		sequence := committed.GetSequence()
		e := b.unsaved[sequence]
		if e.unsaved = e.unsaved[len(committed.GetNodes()):]; len(e.unsaved) > 0 {
			continue
		}
		if delete(b.unsaved, sequence); e.missing == 0 {
			delete(b.entries, sequence)
		}
	}
}

// sweep forgets the receipts that were dropped unconfirmed.
func (b *Book) sweep() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.config.State.Read(func(s *state.State) {
		maps.DeleteFunc(b.entries, func(sequence uint64, e *entry) bool {
			return s.Receipt(e.record.GetHead().GetId()).GetSequence() != sequence
		})
	})
}
