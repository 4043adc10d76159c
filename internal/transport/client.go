package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
)

// maxSearches bounds how many new connections one call may see filled by others, or closed at once.
const maxSearches = 64

// Client sends every request to one of its addresses, and moves on to another when that one is dead,
// silent, too slow for the caller's deadline, or answers that it is unavailable. It repeats no request.
// It is safe for concurrent use.
type Client struct {
	tls *tls.Config

	mu    sync.Mutex
	addrs []string
	// current indexes the address in use, where the next search also starts.
	current int
	// moves counts the changes of address. A failure moves the client only if nothing has since the
	// call began, so that calls that fail together do not skip the good server between them.
	moves  uint64
	conns  []*conn
	search *search
	// aborted is why the client takes no more calls.
	aborted error
}

// NewClient takes at least one address, as host:port, and prefers them in that order. It connects on
// first use, and ignores proxy settings.
func NewClient(addrs []string, config *tls.Config) *Client {
	c := &Client{addrs: slices.Clone(addrs), tls: config.Clone()}
	c.tls.NextProtos = []string{"h2"}
	return c
}

// Do implements connect.HTTPClient.
func (c *Client) Do(request *http.Request) (*http.Response, error) {
	ctx := request.Context()
	conn, moves, err := c.reserve(ctx)
	if err != nil {
		if request.Body != nil {
			_ = request.Body.Close()
		}
		return nil, unsentError{err}
	}
	moveOn := func() { c.moveOn(moves) }
	if tracked, ok := ctx.Value(trackKey{}).(*atomic.Pointer[func()]); ok {
		tracked.Store(&moveOn)
	}
	response, err := conn.RoundTrip(request)
	switch {
	case err != nil && !errors.Is(ctx.Err(), context.Canceled):
		moveOn()
	case err == nil && (response.StatusCode == http.StatusServiceUnavailable || response.StatusCode == http.StatusGatewayTimeout):
		moveOn()
	}
	return response, err
}

type unsentError struct{ error }

func (e unsentError) Unwrap() error { return e.error }

// Unsent reports whether a request failed for want of a connection, so that no server has seen it.
func Unsent(err error) bool {
	_, unsent := errors.AsType[unsentError](err)
	return unsent
}

type trackKey struct{}

// Track is for streams, whose failures a Client cannot see. After a call under the returned context,
// moveOn turns the Client away from the server that took it, unless the Client has moved already.
func Track(ctx context.Context) (_ context.Context, moveOn func()) {
	tracked := new(atomic.Pointer[func()])
	return context.WithValue(ctx, trackKey{}, tracked), func() {
		if move := tracked.Load(); move != nil {
			(*move)()
		}
	}
}

// SetAddrs replaces the addresses with at least one. The client stays where it is if that address is
// among them and connected, and otherwise starts from the first.
func (c *Client) SetAddrs(addrs []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	was := c.addrs[c.current]
	c.addrs, c.current = slices.Clone(addrs), 0
	if at := slices.Index(addrs, was); at >= 0 && c.usable(was) != nil {
		c.current = at
	}
	c.moves++
	c.abandonSearch()
}

// Close closes each connection as soon as it carries no call. A later call connects anew.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retireAll()
}

// Abort fails every call with cause, those in flight and those to come.
func (c *Client) Abort(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.aborted = cause
	c.abandonSearch()
	for _, conn := range c.conns {
		conn.socket.abort(cause)
	}
}

func (c *Client) retireAll() {
	c.abandonSearch()
	for _, conn := range c.conns {
		conn.retire()
	}
}

// moveOn keeps the connection that it leaves: its streams may be well, and during an election the
// client comes round to it again.
func (c *Client) moveOn(moves uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if moves != c.moves {
		return
	}
	c.current = (c.current + 1) % len(c.addrs)
	c.moves++
	if len(c.addrs) == 1 {
		// The one address may be a load balancer's, where only a new connection finds another server.
		c.retireAll()
	}
}

// reserve returns a connection with room for one more call.
func (c *Client) reserve(ctx context.Context) (_ *conn, moves uint64, _ error) {
	for range maxSearches {
		c.mu.Lock()
		if c.aborted != nil {
			defer c.mu.Unlock()
			return nil, 0, c.aborted
		}
		if conn := c.usable(c.addrs[c.current]); conn != nil && conn.Reserve() == nil {
			defer c.mu.Unlock()
			return conn, c.moves, nil
		}
		search := c.startSearch()
		c.mu.Unlock()
		if err := search.wait(ctx); err != nil {
			return nil, 0, err
		}
	}
	return nil, 0, errors.New("the server takes connections, but has no room for a call on them")
}

func (c *Client) usable(addr string) *conn {
	for _, conn := range c.conns {
		if conn.addr == addr && !conn.retired && !conn.socket.silent() && conn.Err() == nil && conn.Available() > 0 {
			return conn
		}
	}
	return nil
}
