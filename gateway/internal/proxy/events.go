package proxy

import (
	"time"

	"github.com/rs/zerolog"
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
