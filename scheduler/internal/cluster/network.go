package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
)

const (
	// raftProtocol is negotiated in the TLS handshake, in place of h2.
	raftProtocol = "bulkhead-raft/1"
	// idSuffix makes a server's id a TLS server name.
	idSuffix = ".server.bulkhead.invalid"

	dialTimeout = 2 * time.Second
	// messageTimeout grows with the size of a snapshot.
	messageTimeout = 5 * time.Second
	idleConns      = 3
)

func raftID(m raftstore.Member) raft.ServerID { return raft.ServerID(m.ID) }

func founders(self raftstore.Member) []raft.Server {
	return []raft.Server{{ID: raftID(self), Address: self.RaftAddress()}}
}

// toServer narrows a configuration that accepts any server to the one with this id.
func toServer(config *tls.Config, id string) *tls.Config {
	config = config.Clone()
	config.ServerName = id + idSuffix
	return config
}

// network is Raft's raft.StreamLayer. Its connections arrive through the API's listener.
type network struct {
	config    Config
	directory *directory
	accepted  chan net.Conn
	// open ends at Close, and every connection with it.
	open  context.Context
	close context.CancelFunc
}

func newNetwork(config Config, directory *directory) *network {
	n := &network{config: config, directory: directory, accepted: make(chan net.Conn)}
	n.open, n.close = context.WithCancel(context.Background())
	return n
}

func (n *network) transport() raftstore.Transport {
	return redialing{raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream: n, MaxPool: idleConns, Timeout: messageTimeout, MsgpackUseNewTimeFormat: true, Logger: raftstore.NewLogger(n.config.Log),
	})}
}

// listenTLS also offers Raft, and refuses whoever asks for another server.
func (n *network) listenTLS() *tls.Config {
	config := n.config.ListenTLS.Clone()
	config.NextProtos = append(config.NextProtos, raftProtocol)
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if id, named := strings.CutSuffix(hello.ServerName, idSuffix); named && id != n.config.Self.ID {
			return nil, fmt.Errorf("asked for server %.80q, and this is %s", id, n.config.Self.ID)
		}
		return nil, nil
	}
	return config
}

func fromServer(state *tls.ConnectionState) bool {
	return state != nil && len(state.VerifiedChains) > 0 && pki.IsServer(state.VerifiedChains[0][0])
}

// serve hands a connection to Raft, and returns when it is closed.
func (n *network) serve(conn *tls.Conn) {
	if state := conn.ConnectionState(); !fromServer(&state) || state.ServerName != n.config.Self.ID+idSuffix {
		return
	}
	tracked := n.track(conn)
	select {
	case n.accepted <- tracked:
	case <-tracked.closed:
	}
	<-tracked.closed
}

func (n *network) Accept() (net.Conn, error) {
	select {
	case conn := <-n.accepted:
		return conn, nil
	case <-n.open.Done():
		return nil, net.ErrClosed
	}
}

func (n *network) Dial(address raft.ServerAddress, _ time.Duration) (net.Conn, error) {
	member := raftstore.MemberAt(address)
	config := toServer(n.config.DialTLS, member.ID)
	config.NextProtos = []string{raftProtocol}
	ctx, cancel := context.WithTimeout(n.open, dialTimeout)
	defer cancel()
	conn, err := (&tls.Dialer{Config: config}).DialContext(ctx, "tcp", n.directory.addressOf(member))
	if err != nil {
		return nil, err
	}
	secured, ok := conn.(*tls.Conn)
	if !ok || secured.ConnectionState().NegotiatedProtocol != raftProtocol {
		return nil, errors.Join(fmt.Errorf("server %s does not speak %s", member.ID, raftProtocol), conn.Close())
	}
	return n.track(secured), nil
}

func (n *network) Close() error {
	n.close()
	return nil
}

func (n *network) Addr() net.Addr { return raftAddr(n.config.Self.RaftAddress()) }

type raftAddr string

func (raftAddr) Network() string  { return raftProtocol }
func (a raftAddr) String() string { return string(a) }

type trackedConn struct {
	*tls.Conn
	closed <-chan struct{}
	close  context.CancelFunc
}

// track closes the socket under TLS, whose own Close would wait for a peer that hangs.
func (n *network) track(conn *tls.Conn) *trackedConn {
	ctx, cancel := context.WithCancel(n.open)
	context.AfterFunc(ctx, func() { _ = conn.NetConn().Close() })
	return &trackedConn{conn, ctx.Done(), cancel}
}

func (c *trackedConn) Close() error {
	c.close()
	return nil
}

// redialing repeats the messages of an election. Followers seldom talk, so their idle connections
// may be to a process that has since restarted, and each would cost the election a whole round.
type redialing struct{ *raft.NetworkTransport }

func pastIdleConns(send func() error) (err error) {
	for range idleConns + 1 {
		began := time.Now()
		if err = send(); err == nil || time.Since(began) >= dialTimeout {
			break
		}
	}
	return err
}

func (r redialing) RequestPreVote(id raft.ServerID, to raft.ServerAddress, request *raft.RequestPreVoteRequest, response *raft.RequestPreVoteResponse) error {
	return pastIdleConns(func() error { return r.NetworkTransport.RequestPreVote(id, to, request, response) })
}

func (r redialing) RequestVote(id raft.ServerID, to raft.ServerAddress, request *raft.RequestVoteRequest, response *raft.RequestVoteResponse) error {
	return pastIdleConns(func() error { return r.NetworkTransport.RequestVote(id, to, request, response) })
}

func (r redialing) TimeoutNow(id raft.ServerID, to raft.ServerAddress, request *raft.TimeoutNowRequest, response *raft.TimeoutNowResponse) error {
	return pastIdleConns(func() error { return r.NetworkTransport.TimeoutNow(id, to, request, response) })
}
