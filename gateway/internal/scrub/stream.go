package scrub

import (
	"errors"
	"io"
	"slices"
	"sync"
	"time"
)

const chunkBytes, smallReplyBytes = 32 << 10, 4 << 10

var (
	chunks = sync.Pool{New: func() any { return new([chunkBytes]byte) }}
	// windowRoom lets a small reply pass through a window with no allocation.
	windowRoom = sync.Pool{New: func() any { return new([2][smallReplyBytes]byte) }}
)

// A window finds secrets in a stream, however it is cut up.
//
// What it holds back never depends on whether those bytes do begin a secret. If it did, a guest
// could have an origin echo guesses, and learn the secret a byte at a time from which ones stall.
type window struct {
	*Scrubber
	// seen ends with the last bytes that came, as they came.
	seen []byte
	// held is the end of the stream that has not been sent, with its secrets covered.
	held []byte
}

func (w *window) push(p []byte) {
	if excess := len(w.seen) - max(w.reach, len(w.held)); excess > 0 {
		w.seen = slices.Delete(w.seen, 0, excess)
	}
	w.seen, w.held = append(w.seen, p...), append(w.held, p...)
	w.mask(w.seen, w.held)
}

// send writes head, and then all but the last keep bytes.
func (w *window) send(dst io.Writer, head []byte, keep int) error {
	n := max(len(w.held)-keep, 0)
	out := w.held[:n]
	if len(head) > 0 {
		out = slices.Concat(head, out)
	}
	if len(out) == 0 {
		return nil
	}
	_, err := dst.Write(out)
	w.held = slices.Delete(w.held, 0, n)
	return err
}

// lastWord returns the length of the unfinished run of bytes that tokens are made of.
func (w *window) lastWord() int {
	n := 0
	for n < min(w.reach, len(w.held)) && w.inWord(w.seen[len(w.seen)-1-n]) {
		n++
	}
	return n
}

func (w *window) inWord(b byte) bool {
	return slices.ContainsFunc(w.secrets, func(s *Secret) bool { return s.alphabet[b] })
}

// Copy passes on each piece of src as it comes, but for an unfinished last word. A piece that ends
// a line has none. That word waits for the next piece, or, if quiet is not zero, for that long.
func (s *Scrubber) Copy(dst io.Writer, src io.Reader, quiet time.Duration) error {
	room := windowRoom.Get().(*[2][smallReplyBytes]byte)
	defer windowRoom.Put(room)
	w := &window{Scrubber: s, seen: room[0][:0], held: room[1][:0]}
	// Whoever has mu may use w and dst. It is free only while src is being read.
	var mu sync.Mutex
	var pieces int
	var lateErr error
	mu.Lock()
	defer mu.Unlock()

	chunk := chunks.Get().(*[chunkBytes]byte)
	defer chunks.Put(chunk)
	for {
		var timer *time.Timer
		if piece := pieces; quiet > 0 && len(w.held) > 0 {
			timer = time.AfterFunc(quiet, func() {
				mu.Lock()
				defer mu.Unlock()
				if piece == pieces {
					lateErr = w.send(dst, nil, 0)
				}
			})
		}
		mu.Unlock()
		n, err := src.Read(chunk[:])
		mu.Lock()
		pieces++
		if timer != nil {
			timer.Stop()
		}
		if lateErr != nil {
			return lateErr
		}
		w.push(chunk[:n])
		if errors.Is(err, io.EOF) {
			return w.send(dst, nil, 0)
		}
		// If src broke off, the last word is lost: it may be most of a secret.
		if err := errors.Join(err, w.send(dst, nil, w.lastWord())); err != nil {
			return err
		}
	}
}
