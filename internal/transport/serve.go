package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	stdlog "log"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/rs/zerolog"
)

// Server answers TLS connections.
type Server struct {
	TLS     *tls.Config
	Handler http.Handler
	// PlainHTTP does without TLS, and so without HTTP/2.
	PlainHTTP bool
	// Protocols take over the connections that negotiate them in place of HTTP. TLS must offer each.
	Protocols map[string]func(*tls.Conn)
	// Linger is how long open calls have to finish once the server is told to stop.
	Linger time.Duration
	Log    zerolog.Logger
}

// Serve answers TLS connections on listener until ctx ends, which also ends every open call.
func Serve(ctx context.Context, listener net.Listener, config *tls.Config, handler http.Handler, log zerolog.Logger) error {
	return Server{TLS: config, Handler: handler, Log: log}.Serve(ctx, listener)
}

// Serve returns once ctx has ended and every connection is closed.
func (s Server) Serve(ctx context.Context, listener net.Listener) error {
	server := &http.Server{
		Handler:           s.Handler,
		TLSConfig:         s.TLS,
		TLSNextProto:      map[string]func(*http.Server, *tls.Conn, http.Handler){},
		Protocols:         new(http.Protocols),
		HTTP2:             http2Config(),
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    32 << 10,
		ErrorLog:          stdlog.New(debugWriter{s.Log}, "", 0),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	for name, serve := range s.Protocols {
		server.TLSNextProto[name] = func(_ *http.Server, conn *tls.Conn, _ http.Handler) { serve(conn) }
	}

	closed := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(closed)
		if s.Linger > 0 {
			lingering, cancel := context.WithTimeout(context.Background(), s.Linger)
			defer cancel()
			_ = server.Shutdown(lingering) // Close ends whatever is left.
		}
		_ = server.Close()
	})
	defer stop()
	serve := func(listener net.Listener) error { return server.ServeTLS(listener, "", "") }
	if s.PlainHTTP {
		serve = server.Serve
	}
	if err := serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("cannot serve on %s: %w", listener.Addr(), err)
	}
	<-closed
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
