package proxy

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/rawtcp"
)

var errUnanswered = errors.New("the connection ended before any answer")

// An http1Pool keeps a link's idle HTTP/1.1 connections to its origin. They carry only requests without a body,
// which need no goroutine but the handler's. http.Transport passes each request among three.
type http1Pool struct {
	mu sync.Mutex
	// idle ends with the one that was last used.
	idle []*http1Conn
}

type http1Conn struct {
	*originConn
	pool *http1Pool
	// authority is whom it was dialled for.
	authority string
	// source is what reader may take, which is limited while it reads a head.
	source io.LimitedReader
	reader *bufio.Reader
	writer *bufio.Writer
	expiry *time.Timer
}

func (p *http1Pool) newConn(conn *originConn, authority string) *http1Conn {
	c := &http1Conn{originConn: conn, pool: p, authority: authority, source: io.LimitedReader{R: conn.Conn}, writer: bufio.NewWriter(conn.Conn)}
	c.reader = bufio.NewReader(&c.source)
	return c
}

// take returns nil if no connection is fit for use.
func (p *http1Pool) take(authority string) *http1Conn {
	for {
		c := p.remove(func(c *http1Conn) bool { return c.authority == authority })
		if c == nil || c.silent() {
			return c
		}
		c.close()
	}
}

func (p *http1Pool) remove(matches func(*http1Conn) bool) *http1Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, c := range slices.Backward(p.idle) {
		if matches(c) {
			p.idle = slices.Delete(p.idle, i, i+1)
			c.expiry.Stop()
			return c
		}
	}
	return nil
}

// put makes room by having the oldest connection expire.
func (p *http1Pool) put(c *http1Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.expiry == nil {
		c.expiry = time.AfterFunc(originIdleTimeout, c.expire)
	} else {
		c.expiry.Reset(originIdleTimeout)
	}
	if p.idle = append(p.idle, c); len(p.idle) > maxIdleOrigins {
		p.idle[len(p.idle)-maxIdleOrigins-1].expiry.Reset(0)
	}
}

func (c *http1Conn) expire() {
	if c.pool.remove(func(other *http1Conn) bool { return other == c }) != nil {
		c.close()
	}
}

func (c *http1Conn) close() { _ = c.Close() }

// silent reports whether the origin has neither hung up nor sent anything since its last reply. What it
// sent would be taken for the next one.
func (c *http1Conn) silent() bool {
	c.tcp.SetPolling(true)
	defer c.tcp.SetPolling(false)
	_, err := c.reader.Peek(1)
	return errors.Is(err, rawtcp.ErrNothingYet)
}

// roundTrip gives the connection to the reply's body, or else closes it.
func (c *http1Conn) roundTrip(r *http.Request) (*http.Response, error) {
	unwatch := context.AfterFunc(r.Context(), c.close)
	response, err := c.ask(r)
	if err != nil {
		unwatch()
		c.close()
		return nil, err
	}
	body := &http1Body{conn: c, rest: response.Body, unwatch: unwatch, last: response.Close || response.StatusCode < http.StatusOK}
	if response.Body == http.NoBody {
		body.end(io.EOF)
	} else {
		response.Body = body
	}
	return response, nil
}

func (c *http1Conn) ask(r *http.Request) (*http.Response, error) {
	c.source.N = maxHeaderBytes
	err := r.Write(c.writer)
	if err == nil {
		err = c.writer.Flush()
	}
	if err == nil {
		_, err = c.reader.Peek(1)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errUnanswered, err)
	}
	for {
		response, err := http.ReadResponse(c.reader, r)
		switch {
		case err != nil && c.source.N == 0:
			return nil, fmt.Errorf("the head of the reply has more than %d bytes", maxHeaderBytes)
		case err != nil:
			return nil, err
		case response.StatusCode/100 != 1 || response.StatusCode == http.StatusSwitchingProtocols:
			c.source.N = math.MaxInt64
			return response, nil
		}
	}
}

// An http1Body frees its connection when it has been read to its end. It is not for concurrent use.
type http1Body struct {
	conn *http1Conn
	// rest is never closed, which would wait for all of it.
	rest    io.Reader
	unwatch func() bool
	// last says that nothing may follow on this connection.
	last  bool
	ended error
}

func (b *http1Body) Read(p []byte) (int, error) {
	if b.ended != nil {
		return 0, b.ended
	}
	n, err := b.rest.Read(p)
	if err != nil {
		b.end(err)
	}
	return n, err
}

func (b *http1Body) Close() error {
	if b.ended == nil {
		b.end(http.ErrBodyReadAfterClose)
	}
	return nil
}

func (b *http1Body) end(why error) {
	b.ended = why
	if b.unwatch() && errors.Is(why, io.EOF) && !b.last && b.conn.reader.Buffered() == 0 {
		b.conn.pool.put(b.conn)
	} else {
		b.conn.close()
	}
}
