package egress

import (
	"cmp"
	"net/netip"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/time/rate"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
)

const (
	// How many refusals of one session are recorded, each second. The rest are counted.
	recordRate, recordBurst = 5, 100
	// How many of its refused packets are even read.
	watchRate, watchBurst = 200, 500
	// droppedDelay is how soon the count is recorded.
	droppedDelay    = time.Second
	maxMessageBytes = 512
)

// The rules by which a node refuses. A gateway's refusal keeps the gateway's name for its rule.
const (
	RuleHost      = "host"       // the name is not granted
	RuleAddress   = "address"    // the address is neither a stand-in nor granted
	RulePort      = "port"       // the host is granted, but not this port of it
	RuleProtocol  = "protocol"   // it is neither TCP nor a DNS query
	RuleIPv6      = "ipv6"       // the link carries none
	RuleClosed    = "closed"     // the session is held, or its node has no lease
	RuleLimit     = "limit"      // the session has used up its share
	RuleIdentity  = "identity"   // the servers gave no SVID
	RuleNoGateway = "no_gateway" // none is in touch, or none took it
	RuleNode      = "node"       // the node itself has failed
)

// Refusal is something that a guest tried, and was not allowed. Host and Query are the guest's own
// words. One with Dropped set stands for that many, and has only its Session and Pool besides.
type Refusal struct {
	Session, Pool string
	Rule, Message string
	// Protocol is "dns", "tcp", "udp", "icmp" or a number.
	Protocol string
	Host     string
	// Query is the type of record that was asked for.
	Query       string
	Address     netip.Addr
	Port        uint16
	Destination string
	Dropped     uint64
}

// LogTo returns a Config.Record that writes to log.
func LogTo(log zerolog.Logger) func(Refusal) {
	return func(r Refusal) {
		if r.Dropped > 0 {
			log.Warn().Str("event", "egress_refusals_dropped").EmbedObject(r).Msg("too many refusals to record each")
		} else {
			log.Info().Str("event", "egress_refused").EmbedObject(r).Msg(r.Message)
		}
	}
}

// MarshalZerologObject leaves out the message, and what is empty.
func (r Refusal) MarshalZerologObject(event *zerolog.Event) {
	for _, field := range [][2]string{
		{"session", r.Session}, {"pool", r.Pool}, {"rule", r.Rule}, {"protocol", r.Protocol},
		{"host", r.Host}, {"query", r.Query}, {"destination", r.Destination},
	} {
		if field[1] != "" {
			event.Str(field[0], field[1])
		}
	}
	if r.Address.IsValid() {
		event.Stringer("address", r.Address)
	}
	if r.Port != 0 {
		event.Uint16("port", r.Port)
	}
	if r.Dropped != 0 {
		event.Uint64("dropped", r.Dropped)
	}
}

// recorder has a limit for each session, so that a noisy one hides no other's refusals.
type recorder struct {
	service       *Service
	session, pool string
	limit         *rate.Limiter
	trail         *trail
	observer      Observer

	mu      sync.Mutex
	dropped uint64
}

func newRecorder(service *Service, assignment *wire.Assignment) *recorder {
	return &recorder{
		service: service, session: assignment.GetSession(), pool: assignment.GetSpec().GetPool(),
		limit: rate.NewLimiter(recordRate, recordBurst), trail: &trail{service.Audit, assignment},
		observer: service.observerOf(assignment.GetSession()),
	}
}

func (r *recorder) record(refusal Refusal) {
	r.observer.Refused(refusal)
	if !r.limit.Allow() {
		r.drop(1)
		return
	}
	r.service.refusals.Add(1)
	refusal.Session, refusal.Pool, refusal.Message = r.session, r.pool, transport.Clip(refusal.Message, maxMessageBytes)
	r.service.Record(refusal)
	r.trail.refused(refusal)
}

func (r *recorder) drop(count uint64) {
	r.service.refusals.Add(count)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.dropped == 0 && count > 0 {
		time.AfterFunc(droppedDelay, r.flush)
	}
	r.dropped += count
}

func (r *recorder) flush() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.dropped > 0 {
		r.service.Record(Refusal{Session: r.session, Pool: r.pool, Dropped: r.dropped})
		r.trail.dropped(r.dropped)
		r.dropped = 0
	}
}

// watchRefusals records what the kernel refuses.
func (s *session) watchRefusals() error {
	watcher, err := s.gate.Watch()
	if err != nil {
		return err
	}
	s.untilEnd(watcher, func() {
		for pace := rate.NewLimiter(watchRate, watchBurst); pace.Wait(s.lifetime) == nil; {
			attempt, ok, err := watcher.Next()
			if err != nil {
				return
			}
			if ok {
				s.recorder.record(s.explain(attempt))
			}
			if missed := uint64(watcher.Missed()); missed > 0 {
				s.recorder.observer.Refused(Refusal{Dropped: missed})
				s.recorder.drop(missed)
			}
		}
	})
	return nil
}

func (s *session) explain(attempt gate.Attempt) Refusal {
	address, granted := attempt.To.Addr(), s.granted()
	s.listening.Lock()
	host := cmp.Or(s.standIns.names[address], granted.literals()[address])
	s.listening.Unlock()

	r := Refusal{Protocol: attempt.Protocol, Host: host, Address: address, Port: attempt.To.Port()}
	switch _, allowed := granted.find(host, r.Port); {
	case address.Is6():
		r.Rule, r.Message = RuleIPv6, "a session has no IPv6"
	case r.Protocol != "tcp":
		r.Rule, r.Message = RuleProtocol, "only TCP leaves a session"
	case allowed || attempt.To == gate.DNSAddr:
		r.Rule, r.Message = RuleLimit, "the session opens connections too fast"
	case host == "":
		r.Rule, r.Message = RuleAddress, "no destination that the pool was granted has this address"
	case len(granted.covering(host)) == 0:
		r.Rule, r.Message = RuleHost, errNotGranted.Error()
	default:
		r.Rule, r.Message = RulePort, "the host is granted, but not this port"
	}
	return r
}
