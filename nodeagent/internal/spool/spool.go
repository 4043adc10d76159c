// Package spool keeps the output of each session's command on its node, so that it can be read
// while the VM is frozen and after it is gone.
//
// A log is a directory of numbered segments, of which the latest two are kept. A segment is the line
// "bulkhead-log 1" and then records: offset (8 bytes), length (4), stream (1) and data, big-endian.
package spool

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// Limits bounds the logs of one node.
type Limits struct {
	// SegmentBytes is half of the most that one session's log takes.
	SegmentBytes int64
	// FinishedLogs and FinishedBytes bound the logs of sessions that have ended. The oldest go first.
	FinishedLogs  int
	FinishedBytes int64
	// Patience is how long the command is held up for a reader that would otherwise miss a segment.
	Patience time.Duration
}

// DefaultLimits are those that the manual states.
var DefaultLimits = Limits{SegmentBytes: 16 << 20, FinishedLogs: 1000, FinishedBytes: 1 << 30, Patience: time.Minute}

// Chunk is a piece of output. Offsets count the bytes of both streams together.
type Chunk struct {
	Offset uint64
	Stderr bool
	Data   []byte
}

func (c Chunk) end() uint64 { return c.Offset + uint64(len(c.Data)) }

// from returns the part of the chunk that is at or after offset.
func (c Chunk) from(offset uint64) Chunk {
	if c.Offset < offset {
		c.Data, c.Offset = c.Data[min(offset-c.Offset, uint64(len(c.Data))):], offset
	}
	return c
}

// Store holds the logs in one directory.
type Store struct {
	dir    string
	limits Limits

	mu      sync.Mutex
	writers map[string]*Writer
	// lostEnds holds the true end of each finished log whose last output could not be written.
	lostEnds map[string]uint64
}

// Open creates dir if need be.
func Open(dir string, limits Limits) (*Store, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("cannot keep logs: %w", err)
	}
	return &Store{dir: dir, limits: limits, writers: map[string]*Writer{}, lostEnds: map[string]uint64{}}, nil
}

func (s *Store) dirOf(session string) (string, error) {
	if session == "" || session[0] == '.' || strings.ContainsRune(session, '/') {
		return "", fmt.Errorf("%q is no session's id: %w", session, fs.ErrNotExist)
	}
	return filepath.Join(s.dir, session), nil
}

type finishedLog struct {
	dir      string
	bytes    int64
	finished time.Time
}

// Prune removes the oldest finished logs until the rest are within the limits.
func (s *Store) Prune() error {
	entries, err := os.ReadDir(s.dir)
	var logs []finishedLog
	for _, entry := range entries {
		if s.writer(entry.Name()) == nil {
			logs = append(logs, measure(filepath.Join(s.dir, entry.Name())))
		}
	}
	slices.SortFunc(logs, func(a, b finishedLog) int { return cmp.Or(b.finished.Compare(a.finished), cmp.Compare(a.dir, b.dir)) })
	var total int64
	for i, log := range logs {
		if total += log.bytes; i >= s.limits.FinishedLogs || total > s.limits.FinishedBytes {
			err = errors.Join(err, os.RemoveAll(log.dir))
			s.mu.Lock()
			delete(s.lostEnds, filepath.Base(log.dir))
			s.mu.Unlock()
		}
	}
	return err
}

func measure(dir string) finishedLog {
	log := finishedLog{dir: dir}
	if info, err := os.Stat(dir); err == nil {
		log.finished = info.ModTime()
	}
	segments, _ := listSegments(dir) // What cannot be listed counts as empty, and ages out.
	for _, segment := range segments {
		if info, err := os.Stat(segmentPath(dir, segment)); err == nil {
			log.bytes += info.Size()
		}
	}
	return log
}

func (s *Store) writer(session string) *Writer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.writers[session]
}
