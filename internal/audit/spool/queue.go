package spool

import (
	"sync"

	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
)

// pageBytes is small beside the smallest segment, since a page is written whole.
const pageBytes = 8 << 10

// queue is events that wait for the disk. They are encoded already, so that a burst of them is small,
// and gives the garbage collector nothing to follow.
type queue []*page

type page struct {
	events []byte // as chain.Encode writes them
	count  int
}

var sparePages = sync.Pool{New: func() any { return &page{events: make([]byte, 0, pageBytes)} }}

// add copies an encoded event.
func (q queue) add(event []byte) queue {
	if len(q) == 0 || len(q[len(q)-1].events)+len(event) > pageBytes {
		q = append(q, sparePages.Get().(*page))
	}
	last := q[len(q)-1]
	last.events, last.count = append(last.events, event...), last.count+1
	return q
}

// measure returns how many events there are, and the most that they will take on disk.
func (q queue) measure() (events int, bytes int64) {
	for _, p := range q {
		events, bytes = events+p.count, bytes+int64(len(p.events)+p.count*chain.LinkBytes)
	}
	return events, bytes
}

// release is for events that have been written.
func (q queue) release() {
	for _, p := range q {
		p.events, p.count = p.events[:0], 0
		sparePages.Put(p)
	}
}
