package queue

import (
	"slices"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// backlog is one tenant's waiting sessions, oldest first, with a cursor. Sessions tend to come in
// batches, so what consecutive ones have in common is stored once.
type backlog struct {
	tenant string
	shapes []placement.Request // without Session and Group
	items  []item
	next   int
}

type item struct {
	seq            uint64
	session, group string
	shape          int32
	placed         bool
}

func (b *backlog) add(e Entry) {
	shape := e.Request
	shape.Session, shape.Group = "", ""
	if len(b.shapes) == 0 || b.shapes[len(b.shapes)-1] != shape {
		b.shapes = append(b.shapes, shape)
	}
	b.items = append(b.items, item{seq: e.Seq, session: e.Request.Session, group: e.Request.Group, shape: int32(len(b.shapes) - 1)})
}

// advance returns the next session that has not been placed.
func (b *backlog) advance() (Entry, bool) {
	for b.next < len(b.items) {
		it := &b.items[b.next]
		if b.next++; !it.placed {
			e := Entry{Seq: it.seq, Request: b.shapes[it.shape]}
			e.Request.Session, e.Request.Group = it.session, it.group
			return e, true
		}
	}
	return Entry{}, false
}

// markPlaced concerns the session that advance returned last.
func (b *backlog) markPlaced() { b.items[b.next-1].placed = true }

// skipAlike passes the run of sessions that differ only in their id from the one that advance
// returned last, but stops at any that has a reservation.
func (b *backlog) skipAlike(reserved []*reservation) {
	last := &b.items[b.next-1]
	for ; b.next < len(b.items); b.next++ {
		it := &b.items[b.next]
		if it.shape != last.shape || it.group != last.group || slices.ContainsFunc(reserved, func(r *reservation) bool { return r.Seq == it.seq }) {
			return
		}
	}
}

// waits reports whether any session has not been placed.
func (b *backlog) waits() bool {
	return slices.ContainsFunc(b.items, func(it item) bool { return !it.placed })
}
