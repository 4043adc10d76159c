package proxy

import (
	"maps"
	"strings"
	"sync"

	"github.com/rs/zerolog"
	"golang.org/x/time/rate"
	"k8s.io/utils/lru"
)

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
