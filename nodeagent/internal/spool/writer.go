package spool

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"
)

// Writer appends to one session's log. Its methods are for one goroutine at a time.
type Writer struct {
	store        *Store
	session, dir string
	segment      *segment
	// written is the end of the last chunk that reached the disk.
	written uint64

	mu       sync.Mutex
	offset   uint64
	changed  chan struct{}
	finished bool
	// readers holds the segment that each live reader has open.
	readers map[*reader]int
}

// Append opens a session's log for writing, where it left off if it exists.
func (s *Store) Append(session string) (*Writer, error) {
	dir, err := s.dirOf(session)
	if err != nil {
		return nil, err
	}
	w := &Writer{store: s, session: session, dir: dir, changed: make(chan struct{}), readers: map[*reader]int{}}
	// Registered first, so that Prune never takes the new directory for a finished log. Readers wait
	// at the lock until there is a directory, and its end is known.
	w.mu.Lock()
	s.mu.Lock()
	s.writers[session] = w
	s.mu.Unlock()
	err = w.recover()
	w.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, w.Finish())
	}
	return w, nil
}

// recover finds the next offset, and cuts off a record that a crash left half written.
func (w *Writer) recover() error {
	if err := os.MkdirAll(w.dir, 0o700); err != nil {
		return err
	}
	numbers, err := listSegments(w.dir)
	if err != nil {
		return err
	}
	if len(numbers) == 0 {
		numbers = []int{1}
	}
	for _, number := range numbers {
		if err := w.open(number); err != nil {
			return err
		}
		if err := w.segment.scan(w.advance); err != nil {
			return err
		}
	}
	return w.segment.Truncate(w.segment.position)
}

func (w *Writer) advance(chunk Chunk) error {
	w.offset, w.written = chunk.end(), chunk.end()
	return nil
}

func (w *Writer) open(number int) error {
	next, err := openSegment(w.dir, number, os.O_RDWR|os.O_CREATE)
	if err != nil {
		return err
	}
	err = w.Close()
	w.segment = next
	return err
}

// Offset is where the next chunk is expected to begin.
func (w *Writer) Offset() uint64 { return w.offset }

// Write adds the part of a chunk that is new. After an error that is lost, and readers see a jump in the offsets.
func (w *Writer) Write(ctx context.Context, chunk Chunk) error {
	if chunk = chunk.from(w.offset); len(chunk.Data) == 0 {
		return nil
	}
	defer w.notify(func() { w.offset = chunk.end() })
	offset := chunk.Offset
	for data := range slices.Chunk(chunk.Data, maxChunkBytes) {
		if w.segment.position >= w.store.limits.SegmentBytes {
			if err := w.rotate(ctx); err != nil {
				return err
			}
		}
		if err := w.segment.append(Chunk{offset, chunk.Stderr, data}); err != nil {
			return err
		}
		offset += uint64(len(data))
		w.written = offset
	}
	return nil
}

func (w *Writer) rotate(ctx context.Context) error {
	oldest := w.segment.number - 1
	ctx, cancel := context.WithTimeout(ctx, w.store.limits.Patience)
	defer cancel()
	for behind, changed := w.readersBefore(oldest); behind && ctx.Err() == nil; behind, changed = w.readersBefore(oldest) {
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	if err := os.Remove(segmentPath(w.dir, oldest)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return w.open(w.segment.number + 1)
}

// readersBefore looks for a reader that will need this segment next. One that has it open can finish
// it after it is removed, and one that is further behind has had its wait.
func (w *Writer) readersBefore(number int) (bool, <-chan struct{}) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, at := range w.readers {
		if at == number-1 {
			return true, w.changed
		}
	}
	return false, nil
}

func (w *Writer) notify(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
	close(w.changed)
	w.changed = make(chan struct{})
}

// Close releases the file. Followers keep waiting: another process will carry the log on.
func (w *Writer) Close() error {
	if w.segment == nil {
		return nil
	}
	if err := w.segment.Close(); !errors.Is(err, fs.ErrClosed) {
		return err
	}
	return nil
}

// Finish closes the log for good, and lets its followers end.
func (w *Writer) Finish() error {
	now := time.Now()
	err := errors.Join(w.Close(), os.Chtimes(w.dir, now, now))
	w.store.mu.Lock()
	delete(w.store.writers, w.session)
	if w.written < w.offset {
		w.store.lostEnds[w.session] = w.offset
	}
	w.store.mu.Unlock()
	w.notify(func() { w.finished = true })
	return err
}
