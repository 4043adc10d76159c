package proxy

import (
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/time/rate"
	"k8s.io/utils/lru"
)

// Kind says what an event is about.
type Kind string

// A request or connection has one event, when it ends.
const (
	KindRequest    Kind = "request"    // an HTTP request was passed on
	KindConnection Kind = "connection" // an uninspected connection was passed on
	KindRefusal    Kind = "refusal"    // a tunnel or a request was refused, or cut off by a rule
	KindFault      Kind = "fault"      // the HTTP server met something that it could not serve
)

// Event is one thing that happened. It never holds a secret, a query, a header or a body.
type Event struct {
	Kind Kind
	// Peer is the address that the tunnel came from.
	Peer                      string
	Session, Pool, User, Node string
	Traceparent               string
	Destination, Host         string
	Port                      uint16
	Method, Path, Tool        string
	// Approval is the id under which the request waited for a person, if it did.
	Approval string
	// Status is what the guest was sent.
	Status int
	// Message is what the agent was told. Cause is what only the operator is.
	Rule, Message, Cause     string
	BytesSent, BytesReceived int64
	// Scrubbed says that a secret was removed from the reply.
	Scrubbed bool
	Duration time.Duration
}

func (e Event) refused(r *refusal) Event {
	e.Kind, e.Rule, e.Message, e.Cause = KindRefusal, r.rule, r.message, r.cause
	return e
}

// MarshalZerologObject leaves out what is empty.
func (e Event) MarshalZerologObject(line *zerolog.Event) {
	for _, field := range [][2]string{
		{"event", string(e.Kind)}, {"peer", e.Peer}, {"session", e.Session}, {"pool", e.Pool}, {"user", e.User}, {"node", e.Node},
		{"destination", e.Destination}, {"host", e.Host}, {"method", e.Method}, {"path", e.Path}, {"tool", e.Tool},
		{"approval", e.Approval},
		{"rule", e.Rule}, {"reason", e.Message}, {"cause", e.Cause},
	} {
		if field[1] != "" {
			line.Str(field[0], field[1])
		}
	}
	for _, field := range []struct {
		name  string
		value int64
	}{
		{"port", int64(e.Port)}, {"status", int64(e.Status)}, {"bytes_sent", e.BytesSent}, {"bytes_received", e.BytesReceived},
		{"duration_ms", e.Duration.Milliseconds()},
	} {
		if field.value != 0 {
			line.Int64(field.name, field.value)
		}
	}
	if e.Scrubbed {
		line.Bool("scrubbed", true)
	}
}

// Lines a second, for each kind of event. A burst may be five seconds' worth.
const (
	linesPerSource = 20
	linesInAll     = 1000
	burstSeconds   = 5

	maxSources    = 4096
	maxFieldBytes = 1024
)

// A source has its own share of the log, so that no session drowns out another, nor requests refusals.
type source struct {
	kind Kind
	who  string
}

// A recorder counts events, and logs as many as it may.
type recorder struct {
	log     zerolog.Logger
	observe func(Event)

	mu       sync.Mutex
	stats    Stats
	kinds    map[Kind]*rate.Limiter
	sources  *lru.Cache
	reported uint64 // of stats.DroppedEvents
}

func newRecorder(log zerolog.Logger, observe func(Event)) *recorder {
	return &recorder{
		log: log, observe: observe,
		stats: Stats{Refusals: map[string]uint64{}}, kinds: map[Kind]*rate.Limiter{}, sources: lru.New(maxSources),
	}
}

func (r *recorder) record(e Event) {
	for _, field := range []*string{&e.Method, &e.Path, &e.Message, &e.Cause} {
		*field = clip(*field, maxFieldBytes)
	}
	logged := r.count(e)
	if r.observe != nil {
		r.observe(e)
	}
	if !logged {
		return
	}
	level := zerolog.InfoLevel
	if e.Kind == KindRefusal || e.Kind == KindFault || e.Scrubbed {
		level = zerolog.WarnLevel
	}
	r.log.WithLevel(level).EmbedObject(e).Msg("egress")
}

// count reports whether the log has room for e.
func (r *recorder) count(e Event) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch e.Kind {
	case KindRequest, KindConnection:
		r.stats.Forwarded++
	case KindRefusal:
		r.stats.Refusals[e.Rule]++
	}
	if e.Scrubbed {
		r.stats.Scrubbed++
	}
	r.stats.BytesSent += uint64(e.BytesSent)
	r.stats.BytesReceived += uint64(e.BytesReceived)

	from := source{e.Kind, e.Session}
	if e.Session == "" {
		from.who = e.Peer
	}
	own, known := r.sources.Get(from)
	if !known {
		own = rate.NewLimiter(linesPerSource, linesPerSource*burstSeconds)
		r.sources.Add(from, own)
	}
	if r.kinds[e.Kind] == nil {
		r.kinds[e.Kind] = rate.NewLimiter(linesInAll, linesInAll*burstSeconds)
	}
	if own.(*rate.Limiter).Allow() && r.kinds[e.Kind].Allow() {
		return true
	}
	r.stats.DroppedEvents++
	return false
}

// reportDropped logs how many events were left out since it last did.
func (r *recorder) reportDropped() {
	r.mu.Lock()
	dropped := r.stats.DroppedEvents - r.reported
	r.reported = r.stats.DroppedEvents
	r.mu.Unlock()
	if dropped > 0 {
		r.log.Warn().Uint64("dropped", dropped).Msg("egress events came too fast to log")
	}
}

func (r *recorder) totals() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	stats := r.stats
	stats.Refusals = maps.Clone(stats.Refusals)
	return stats
}

// Write takes the HTTP server's log, which a guest can make it write to.
func (r *recorder) Write(line []byte) (int, error) {
	r.record(Event{Kind: KindFault, Cause: strings.TrimSpace(string(line))})
	return len(line), nil
}
