package spool

import (
	"cmp"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
)

const (
	// Each source may record one event in each period, after a burst that a large `npm install` fits.
	sourcePeriod = 100 * time.Millisecond
	sourceBurst  = 10_000
	// All who have proved no identity share this, or any of them could wear away the fleet's history.
	strangerPeriod = 10 * time.Second
	strangerBurst  = 1000
	// sourceShare is the part of the room left in its class that one source may have filled. So floods
	// stop short of the end, and leave some for whoever has said little.
	sourceShare = 8

	maxQueuedBytes = 64 << 20
	maxSources     = 1 << 17
	maxTallies     = 1 << 12
	// usualEventBytes is enough for most events, once encoded.
	usualEventBytes = 768
)

// class says how much an event matters. Each may fill one more quarter of the spool than the one before.
type class int64

const (
	allowed class = iota + 2
	denial
	vital
)

func classOf(event *pb.AuditEvent) class {
	switch event.GetKind() {
	case audit.KindCall, audit.KindExec, audit.KindDNS, audit.KindConnection, audit.KindRequest, audit.KindIdentity, audit.KindDropped:
		if event.GetOutcome() == audit.Denied {
			return denial
		}
		return allowed
	}
	return vital
}

// source is whoever can cause a flood: a session, or else a caller. Its flood of one kind hides no other kind.
type source struct {
	session, who, kind string
	class              class
	stranger           bool
}

func sourceOf(event *pb.AuditEvent) source {
	from := source{session: event.GetSession(), kind: event.GetKind(), class: classOf(event)}
	if from.session == "" {
		from.who = event.GetWho()
		from.stranger = from.who == "" && event.GetDetails()[audit.Peer] != ""
	}
	return from
}

func (s source) pace() (period, burst time.Duration) {
	if s.stranger {
		return strangerPeriod, strangerBurst * strangerPeriod
	}
	return sourcePeriod, sourceBurst * sourcePeriod
}

// allowance is small and has no pointer, since each new session is the source of several kinds.
type allowance struct {
	// whole is when the source has all of its burst again, counted from when the intake began.
	whole time.Duration
	// bytes is what the source has added since the spool last had little in it.
	bytes int64
}

// tally is what the count of dropped events is kept under, so that a search for them finds it.
type tally struct {
	session, pool, tenant, node, traceparent string
	denied                                   bool
}

type tallying int

const (
	noTallies tallying = iota
	talliesIfRoom
	allTallies
)

// intake decides which events are kept, and counts the rest. It touches no disk.
type intake struct {
	limit int64
	began time.Time
	seed  maphash.Seed
	// offered is signalled for each event, and plenty once the queue would fill a piece.
	offered, plenty chan struct{}

	spooled            atomic.Int64
	dropped, unshipped atomic.Uint64

	mu      sync.Mutex
	queue   queue
	queued  int64
	sources map[uint64]allowance // by the hash of the source
	tallies map[tally]uint64
}

func newIntake(limit int64) *intake {
	return &intake{
		limit: limit, offered: make(chan struct{}, 1), plenty: make(chan struct{}, 1), began: time.Now(), seed: maphash.MakeSeed(),
		sources: map[uint64]allowance{}, tallies: map[tally]uint64{},
	}
}

// offer takes a clean event, whose texts are short enough to be kept as keys.
func (in *intake) offer(event *pb.AuditEvent) {
	encoded, err := chain.Encode(make([]byte, 0, usualEventBytes), event)
	size := int64(len(encoded) + chain.LinkBytes)
	in.mu.Lock()
	defer in.mu.Unlock()
	if err != nil || !in.admits(event, size) {
		in.count(event)
		return
	}
	in.queue, in.queued = in.queue.add(encoded), in.queued+size
	if signal(in.offered); in.queued >= maxPieceBytes {
		signal(in.plenty)
	}
}

func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

func (in *intake) admits(event *pb.AuditEvent, size int64) bool {
	from, used := sourceOf(event), in.spooled.Load()+in.queued+size
	room := in.limit/4*int64(from.class) - used
	if room < 0 || in.queued > maxQueuedBytes/4*int64(from.class) {
		return false
	}
	key := maphash.Comparable(in.seed, from)
	a, known := in.sources[key]
	if !known && len(in.sources) >= maxSources {
		return from.class == vital
	}
	period, burst := from.pace()
	now := time.Since(in.began)
	whole := max(a.whole, now) + period
	if a.bytes > room/sourceShare && in.crowded(used) || whole-now > burst {
		return false
	}
	in.sources[key] = allowance{whole, a.bytes + size}
	return true
}

// crowded is false for a spool that holds only its last segment, as one does that is being shipped.
func (in *intake) crowded(used int64) bool { return used > in.limit/8 }

// putBack keeps events that could not be written. They take the room that they would have on disk.
func (in *intake) putBack(events queue) {
	_, size := events.measure()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.queue, in.queued = append(events, in.queue...), in.queued+size
}

// unwritten is the number and the size of the events in the queue.
func (in *intake) unwritten() (events int, bytes int64) {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.queue.measure()
}

func (in *intake) count(event *pb.AuditEvent) {
	under := tally{event.GetSession(), event.GetPool(), event.GetTenant(), event.GetNode(), "", event.GetOutcome() == audit.Denied}
	if under.session != "" {
		under.traceparent = event.GetTraceparent()
	}
	if in.tallies[under] == 0 && len(in.tallies) >= maxTallies {
		under = tally{denied: under.denied}
	}
	in.tallies[under] += cmp.Or(event.GetCount(), 1)
	if event.GetKind() != audit.KindDropped || event.GetAction() != tallyAction {
		in.dropped.Add(cmp.Or(event.GetCount(), 1))
	}
}

const tallyAction = "events"

// take empties the queue. Tallies wait while the spool is short of room, and go on counting.
func (in *intake) take(tallies tallying) queue {
	in.mu.Lock()
	defer in.mu.Unlock()
	events, used := in.queue, in.spooled.Add(in.queued)
	in.queue, in.queued = nil, 0
	if tallies == noTallies {
		return events
	}
	if !in.crowded(used) || len(in.sources) >= maxSources {
		now, busy := time.Since(in.began), map[uint64]allowance{}
		for key, a := range in.sources {
			if a.whole > now {
				busy[key] = allowance{whole: a.whole}
			}
		}
		in.sources = busy
	}
	if tallies == talliesIfRoom && in.crowded(used) {
		return events
	}
	for under, count := range in.tallies {
		event := &pb.AuditEvent{
			Kind: audit.KindDropped, Action: tallyAction, Count: count, Reason: "they came too fast, or the spool had no room for them",
			Session: under.session, Pool: under.pool, Tenant: under.tenant, Node: under.node, Traceparent: under.traceparent,
		}
		if under.denied {
			event.Outcome = audit.Denied
		}
		events = events.add(ownEvent(event))
	}
	clear(in.tallies)
	return events
}

// ownEvent encodes what the spool has to say for itself.
func ownEvent(event *pb.AuditEvent) []byte {
	audit.Clean(event)
	encoded, _ := chain.Encode(nil, event) // Clean has given it a time, and made it short.
	return encoded
}
