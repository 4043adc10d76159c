package transport

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"time"
)

const lineDialTimeout = 2 * time.Second

// Line carries calls to one peer. Unlike a Client it never looks elsewhere: its owner knows when the
// peer is gone, and hangs up.
type Line struct {
	transport *http.Transport

	mu      sync.Mutex
	sockets map[*lineSocket]bool
}

// NewLine asks for the peer's host:port at each dial.
func NewLine(address func() string, config *tls.Config) *Line {
	l := &Line{sockets: map[*lineSocket]bool{}}
	l.transport = &http.Transport{
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			conn, err := (&net.Dialer{Timeout: lineDialTimeout}).DialContext(ctx, network, address())
			if err != nil {
				return nil, err
			}
			socket := &lineSocket{conn, l}
			l.mu.Lock()
			defer l.mu.Unlock()
			l.sockets[socket] = true
			return socket, nil
		},
		TLSClientConfig:     config.Clone(),
		TLSHandshakeTimeout: lineDialTimeout,
		ForceAttemptHTTP2:   true,
		DisableCompression:  true,
		HTTP2:               http2Config(),
		IdleConnTimeout:     90 * time.Second,
		// This limits dials under way, not connections: a burst of calls would otherwise make one each.
		MaxConnsPerHost: 1,
	}
	return l
}

// RoundTrip implements http.RoundTripper.
func (l *Line) RoundTrip(request *http.Request) (*http.Response, error) {
	return l.transport.RoundTrip(request)
}

// Do implements connect.HTTPClient.
func (l *Line) Do(request *http.Request) (*http.Response, error) { return l.RoundTrip(request) }

// HangUp breaks every connection, and the calls on it. A later call dials again.
func (l *Line) HangUp() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for socket := range l.sockets {
		_ = socket.Conn.Close()
	}
	clear(l.sockets)
}

type lineSocket struct {
	net.Conn
	line *Line
}

func (s *lineSocket) Close() error {
	s.line.mu.Lock()
	defer s.line.mu.Unlock()
	delete(s.line.sockets, s)
	return s.Conn.Close()
}
