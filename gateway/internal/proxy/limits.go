package proxy

import (
	"cmp"
	"sync"
	"time"
)

const (
	// maxHeaderBytes bounds the head of a request, and of a reply.
	maxHeaderBytes = 64 << 10
	// These bound what an HTTP/2 peer may send before the other side has taken it.
	guestStreamWindow, guestConnWindow = 256 << 10, 1 << 20
	originStreamWindow                 = 512 << 10
	maxFrameBytes                      = 16 << 10

	guestIdleTimeout  = 2 * time.Minute
	originIdleTimeout = 30 * time.Second
	maxIdleOrigins    = 16 // for each session and destination
	dialTimeout       = 15 * time.Second
)

// Limit is how many of something there may be at once. A node is told by its address.
type Limit struct{ Session, Node, All int }

// Limits keep a guest or a node from exhausting the gateway. A zero field gets its default.
type Limits struct {
	// Handshakes are connections that have yet to say whose they are, so Session does not apply.
	Handshakes Limit
	Tunnels    Limit
	Requests   Limit
	// Origins are connections to origins, idle ones and those being dialled too.
	Origins Limit
	// Held are the requests that need an approval, from before their bodies are read until they end.
	Held Limit

	// Handshake is a node's time for TLS and its CONNECT.
	Handshake time.Duration
	// Head is a guest's time for TLS, and for the head of each HTTP/1.1 request.
	Head time.Duration
	// Body is a guest's time for the body of a request that needs an approval.
	Body time.Duration
	// CatchUp is how long a tunnel waits for news that its node may have had first: a new session,
	// a new grant, a resume.
	CatchUp time.Duration
	// Quiet is how long the last word of an unframed stream waits for its rest, which could make it a secret.
	Quiet time.Duration
}

func (l Limits) withDefaults() Limits {
	return Limits{
		Handshakes: l.Handshakes.or(Limit{Node: 512, All: 4096}),
		Tunnels:    l.Tunnels.or(Limit{Session: 128, Node: 4096, All: 16384}),
		Requests:   l.Requests.or(Limit{Session: 128, Node: 4096, All: 16384}),
		Origins:    l.Origins.or(Limit{Session: 256, Node: 8192, All: 32768}),
		Held:       l.Held.or(Limit{Session: 8, Node: 64, All: 256}),
		Handshake:  cmp.Or(l.Handshake, 10*time.Second),
		Head:       cmp.Or(l.Head, time.Minute),
		Body:       cmp.Or(l.Body, time.Minute),
		CatchUp:    cmp.Or(l.CatchUp, 2*time.Second),
		Quiet:      cmp.Or(l.Quiet, 500*time.Millisecond),
	}
}

func (l Limit) or(other Limit) Limit {
	return Limit{cmp.Or(l.Session, other.Session), cmp.Or(l.Node, other.Node), cmp.Or(l.All, other.All)}
}

// A payer is whom a quota charges. The session is empty until it is known.
type payer struct{ session, node string }

// A quota enforces a Limit.
type quota struct {
	what  string
	limit Limit

	mu              sync.Mutex
	all             int
	sessions, nodes map[string]int
}

func newQuota(what string, limit Limit) *quota {
	return &quota{what: what, limit: limit, sessions: map[string]int{}, nodes: map[string]int{}}
}

// take claims one. Only the first call of release counts.
func (q *quota) take(who payer) (release func(), _ *refusal) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case who.session != "" && q.sessions[who.session] >= q.limit.Session:
		return nil, refuse(ruleLimit, "this session has %d %s open, which is the most; close some", q.limit.Session, q.what)
	case q.nodes[who.node] >= q.limit.Node:
		return nil, refuse(ruleBusy, "this session's node has as many %s open as a gateway allows; try again", q.what)
	case q.all >= q.limit.All:
		return nil, refuse(ruleBusy, "the gateway has as many %s open as it allows; try again", q.what)
	}
	q.add(who, 1)
	return sync.OnceFunc(func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.add(who, -1)
	}), nil
}

func (q *quota) add(who payer, n int) {
	count := func(counts map[string]int, key string) {
		if counts[key] += n; counts[key] == 0 {
			delete(counts, key)
		}
	}
	q.all += n
	count(q.sessions, who.session)
	count(q.nodes, who.node)
}

func (q *quota) inUse() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.all
}
