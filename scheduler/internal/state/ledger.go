package state

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	defaultUsageBytes = 64 << 20
	// entryBytes is what an entry costs beside its record.
	entryBytes = 32
	// A ledger that is full drops this fraction of its limit at once, so that it seldom has to look for whose.
	trimFraction = 1024
)

// ledger keeps the latest usage records, numbered across all tenants in the order that they were written.
type ledger struct {
	// now is the latest time of any batch, in Unix milliseconds. After a step back of the leader's clock
	// it stands still until that has caught up, so no stretch of time is counted twice.
	now      int64
	sequence uint64
	restores []*wire.LedgerRestore
	accounts map[string]*account // by tenant
	bytes    int
}

// account is one tenant's part of the ledger. No entry is ever overwritten, so a copy stays as it was.
type account struct {
	tenant  string
	entries []entry
	bytes   int
	loss    *wire.LedgerLoss
	// unfreed counts the dropped entries that are still in the array behind entries.
	unfreed int
}

// entry has its record encoded, which takes far less memory than a message and its maps.
type entry struct {
	sequence uint64
	record   []byte
}

func (e entry) size() int { return entryBytes + len(e.record) }

func (l *ledger) advance(unixNano int64) { l.now = max(l.now, time.Unix(0, unixNano).UnixMilli()) }

func (l *ledger) noteRestore(epoch uint64) {
	l.restores = append(l.restores, &wire.LedgerRestore{Epoch: epoch, Sequence: l.sequence, UnixMilli: l.now})
}

func (l *ledger) write(tenant string, record *pb.UsageRecord) {
	encoded, _ := deterministic.Marshal(record) // Its strings have all been decoded, so they are valid.
	l.sequence++
	l.add(l.accountOf(tenant), entry{l.sequence, encoded})
}

func (l *ledger) accountOf(tenant string) *account {
	if l.accounts[tenant] == nil {
		l.accounts[tenant] = &account{tenant: tenant}
	}
	return l.accounts[tenant]
}

func (l *ledger) add(a *account, e entry) {
	a.entries, a.bytes, l.bytes = append(a.entries, e), a.bytes+e.size(), l.bytes+e.size()
}

// trim drops the oldest records of whoever has the most, so that a flood costs only its own tenant.
// It goes by size, not by age, so that a step of the clock removes nothing.
func (l *ledger) trim(limits *wire.Limits) {
	limit := int(cmp.Or(limits.GetUsageBytes(), defaultUsageBytes))
	for l.bytes > limit {
		a := slices.MaxFunc(slices.Collect(maps.Values(l.accounts)), func(a, b *account) int {
			return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.tenant, b.tenant))
		})
		count, freed := 0, 0
		for ; count < len(a.entries) && freed <= limit/trimFraction; count++ {
			freed += a.entries[count].size()
		}
		last := a.entries[count-1]
		a.loss = &wire.LedgerLoss{Sequence: last.sequence, WrittenUnixMilli: last.decode().GetEndTime().AsTime().UnixMilli(), DroppedAt: l.sequence}
		a.entries, a.bytes, l.bytes = a.entries[count:], a.bytes-freed, l.bytes-freed
		if a.unfreed += count; a.unfreed > len(a.entries)/8 {
			a.entries, a.unfreed = append([]entry(nil), a.entries...), 0
		}
	}
}

// Ledger is the usage records at one moment. It may be kept after the read.
type Ledger struct {
	head     *wire.LedgerRecord
	accounts []account
}

// Ledger returns the usage records of one tenant, or of all if none is named. It copies no record.
func (s *State) Ledger(tenant string) Ledger {
	l := Ledger{head: &wire.LedgerRecord{UnixMilli: s.ledger.now, Sequence: s.ledger.sequence, Restores: s.ledger.restores}}
	for _, a := range s.ledger.accounts {
		if tenant == "" || tenant == a.tenant {
			l.accounts = append(l.accounts, *a)
		}
	}
	return l
}

// Time is the latest that any batch has had.
func (l Ledger) Time() time.Time { return time.UnixMilli(l.head.GetUnixMilli()) }

// Size is how many records there are, and how many bytes they count for against the limit.
func (l Ledger) Size() (records, bytes int) {
	for _, a := range l.accounts {
		records, bytes = records+len(a.entries), bytes+a.bytes
	}
	return records, bytes
}

// DroppedUntil is when the newest record that was dropped had been written, or zero if none was.
func (l Ledger) DroppedUntil() time.Time {
	return l.lastLoss(func(*wire.LedgerLoss) bool { return true })
}

func (l Ledger) lastLoss(counts func(*wire.LedgerLoss) bool) (written time.Time) {
	for _, a := range l.accounts {
		if at := time.UnixMilli(a.loss.GetWrittenUnixMilli()); a.loss != nil && counts(a.loss) && at.After(written) {
			written = at
		}
	}
	return written
}

func (e *encoder) writeLedger(l Ledger) {
	e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Ledger{Ledger: l.head}})
	for _, a := range slices.SortedFunc(slices.Values(l.accounts), func(a, b account) int { return cmp.Compare(a.tenant, b.tenant) }) {
		e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Account{Account: &wire.AccountRecord{Tenant: a.tenant, Loss: a.loss}}})
		for _, kept := range a.entries {
			e.write(&wire.SnapshotRecord{Kind: &wire.SnapshotRecord_LedgerEntry{LedgerEntry: &wire.LedgerEntry{Sequence: kept.sequence, Record: kept.record}}})
		}
	}
}

func (d *decoder) addToLedger(record *wire.SnapshotRecord) error {
	l := &d.state.ledger
	switch head, kept := record.GetLedger(), record.GetLedgerEntry(); {
	case head != nil:
		l.now, l.sequence, l.restores = head.GetUnixMilli(), head.GetSequence(), head.GetRestores()
	case kept == nil:
		d.account = l.accountOf(record.GetAccount().GetTenant())
		d.account.loss = record.GetAccount().GetLoss()
	case d.account == nil:
		return errors.New("a usage record comes before any account")
	default:
		l.add(d.account, entry{kept.GetSequence(), kept.GetRecord()})
	}
	return nil
}
