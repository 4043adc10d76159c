package service

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

const (
	// maxUndeliveredBytes is how far a process may run ahead of its fastest reader before it blocks.
	maxUndeliveredBytes = 128 << 10
	// historyBytes of delivered output are kept, because delivered is not consumed: a client that
	// dies loses a window in flight and the frames in its hands.
	historyBytes = guestproto.WindowBytes + 4*guestproto.MaxDataBytes

	pageBytes = 16 << 10

	// firstReaderPatience is how long output that may be dropped waits for whoever started its process, who may have gone.
	firstReaderPatience = 10 * time.Second
)

// page is pageBytes of output. A bit for each byte, and not a record for each write, keeps its cost
// the same however finely a process interleaves its two streams.
type page struct {
	data   []byte
	stderr [pageBytes / 8]byte
}

func (p *page) isStderr(i int) bool { return p.stderr[i/8]&(1<<(i%8)) != 0 }

// output holds the recent part of what a process wrote, and then its exit code. Of its readers
// the fastest sets the pace, so a dead one blocks nothing and a slow one sees a gap.
type output struct {
	mu      sync.Mutex
	changed sync.Cond

	// pages hold the offsets from start to end. All but the last are full.
	pages      []*page
	start, end uint64
	delivered  uint64

	// With dropUnread, output counts as delivered when it is in the way, and no reader is there or awaited.
	dropUnread, awaited bool
	readers             int

	// exited lifts the limit on undelivered output, so that what is left in the pipes can be taken.
	exited bool
	// exitCode is set once there will be no more output.
	exitCode *uint8
	// collected means that a reader has reached the exit code.
	collected bool
}

func newOutput() *output {
	o := &output{}
	o.changed.L = &o.mu
	return o
}

func (o *output) update(change func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	change()
	o.changed.Broadcast()
}

func (o *output) markExited()           { o.update(func() { o.exited = true }) }
func (o *output) finish(exitCode uint8) { o.update(func() { o.exitCode = &exitCode }) }

// allowDrops must come before any other use.
func (o *output) allowDrops() {
	o.dropUnread, o.awaited = true, true
	time.AfterFunc(firstReaderPatience, func() { o.update(func() { o.awaited = false }) })
}

func (o *output) addReader() (remove func()) {
	o.update(func() { o.readers, o.awaited = o.readers+1, false })
	return func() { o.update(func() { o.readers-- }) }
}

// awaitRoom blocks until more output may be taken. It returns false once the process has exited.
func (o *output) awaitRoom() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	for !o.exited && o.end-o.delivered >= maxUndeliveredBytes {
		if o.dropUnread && !o.awaited && o.readers == 0 {
			o.deliver(o.delivered + pageBytes)
		} else {
			o.changed.Wait()
		}
	}
	return !o.exited
}

func (o *output) append(stderr bool, data []byte) {
	o.update(func() {
		for len(data) > 0 {
			if o.end%pageBytes == 0 {
				o.pages = append(o.pages, &page{})
			}
			last := o.pages[len(o.pages)-1]
			n := min(len(data), pageBytes-len(last.data))
			for i := len(last.data); stderr && i < len(last.data)+n; i++ {
				last.stderr[i/8] |= 1 << (i % 8)
			}
			last.data = append(last.data, data[:n]...)
			o.end += uint64(n)
			data = data[n:]
		}
	})
}

// next waits for output of one stream at offset, or the oldest there is if that has been dropped.
// Asking counts as delivery of all before offset. At the end it returns the exit code instead.
func (o *output) next(ctx context.Context, offset uint64) (guestproto.Output, *uint8, error) {
	defer o.wakeWhenDone(ctx)()
	o.mu.Lock()
	defer o.mu.Unlock()
	for {
		if err := ctx.Err(); err != nil {
			return guestproto.Output{}, nil, err
		}
		o.deliver(min(offset, o.end))
		if offset < o.end {
			return o.read(max(offset, o.start)), nil, nil
		}
		if o.exitCode != nil {
			o.collected = true
			return guestproto.Output{}, o.exitCode, nil
		}
		o.changed.Wait()
	}
}

// wait returns the exit code once there is one.
func (o *output) wait(ctx context.Context) (*uint8, error) {
	defer o.wakeWhenDone(ctx)()
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.exitCode == nil && ctx.Err() == nil {
		o.changed.Wait()
	}
	return o.exitCode, ctx.Err()
}

func (o *output) wakeWhenDone(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { o.update(func() {}) })
}

func (o *output) deliver(offset uint64) {
	if offset <= o.delivered {
		return
	}
	o.delivered = offset
	for o.delivered-o.start >= historyBytes+pageBytes {
		o.pages = slices.Delete(o.pages, 0, 1)
		o.start += pageBytes
	}
	o.changed.Broadcast()
}

// read shares the page's memory, in which a byte never changes once it is written.
func (o *output) read(offset uint64) guestproto.Output {
	p, from := o.pages[(offset-o.start)/pageBytes], int(offset%pageBytes)
	stderr, to := p.isStderr(from), len(p.data)
	if p.stderr != [len(p.stderr)]byte{} {
		for to = from + 1; to < len(p.data) && p.isStderr(to) == stderr; {
			to++
		}
	}
	return guestproto.Output{Offset: offset, Stderr: stderr, Data: p.data[from:to]}
}

// usage describes an output to the table, which decides what to forget.
type usage struct {
	bytes     uint64
	delivered uint64
	finished  bool
	collected bool
}

func (o *output) usage() usage {
	o.mu.Lock()
	defer o.mu.Unlock()
	return usage{bytes: o.end - o.start, delivered: o.delivered, finished: o.exitCode != nil, collected: o.collected}
}
