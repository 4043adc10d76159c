package state

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	cursorFormat = "u1-%x-%x-%x"
	// mergeWindow is how many sequence numbers are put in order at once.
	mergeWindow = 1024
)

// LedgerCursor is a reader's place among the usage records.
type LedgerCursor struct {
	// epoch is that of the latest restore, after which sequence numbers are used again.
	epoch uint64
	after uint64
	// issued is the ledger's sequence when the cursor was given out. Its reader knows of all losses up to then.
	issued uint64
}

func (c LedgerCursor) String() string { return fmt.Sprintf(cursorFormat, c.epoch, c.after, c.issued) }

// Seek finds a cursor's place, or the start if there is none. It refuses a cursor that has missed
// records, unless skipGap is set. The time is that up to which records may be missing, if any are.
func (l Ledger) Seek(text string, skipGap bool) (_ LedgerCursor, incompleteUntil time.Time, _ error) {
	place := LedgerCursor{issued: l.head.GetSequence()}
	for _, restore := range l.head.GetRestores() {
		place.epoch = restore.GetEpoch()
	}
	if text == "" {
		return place, l.DroppedUntil(), nil
	}
	var given LedgerCursor
	if _, err := fmt.Sscanf(text, cursorFormat, &given.epoch, &given.after, &given.issued); err != nil || given.String() != text || given.after > given.issued {
		return place, time.Time{}, transport.Errorf(connect.CodeInvalidArgument, "the cursor is not valid; pass the one that the last reading ended with")
	}
	var gap string
	if given.epoch == place.epoch && given.issued <= place.issued {
		place.after = given.after
		incompleteUntil = l.lastLoss(func(loss *wire.LedgerLoss) bool {
			return loss.GetSequence() > given.after && loss.GetDroppedAt() > given.issued
		})
		gap = "the cursor has fallen behind: records that it had not reached were dropped to make room"
	} else {
		place.after, incompleteUntil = l.afterRestore(given)
		gap = "the cursor is from before a restore or recovery, which may have lost records, or is another fleet's"
	}
	if !incompleteUntil.IsZero() && !skipGap {
		return place, incompleteUntil, refuse(api.RefusalUsageGap, "%s, so usage up to %s may be incomplete; `bulkhead usage --skip-gap` goes on with what is kept",
			gap, incompleteUntil.UTC().Format(time.RFC3339))
	}
	return place, incompleteUntil, nil
}

// afterRestore returns the last record that both this history and the cursor's are known to have had.
func (l Ledger) afterRestore(given LedgerCursor) (after uint64, incompleteUntil time.Time) {
	restores, epoch := l.head.GetRestores(), uint64(0)
	for _, restore := range restores {
		if epoch == given.epoch {
			latest := time.UnixMilli(restores[len(restores)-1].GetUnixMilli())
			return min(given.after, restore.GetSequence()), slices.MaxFunc([]time.Time{latest, l.DroppedUntil()}, time.Time.Compare)
		}
		epoch = restore.GetEpoch()
	}
	return 0, l.Time()
}

// After yields the records after a cursor, each with the cursor that has passed it.
func (l Ledger) After(cursor LedgerCursor) iter.Seq2[LedgerCursor, *pb.UsageRecord] {
	return func(yield func(LedgerCursor, *pb.UsageRecord) bool) {
		for window := l.window(cursor.after); len(window) > 0; window = l.window(cursor.after) {
			for _, e := range window {
				record := e.decode()
				record.Id, record.Tenant = cmp.Or(record.Id, record.Session), e.tenant
				if cursor.after = e.sequence; !yield(cursor, record) {
					return
				}
			}
		}
	}
}

type tenantsEntry struct {
	entry
	tenant string
}

// window returns, in order, the first entry after a sequence number and those that soon follow it.
func (l Ledger) window(after uint64) (window []tenantsEntry) {
	first := uint64(math.MaxUint64)
	for _, a := range l.accounts {
		if rest := a.after(after); len(rest) > 0 {
			first = min(first, rest[0].sequence)
		}
	}
	for _, a := range l.accounts {
		for _, e := range a.after(after) {
			if e.sequence-first >= mergeWindow {
				break
			}
			window = append(window, tenantsEntry{e, a.tenant})
		}
	}
	slices.SortFunc(window, func(a, b tenantsEntry) int { return cmp.Compare(a.sequence, b.sequence) })
	return window
}

func (a account) after(sequence uint64) []entry {
	at, _ := slices.BinarySearchFunc(a.entries, sequence+1, func(e entry, sequence uint64) int { return cmp.Compare(e.sequence, sequence) })
	return a.entries[at:]
}

func (e entry) decode() *pb.UsageRecord {
	record := &pb.UsageRecord{}
	_ = proto.Unmarshal(e.record, record) // The ledger encoded it, and a snapshot has a checksum.
	return record
}
