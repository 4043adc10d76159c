package relay

import (
	"errors"
	"sync/atomic"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// link is the way to one node, for as long as that is in good standing.
type link struct {
	bulkheadv1connect.GuestServiceClient
	node pki.Node
	conn *transport.Client
	// address is guarded by the Service's mutex.
	address string
	banned  atomic.Bool
}

func (v *Service) linkTo(node pki.Node, address string) *link {
	v.mu.Lock()
	defer v.mu.Unlock()
	l := v.links[node]
	if l == nil {
		conn := transport.NewClient([]string{address}, v.tlsFor(node))
		l = &link{node: node, conn: conn, address: address}
		l.GuestServiceClient = bulkheadv1connect.NewGuestServiceClient(conn, transport.BaseURL, connect.WithReadMaxBytes(maxReplyBytes))
		v.links[node] = l
		go v.cutWhenBanned(l)
	}
	if l.address != address {
		l.address = address
		l.conn.SetAddrs([]string{address})
	}
	return l
}

// cutWhenBanned does not count on a revoked node to end its own streams.
func (v *Service) cutWhenBanned(l *link) {
	for {
		changed := v.state.NodeChanged(l.node.Name)
		v.state.Read(func(s *state.State) {
			node, err := s.Node(l.node.Name)
			l.banned.Store(err != nil || node.Revoked || node.Identity() != l.node)
		})
		if l.banned.Load() {
			break
		}
		select {
		case <-changed:
		case <-v.open.Done():
			l.conn.Close()
			return
		}
	}
	l.conn.Abort(errors.New("the node was revoked or removed"))
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.links, l.node)
}
