package verifier

import (
	"crypto/tls"
	"errors"
	"net"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/identity"
)

// Listener wraps the listener under a server that uses TLSConfig, so that connections can be closed.
func (*Verifier) Listener(inner net.Listener) net.Listener { return listener{inner} }

type listener struct{ net.Listener }

func (l listener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &conn{Conn: accepted}, nil
}

// conn tells when it is closed.
type conn struct {
	net.Conn
	mu      sync.Mutex
	closed  bool
	release func()
}

func (c *conn) onClose(release func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		release()
	} else {
		c.release = release
	}
}

func (c *conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed && c.release != nil {
		c.release()
	}
	c.closed = true
	return c.Conn.Close()
}

// TLSConfig returns a copy of base, which has the server's own certificate, that demands an X.509-SVID
// of an accepted session. A connection outlasts its SVID, and is closed when its session is revoked.
// Every handshake fails unless the server's listener is wrapped in Listener.
//
// If base names no protocols, it offers HTTP/2 and HTTP/1.1.
func (v *Verifier) TLSConfig(base *tls.Config) *tls.Config {
	config := base.Clone()
	// A resumed session would outlast its SVID.
	config.ClientAuth, config.SessionTicketsDisabled = tls.RequireAnyClientCert, true
	if len(config.NextProtos) == 0 {
		config.NextProtos = []string{"h2", "http/1.1"}
	}
	template := config.Clone()
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		tracked, ok := hello.Conn.(*conn)
		if !ok {
			return nil, errors.New("cannot close this connection on a revocation; wrap the listener in the verifier's Listener")
		}
		own := template.Clone()
		own.VerifyConnection = func(state tls.ConnectionState) error {
			bundle, _ := v.trust()
			id, err := identity.VerifyX509(state.PeerCertificates, bundle, v.tenant, v.name)
			if err == nil && template.VerifyConnection != nil {
				err = template.VerifyConnection(state)
			}
			if err != nil {
				return err
			}
			release, err := v.admit(hello.Context(), id.Session(), func() { _ = tracked.Conn.Close() })
			if err != nil {
				return err
			}
			forget := v.remember(string(state.PeerCertificates[0].Raw), id)
			tracked.onClose(func() {
				forget()
				release()
			})
			return nil
		}
		return own, nil
	}
	return config
}

// peer is a certificate that was valid when the connections that it is on were made.
type peer struct {
	id    identity.ID
	conns int
}

func (v *Verifier) remember(leaf string, id identity.ID) (forget func()) {
	v.mu.Lock()
	defer v.mu.Unlock()
	known := v.peers[leaf]
	if known == nil {
		known = &peer{id: id}
		v.peers[leaf] = known
	}
	known.conns++
	return func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		if known.conns--; known.conns == 0 {
			delete(v.peers, leaf)
		}
	}
}
