package proxy

import (
	"net/http"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
)

const (
	// answeredDelay spares a busy tunnel a notice for each request.
	answeredDelay = 200 * time.Millisecond
	// strayDelay is the time that bytes on an idle HTTP/2 connection have to turn out to be a request.
	strayDelay = 10 * time.Millisecond
)

// idleness tells a node when one of its tunnels has no request in it, so that the node can park a
// session that only keeps connections alive. Until it is told, the node takes the tunnel for busy.
type idleness struct {
	conn *tunnel.Conn
	// telling keeps the notices in order. It is held while they are written, and taken before mu.
	telling sync.Mutex

	mu    sync.Mutex
	timer *time.Timer
	idle  bool
	// http1 means that any byte on an idle connection begins a request.
	http1 bool
	// answered says that a reply has ended since the last notice.
	answered bool
	// Of the bytes that were read, the first settled hold no open request. The node knows so of the first told.
	read, settled, told uint64
}

// follow takes the HTTP server's word, which covers all of a connection's streams. A WebSocket stays active.
func (i *idleness) follow(state http.ConnState) {
	i.mu.Lock()
	defer i.mu.Unlock()
	switch i.idle = state == http.StateIdle; {
	case i.idle:
		i.settled, i.answered = i.read, true
		i.tellIn(answeredDelay)
	case i.told != 0 && i.told == i.read: // The request was in what the node has been told is settled.
		i.tellIn(0)
	case i.timer != nil:
		i.timer.Stop()
	}
}

func (i *idleness) serving(r *http.Request) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.http1 = r.ProtoMajor == 1
}

func (i *idleness) count(bytes int) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.read += uint64(bytes)
	if i.idle && !i.http1 {
		if i.settled = i.read; !i.answered {
			i.tellIn(strayDelay)
		}
	}
}

// tellIn is called with mu held.
func (i *idleness) tellIn(delay time.Duration) {
	if i.timer == nil {
		i.timer = time.AfterFunc(delay, i.tell)
	} else {
		i.timer.Reset(delay)
	}
}

func (i *idleness) tell() {
	i.telling.Lock()
	defer i.telling.Unlock()
	_ = i.conn.Notify(i.notice()) // The HTTP server learns of a broken tunnel by itself.
}

func (i *idleness) notice() (_ tunnel.Notice, read uint64) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if !i.idle {
		i.told = 0
		return tunnel.Busy, i.read
	}
	notice := tunnel.StillIdle
	if i.answered {
		notice = tunnel.Answered
	}
	i.told, i.answered = i.settled, false
	return notice, i.settled
}
