package transport

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// stagger is the head start that each address has over the next.
const stagger = 250 * time.Millisecond

// search is one race among a Client's addresses. Every call that needs a connection waits for the same one.
type search struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

func (s *search) wait(ctx context.Context) error {
	select {
	case <-s.done:
		return s.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// startSearch needs c.mu. The search outlives its callers, so one with a short deadline still helps the next.
func (c *Client) startSearch() *search {
	if c.search != nil {
		return c.search
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &search{cancel: cancel, done: make(chan struct{})}
	c.search = s
	order := slices.Concat(c.addrs[c.current:], c.addrs[:c.current])
	go func() {
		defer close(s.done)
		defer cancel()
		winner, err := c.race(ctx, order)
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.search != s {
			return
		}
		if c.search, s.err = nil, err; err == nil {
			c.settle(winner)
		}
	}()
	return s
}

// abandonSearch needs c.mu. Those who wait for the search start another.
func (c *Client) abandonSearch() {
	if c.search != nil {
		c.search.cancel()
		c.search = nil
	}
}

// race starts on each address when the one before has failed or had its head start.
func (c *Client) race(ctx context.Context, addrs []string) (winner string, _ error) {
	type result struct {
		addr string
		err  error
	}
	results := make(chan result, len(addrs))
	var failures []error
	for started := 0; len(failures) < len(addrs); {
		var next <-chan time.Time
		if started < len(addrs) {
			addr := addrs[started]
			go func() { results <- result{addr, c.connect(ctx, addr)} }()
			started++
			next = time.After(stagger)
		}
		select {
		case r := <-results:
			if r.err == nil {
				return r.addr, nil
			}
			failures = append(failures, fmt.Errorf("cannot reach %s: %w", r.addr, r.err))
		case <-next:
		}
	}
	return "", errors.Join(failures...)
}

// connect sees to it that the client has a usable connection to addr.
func (c *Client) connect(ctx context.Context, addr string) error {
	c.mu.Lock()
	connected := c.usable(addr) != nil
	c.mu.Unlock()
	if connected {
		return nil
	}
	conn, err := dial(ctx, addr, c.tls)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() != nil {
		conn.retire()
		return ctx.Err()
	}
	c.conns = append(c.conns, conn)
	go c.watch(conn)
	return nil
}

// settle also ends the calls on silent connections, now that they have somewhere better to go.
func (c *Client) settle(addr string) {
	c.current = slices.Index(c.addrs, addr)
	c.moves++
	for _, conn := range c.conns {
		if conn.socket.silent() {
			conn.socket.abort(fmt.Errorf("%s stopped answering", conn.addr))
		}
	}
}

// watch looks for another server while calls wait on a silent connection, and forgets it once it is closed.
func (c *Client) watch(watched *conn) {
	for {
		select {
		case <-time.After(max(maxSilence-watched.socket.quietFor(), stagger)):
			if watched.socket.silent() && watched.InFlight() > 0 {
				c.mu.Lock()
				c.startSearch()
				c.mu.Unlock()
			}
		case <-watched.socket.closed:
			c.mu.Lock()
			defer c.mu.Unlock()
			c.conns = slices.DeleteFunc(c.conns, func(conn *conn) bool { return conn == watched })
			return
		}
	}
}
