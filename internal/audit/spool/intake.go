package spool

import (
	"cmp"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
)

const (
	// Each source may record this many events a second, after a burst that a large `npm install` fits.
	sourceRate  = 10
	sourceBurst = 10_000
	// sourceShare is the part of the spool that one source may fill while the servers are away.
	sourceShare = 16

	maxQueuedBytes = 64 << 20
	maxSources     = 1 << 17
	maxTallies     = 1 << 12
	// lineOverhead is about what a line adds to the text of its event.
	lineOverhead = 400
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

// source is whoever can cause a flood: a session, or else a caller.
type source struct {
	session, who string
	class        class
}

type allowance struct {
	rate *rate.Limiter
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
	limit   int64
	offered chan struct{}

	spooled            atomic.Int64
	dropped, unshipped atomic.Uint64

	mu      sync.Mutex
	queue   []*pb.AuditEvent
	queued  int64
	sources map[source]*allowance
	tallies map[tally]uint64
}

func newIntake(limit int64) *intake {
	return &intake{limit: limit, offered: make(chan struct{}, 1), sources: map[source]*allowance{}, tallies: map[tally]uint64{}}
}

func (in *intake) offer(event *pb.AuditEvent) {
	size := int64(proto.Size(event)) + lineOverhead
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.admits(event, size) {
		in.count(event)
		return
	}
	in.queue, in.queued = append(in.queue, event), in.queued+size
	select {
	case in.offered <- struct{}{}:
	default:
	}
}

func (in *intake) admits(event *pb.AuditEvent, size int64) bool {
	from := source{session: event.GetSession(), class: classOf(event)}
	if from.session == "" {
		from.who = event.GetWho()
	}
	used := in.spooled.Load() + in.queued + size
	if used > in.limit/4*int64(from.class) || in.queued > maxQueuedBytes/4*int64(from.class) {
		return false
	}
	if in.sources[from] == nil {
		if len(in.sources) >= maxSources {
			return from.class == vital
		}
		in.sources[from] = &allowance{rate: rate.NewLimiter(sourceRate, sourceBurst)}
	}
	a := in.sources[from]
	if a.bytes > in.limit/sourceShare && in.crowded(used) || !a.rate.Allow() {
		return false
	}
	a.bytes += size
	return true
}

// crowded is false for a spool that holds only its last segment, as one does that is being shipped.
func (in *intake) crowded(used int64) bool { return used > in.limit/8 }

func (in *intake) drop(events ...*pb.AuditEvent) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, event := range events {
		in.count(event)
	}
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
func (in *intake) take(tallies tallying) []*pb.AuditEvent {
	in.mu.Lock()
	defer in.mu.Unlock()
	events, used := in.queue, in.spooled.Add(in.queued)
	in.queue, in.queued = nil, 0
	if tallies == noTallies {
		return events
	}
	if !in.crowded(used) || len(in.sources) >= maxSources {
		now := time.Now()
		maps.DeleteFunc(in.sources, func(_ source, a *allowance) bool {
			a.bytes = 0
			return a.rate.TokensAt(now) >= sourceBurst
		})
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
		events = append(events, event)
	}
	clear(in.tallies)
	return events
}
