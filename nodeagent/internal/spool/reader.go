package spool

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"os"
	"slices"
)

type reader struct {
	dir     string
	writer  *Writer // nil if the log was finished when reading began
	segment *segment
	// Only output from offset up to limit is emitted.
	offset, limit uint64
	emit          func(Chunk) error
}

var errLimit = errors.New("the reader has reached its limit")

// Read emits a session's log from offset up to where it ends now, or with follow until it is finished.
// If its last output was lost, an empty chunk marks the end. If the node does not have the log,
// the error wraps fs.ErrNotExist.
func (s *Store) Read(ctx context.Context, session string, offset uint64, follow bool, emit func(Chunk) error) error {
	dir, err := s.dirOf(session)
	if err != nil {
		return err
	}
	r := &reader{dir: dir, writer: s.writer(session), offset: offset, limit: math.MaxUint64, emit: emit}
	defer r.use(nil)
	for {
		// Asked before reading, so that whatever is written meanwhile brings another turn.
		end, finished, changed := r.status()
		if !follow {
			r.limit = end // Or a command that writes faster than this reads would keep it going for ever.
		}
		err := r.drain()
		if errors.Is(err, errLimit) {
			return nil
		}
		if err == nil && finished {
			return r.emitLostEnd(s, session)
		}
		if err != nil || !follow {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (r *reader) emitLostEnd(s *Store, session string) error {
	s.mu.Lock()
	end := s.lostEnds[session]
	s.mu.Unlock()
	if end <= r.offset {
		return nil
	}
	return r.emit(Chunk{Offset: end})
}

func (r *reader) status() (end uint64, finished bool, changed <-chan struct{}) {
	if r.writer == nil {
		return math.MaxUint64, true, nil
	}
	r.writer.mu.Lock()
	defer r.writer.mu.Unlock()
	return r.writer.offset, r.writer.finished, r.writer.changed
}

// drain lists before it scans: a segment is complete only once a later one exists.
func (r *reader) drain() error {
	for {
		numbers, err := listSegments(r.dir)
		if err != nil {
			return err
		}
		if r.segment != nil {
			if err := r.segment.scan(r.emitUnseen); err != nil {
				return err
			}
			numbers = slices.DeleteFunc(numbers, func(number int) bool { return number <= r.segment.number })
		}
		if len(numbers) == 0 {
			return nil
		}
		next, err := openSegment(r.dir, numbers[0], os.O_RDONLY)
		if err == nil {
			r.use(next)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
}

func (r *reader) emitUnseen(chunk Chunk) error {
	if chunk.Offset >= r.limit {
		return errLimit
	}
	if chunk = chunk.from(r.offset); len(chunk.Data) == 0 {
		return nil
	}
	return r.emit(chunk)
}

func (r *reader) use(next *segment) {
	if r.segment != nil {
		_ = r.segment.Close() // Only read from.
	}
	r.segment = next
	if r.writer != nil {
		r.writer.notify(func() {
			if delete(r.writer.readers, r); next != nil {
				r.writer.readers[r] = next.number
			}
		})
	}
}
