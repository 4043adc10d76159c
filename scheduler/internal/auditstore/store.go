// Package auditstore is one server's copy of the audit trail: a directory for each chain, and search over them.
package auditstore

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

const (
	chainsDir       = "chains"
	exportsDir      = "exports"
	maxSegmentBytes = 1 << 20
	// layoutVersion rises with that of the lines too. A line of a later version would pass for damage.
	layoutVersion = 1
)

// ErrForked says that records do not agree with those in their places, or with the chain's anchor.
var ErrForked = errors.New("the chain has forked")

// Store is safe for concurrent use.
type Store struct {
	dir      string
	limits   Limits
	readDisk func(string) (host.Disk, error)
	// sweeping keeps retention away while an export pins its files.
	sweeping sync.Mutex

	mu     sync.Mutex
	chains map[string]*held
	// heads has each chain that is not empty, so that listing them waits for no disk.
	heads map[string]chain.Head
}

type held struct {
	mu  sync.Mutex
	log *chain.Log
	// summaries are by the first record of their segment.
	summaries map[uint64]*summary
}

// Open reads only the last segment of each chain.
func Open(dir string, limits Limits) (*Store, error) {
	if err := durable.CheckLayout(dir, layoutVersion); err != nil {
		return nil, err
	}
	s := &Store{dir: dir, limits: limits, readDisk: host.ReadDisk, chains: map[string]*held{}, heads: map[string]chain.Head{}}
	entries, err := os.ReadDir(filepath.Join(dir, chainsDir))
	if errors.Is(err, fs.ErrNotExist) {
		err = errors.Join(os.MkdirAll(filepath.Join(dir, chainsDir), 0o700), durable.SyncParent(filepath.Join(dir, chainsDir)), durable.SyncParent(dir))
	}
	err = errors.Join(err, os.RemoveAll(filepath.Join(dir, exportsDir)))
	for _, entry := range entries {
		if producer := strings.ReplaceAll(entry.Name(), ".", "/"); err == nil && chain.WriterOf(producer) != "" {
			_, err = s.open(producer)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the audit trail in %s: %w", dir, err)
	}
	return s, nil
}

func (s *Store) open(producer string) (*held, error) {
	if chain.WriterOf(producer) == "" {
		return nil, fmt.Errorf("%.100q is not the name of a chain", producer)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.chains[producer] == nil {
		log, err := chain.OpenLog(filepath.Join(s.dir, chainsDir, strings.ReplaceAll(producer, "/", ".")), min(int64(s.limits.Bytes)/64, maxSegmentBytes))
		if err != nil {
			return nil, err
		}
		s.chains[producer] = &held{log: log, summaries: map[uint64]*summary{}}
		if log.Head().Sequence > 0 {
			s.heads[producer] = log.Head()
		}
	}
	return s.chains[producer], nil
}

// with runs change, if the store has the chain, and keeps heads up to date.
func (s *Store) with(producer string, change func(*held)) {
	s.mu.Lock()
	h := s.chains[producer]
	s.mu.Unlock()
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	change(h)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.heads[producer] = h.log.Head(); h.log.Head().Sequence == 0 {
		delete(s.heads, producer)
	}
}

// Heads returns the end of each chain, by its producer.
func (s *Store) Heads() map[string]chain.Head {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.heads)
}

// Head is zero for a chain of which the store has nothing.
func (s *Store) Head(producer string) chain.Head {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.heads[producer]
}

// Holds reports whether the store has exactly this record.
func (s *Store) Holds(producer string, head chain.Head) (holds bool) {
	s.with(producer, func(h *held) { holds = h.log.Holds(head) })
	return holds
}

// After is chain.Log.After.
func (s *Store) After(producer string, sequence uint64, limit int) (lines []byte, err error) {
	s.with(producer, func(h *held) { lines, err = h.log.After(sequence, limit) })
	return lines, err
}

func (s *Store) segments(producer string) (segments []chain.Segment) {
	s.with(producer, func(h *held) { segments = h.log.Segments() })
	return segments
}

var lineBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Append adds those of the records that are new, which chain.Split has returned, and says where the chain
// then ends. That is before the records if they would leave a gap. The anchor may be nil.
func (s *Store) Append(records []chain.Record, anchor *pb.AuditAnchor) (head chain.Head, err error) {
	producer, first, last := records[0].Producer, records[0].Sequence, records[len(records)-1].Head
	if s.Head(producer).Sequence == 0 && first > anchor.GetExpired()+1 {
		return chain.Head{Sequence: anchor.GetExpired()}, nil
	}
	if _, err := s.open(producer); err != nil {
		return head, err
	}
	s.with(producer, func(h *held) {
		if head, err = h.end(anchor); err != nil || first > head.Sequence+1 {
			return
		}
		if last.Sequence <= head.Sequence {
			if last.Sequence > anchor.GetExpired() && !h.log.Holds(last) {
				err = ErrForked
			}
			return
		}
		fresh := records[head.Sequence+1-first:]
		// Of the last record that has expired, not even the hash may be left.
		unknown := head.Hash == "" && head.Sequence > 0 && head.Sequence == anchor.GetExpired()
		buffer := lineBuffers.Get().(*[]byte)
		lines := slices.Grow((*buffer)[:0], chain.SizeOf(fresh))
		defer func() {
			*buffer = lines
			lineBuffers.Put(buffer)
		}()
		for _, record := range fresh {
			if lines = record.AppendTo(lines); record.Sequence == anchor.GetSequence() && record.Hash != anchor.GetHash() {
				err = ErrForked
			}
		}
		if err != nil || !unknown && !fresh[0].Follows(head) {
			err = ErrForked
		} else if err = s.checkRoom(); err == nil {
			if err = h.log.Append(lines, fresh[0].Sequence, last); err == nil {
				head = last
			}
		}
	})
	return head, err
}

// end is where the chain goes on. A copy that retention has overtaken starts again.
func (h *held) end(anchor *pb.AuditAnchor) (chain.Head, error) {
	if h.log.Head().Sequence >= anchor.GetExpired() {
		return h.log.Head(), nil
	}
	head := chain.Head{Sequence: anchor.GetExpired()}
	if anchor.GetSequence() == head.Sequence {
		head.Hash = anchor.GetHash()
	}
	return head, h.trim(head.Sequence)
}

func (h *held) trim(sequence uint64) error {
	maps.DeleteFunc(h.summaries, func(first uint64, _ *summary) bool { return first <= sequence })
	return h.log.Trim(sequence)
}
