package auditstore

import (
	"bytes"
	"context"
	"errors"
	"hash/maphash"
	"io/fs"
	"slices"
	"sync"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
)

// summary lets a search pass a segment by. It is made by the first search, and is never stored.
type summary struct {
	mu               sync.Mutex
	read             int64
	earliest, latest time.Time
	// sessions has a bit set for each session that a record names.
	sessions [128]uint64
}

var seed = maphash.MakeSeed()

func (s *summary) bit(session []byte) (word *uint64, mask uint64) {
	sum := maphash.Bytes(seed, session)
	return &s.sessions[sum/64%uint64(len(s.sessions))], 1 << (sum % 64)
}

// rule says whether a segment may have a match, and how early.
func (s *summary) rule(segment chain.Segment, m matcher) (earliest time.Time, possible bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.read < segment.Size {
		lines, err := segment.Read(s.read)
		if err != nil {
			return earliest, false, err
		}
		for line := range bytes.Lines(lines) {
			s.add(line)
		}
		s.read = segment.Size
	}
	word, mask := s.bit([]byte(m.Session))
	return s.earliest, m.overlaps(s.earliest, s.latest) && (m.Session == "" || *word&mask != 0), nil
}

func (s *summary) add(line []byte) {
	record, err := chain.Parse(line)
	if err != nil {
		return
	}
	at := record.Time()
	if s.earliest.IsZero() || at.Before(s.earliest) {
		s.earliest = at
	}
	if at.After(s.latest) {
		s.latest = at
	}
	_, rest, _ := bytes.Cut(line, []byte(sessionKey))
	session, _, _ := bytes.Cut(rest, []byte(`"`))
	word, mask := s.bit(session)
	*word |= mask
}

type candidate struct {
	chain.Segment
	producer string
	summary  *summary
	earliest time.Time
}

// candidates returns the segments that may have a match, the one with the earliest event first.
func (s *Store) candidates(ctx context.Context, m matcher) ([]candidate, error) {
	var all, kept []candidate
	for producer := range s.Heads() {
		s.with(producer, func(h *held) {
			for _, segment := range h.log.Segments() {
				if h.summaries[segment.First] == nil {
					h.summaries[segment.First] = &summary{}
				}
				all = append(all, candidate{Segment: segment, producer: producer, summary: h.summaries[segment.First]})
			}
		})
	}
	for _, c := range all {
		earliest, possible, err := c.summary.rule(c.Segment, m)
		if err = errors.Join(unlessExpired(err), ctx.Err()); err != nil {
			return nil, err
		}
		if c.earliest = earliest; possible {
			kept = append(kept, c)
		}
	}
	slices.SortFunc(kept, func(a, b candidate) int { return a.earliest.Compare(b.earliest) })
	return kept, nil
}

func unlessExpired(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func byPlace(a, b *pb.AuditRecord) int { return PlaceOf(a).compare(PlaceOf(b)) }

// Search returns the first matches after a place, at most limit of them.
func (s *Store) Search(ctx context.Context, query Query, after Place, limit int) (found []*pb.AuditRecord, err error) {
	if after.Time.After(query.Since) {
		query.Since = after.Time
	}
	m := query.matcher()
	candidates, err := s.candidates(ctx, m)
	if err != nil {
		return nil, err
	}
	var last Place
	for _, c := range candidates {
		if len(found) == limit && c.earliest.After(last.Time) {
			break
		}
		lines, err := c.Read(0)
		if err = errors.Join(unlessExpired(err), ctx.Err()); err != nil {
			return nil, err
		}
		for line := range bytes.Lines(lines) {
			record, place, possible := m.sift(c.producer, line)
			if !possible || place.compare(after) <= 0 || len(found) == limit && place.compare(last) >= 0 {
				continue
			}
			if match := m.match(record, place); match != nil {
				at, _ := slices.BinarySearchFunc(found, match, byPlace)
				found = slices.Insert(found, at, match)
				found = found[:min(len(found), limit)]
				last = PlaceOf(found[len(found)-1])
			}
		}
	}
	return found, nil
}

// Cursor has the last record that a reader has seen of each chain.
type Cursor map[string]uint64

// End is the cursor of a reader that has seen everything.
func (s *Store) End() Cursor {
	cursor := Cursor{}
	for producer, head := range s.Heads() {
		cursor[producer] = head.Sequence
	}
	return cursor
}

// Tail returns the next matches by arrival, so that it misses none that came late, and the cursor after them.
// It stops taking chains once it has limit records. They come in no fixed order, so none starves another.
func (s *Store) Tail(query Query, from Cursor, limit int) (found []*pb.AuditRecord, next Cursor) {
	m, next := query.matcher(), s.End()
	for producer, end := range next {
		next[producer] = from[producer]
		if len(found) >= limit || from[producer] >= end {
			continue
		}
		lines, _ := s.After(producer, from[producer], maxSegmentBytes) // Damage is passed by, for verification to report.
		var last []byte
		for last = range bytes.Lines(lines) {
			if record, place, possible := m.sift(producer, last); possible {
				if match := m.match(record, place); match != nil {
					found = append(found, match)
				}
			}
		}
		if record, err := chain.Parse(last); err == nil {
			next[producer] = record.Sequence
		} else {
			next[producer] = end
		}
	}
	slices.SortFunc(found, byPlace)
	return found, next
}
