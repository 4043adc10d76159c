// Package transport holds the HTTP/2 and JSON settings that every Bulkhead client and listener shares.
package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	stdlog "log"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
)

// BaseURL stands in for whichever address a Client is connected to.
const BaseURL = "https://bulkhead"

const (
	dialTimeout = 5 * time.Second
	// A frozen guest stalls its streams. The connection's window covers all of its streams at once,
	// so that a stalled one never holds up another.
	streamsPerConnection = 128
	streamWindowBytes    = 256 << 10
)

func http2Config() *http.HTTP2Config {
	return &http.HTTP2Config{
		MaxConcurrentStreams:          streamsPerConnection,
		MaxReceiveBufferPerStream:     streamWindowBytes,
		MaxReceiveBufferPerConnection: streamsPerConnection * streamWindowBytes,
		SendPingTimeout:               10 * time.Second,
		PingTimeout:                   10 * time.Second,
	}
}

// Client sends every request to the first of its addresses that completes a handshake.
type Client struct {
	addrs     []string
	tls       *tls.Config
	preferred atomic.Int32
	transport *http.Transport
}

// NewClient takes addresses as host:port. It connects on first use, and ignores proxy settings.
func NewClient(addrs []string, config *tls.Config) *Client {
	c := &Client{addrs: addrs, tls: config.Clone()}
	c.tls.NextProtos = []string{"h2"}
	c.transport = &http.Transport{
		DialTLSContext:    c.dial,
		ForceAttemptHTTP2: true,
		HTTP2:             http2Config(),
		IdleConnTimeout:   90 * time.Second,
	}
	return c
}

// Do implements connect.HTTPClient.
func (c *Client) Do(request *http.Request) (*http.Response, error) {
	return c.transport.RoundTrip(request)
}

// TryNext makes the next connection start from another address.
func (c *Client) TryNext() {
	c.preferred.Store((c.preferred.Load() + 1) % int32(len(c.addrs)))
	c.Close()
}

// Close drops the connections that carry no call.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

func (c *Client) dial(ctx context.Context, network, _ string) (net.Conn, error) {
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: dialTimeout}, Config: c.tls}
	var failures []error
	first := int(c.preferred.Load())
	for i := range c.addrs {
		at := (first + i) % len(c.addrs)
		conn, err := dialer.DialContext(ctx, network, c.addrs[at])
		if err == nil {
			c.preferred.Store(int32(at))
			return conn, nil
		}
		failures = append(failures, fmt.Errorf("cannot reach %s: %w", c.addrs[at], err))
	}
	return nil, errors.Join(failures...)
}

// ParseAddrs accepts host:port and https://host:port, and returns host:port.
func ParseAddrs(addrs []string) ([]string, error) {
	if len(addrs) == 0 {
		return nil, errors.New("no server address was given")
	}
	parsed := make([]string, len(addrs))
	for i, addr := range addrs {
		parsed[i] = strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(addr), "https://"), "/")
		host, port, err := net.SplitHostPort(parsed[i])
		number, portErr := strconv.ParseUint(port, 10, 16)
		if err != nil || host == "" || portErr != nil || number == 0 || strings.Contains(parsed[i], "/") {
			return nil, fmt.Errorf("cannot use server address %q: write it as https://HOST:PORT", addr)
		}
	}
	return parsed, nil
}

// Serve answers TLS connections on listener until ctx ends, which also ends every open call.
func Serve(ctx context.Context, listener net.Listener, config *tls.Config, handler http.Handler, log zerolog.Logger) error {
	server := &http.Server{
		Handler:           handler,
		TLSConfig:         config,
		HTTP2:             http2Config(),
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    32 << 10,
		ErrorLog:          stdlog.New(debugWriter{log}, "", 0),
	}
	stop := context.AfterFunc(ctx, func() { _ = server.Close() })
	defer stop()
	if err := server.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("cannot serve on %s: %w", listener.Addr(), err)
	}
	return nil
}

// debugWriter takes net/http's complaints. Any stranger can cause a failed handshake, so only a
// handler's panic is worth more than debug level.
type debugWriter struct{ log zerolog.Logger }

func (w debugWriter) Write(line []byte) (int, error) {
	message, level := strings.TrimSpace(string(line)), zerolog.DebugLevel
	if strings.Contains(message, "panic serving") {
		level = zerolog.ErrorLevel
	}
	w.log.WithLevel(level).Msg(message)
	return len(line), nil
}
