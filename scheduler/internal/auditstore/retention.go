package auditstore

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
)

// The limits of a store that is given none.
const (
	DefaultBytes = 4 << 30
	DefaultAge   = 30 * 24 * time.Hour

	minBytes = 1 << 20
	minAge   = time.Hour
)

// Limits say how much of the trail is kept, and for how long after it arrived.
type Limits struct {
	Bytes int
	Age   time.Duration
}

// Complete gives a zero its default.
func (l *Limits) Complete() error {
	l.Bytes, l.Age = cmp.Or(l.Bytes, DefaultBytes), cmp.Or(l.Age, DefaultAge)
	if l.Bytes < minBytes || l.Age < minAge {
		return fmt.Errorf("cannot keep an audit trail of %d bytes for %s: --audit-size must be at least 1MiB, and --audit-retention at least 1h", l.Bytes, l.Age)
	}
	return nil
}

// Expiry gives up the records of a chain up to one.
type Expiry struct {
	Sequence uint64
	// Early counts those that go for want of room, before their time.
	Early uint64
}

// Expiries says, by producer, what has to go for the store to be within its limits. Room is taken from
// whichever server, node or gateway has most, so that one's flood does not cost another's history.
// Only what is anchored can go, since its anchor is what tells retention from tampering.
func (s *Store) Expiries(anchors map[string]*pb.AuditAnchor, now time.Time) map[string]Expiry {
	type candidate struct {
		chain.Segment
		producer string
	}
	type share struct {
		size       int64
		candidates []candidate
	}
	expiries, shares, total := map[string]Expiry{}, map[string]*share{}, int64(0)
	for producer := range s.Heads() {
		writer, anchor := chain.WriterOf(producer), anchors[producer]
		shares[writer] = cmp.Or(shares[writer], &share{})
		var written time.Time
		for _, segment := range s.segments(producer) {
			// A step of the clock must not put a chain's segments out of order.
			if segment.Written.Before(written) {
				segment.Written = written
			}
			written = segment.Written
			switch anchored := segment.Last <= anchor.GetSequence(); {
			case segment.Last <= anchor.GetExpired():
				continue
			case anchored && now.Sub(written) > s.limits.Age:
				expiries[producer] = Expiry{Sequence: segment.Last}
				continue
			case anchored:
				shares[writer].candidates = append(shares[writer].candidates, candidate{segment, producer})
			}
			shares[writer].size, total = shares[writer].size+segment.Size, total+segment.Size
		}
	}
	for _, share := range shares {
		slices.SortStableFunc(share.candidates, func(a, b candidate) int { return a.Written.Compare(b.Written) })
	}
	for total > int64(s.limits.Bytes) {
		var largest *share
		for _, share := range shares {
			if largest == nil || share.size > largest.size {
				largest = share
			}
		}
		if len(largest.candidates) == 0 { // Its turn comes with its next anchor.
			total, largest.size = total-largest.size, 0
			continue
		}
		oldest := largest.candidates[0]
		expiries[oldest.producer] = Expiry{oldest.Last, expiries[oldest.producer].Early + oldest.Last - oldest.First + 1}
		largest.candidates, largest.size, total = largest.candidates[1:], largest.size-oldest.Size, total-oldest.Size
	}
	return expiries
}

// Sweep deletes what the anchors say has expired, and old chains that no anchor speaks for.
func (s *Store) Sweep(anchors func() map[string]*pb.AuditAnchor, now time.Time) (err error) {
	s.sweeping.Lock()
	defer s.sweeping.Unlock()
	agreed := anchors()
	for producer := range s.Heads() {
		s.with(producer, func(h *held) {
			anchor, segments := agreed[producer], h.log.Segments()
			if len(segments) == 0 {
				return
			}
			through, last := anchor.GetExpired(), segments[len(segments)-1]
			if through == anchor.GetSequence() && now.Sub(last.Written) > s.limits.Age {
				through = last.Last
			}
			if through >= segments[0].Last {
				err = errors.Join(err, h.trim(through))
			}
		})
	}
	return err
}

// Size is that of every chain's files.
func (s *Store) Size() (size int64) {
	for producer := range s.Heads() {
		s.with(producer, func(h *held) { size += h.log.Size() })
	}
	return size
}
