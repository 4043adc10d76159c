package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	// Go's timers stand still while the host is suspended and ignore the wall clock, so the ends of
	// leases and destinations are polled for.
	sweepEvery   = 100 * time.Millisecond
	reportEvery  = 10 * time.Second
	acceptPause  = 100 * time.Millisecond
	drainPoll    = 10 * time.Millisecond
	firstRequest = 2 * time.Second // how long a drain waits for that of a new tunnel
)

// Serve accepts nodes' TCP connections until ctx ends, and then closes the listener and all that is
// open. Every handshake calls own. A proxy serves once. If the listener wraps its connections, they
// need a NetConn method, as tls.Conn has.
func (p *Proxy) Serve(ctx context.Context, listener net.Listener, own func() *tls.Certificate) error {
	config := &tls.Config{
		MinVersion: tls.VersionTLS13,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			if certificate := own(); certificate != nil {
				return certificate, nil
			}
			return nil, errors.New("the gateway has no certificate yet")
		},
		// The SVID is verified after the handshake, so that the node can be told what is wrong with it.
		ClientAuth:             tls.RequireAnyClientCert,
		SessionTicketsDisabled: true,
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer func() {
		cancel()
		p.cutAll()
		_ = p.guests.Close()
		running.Wait()
		p.events.reportDropped()
	}()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	running.Go(func() { _ = p.guests.Serve(p.handoff) }) // It ends only by Close or Shutdown.
	running.Go(func() { transport.Every(ctx, sweepEvery, p.sweep) })
	running.Go(func() { transport.Every(ctx, reportEvery, p.events.reportDropped) })

	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			running.Go(func() { p.serveNode(ctx, conn, config) })
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, net.ErrClosed):
			return fmt.Errorf("cannot accept tunnels: %w", err)
		default: // Such as a lack of file descriptors, which passes.
			p.events.record(Event{Kind: KindFault, Cause: err.Error()})
			time.Sleep(acceptPause)
		}
	}
}

func (p *Proxy) cutAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.draining.Store(true)
	for _, session := range p.state.sessions {
		for _, l := range session.links {
			l.cut(refuse(ruleDraining, "the gateway has shut down"))
		}
		clear(session.links)
	}
}

// Drain sends new tunnels to other gateways from now on, closes idle ones, and waits for the rest to
// end. If ctx ends first they stay open, until the context of [Proxy.Serve] ends.
func (p *Proxy) Drain(ctx context.Context) error {
	p.mu.Lock()
	p.draining.Store(true)
	p.mu.Unlock()

	// A client tries again when an idle connection closes, but not when a new one does.
	brief, cancel := context.WithTimeout(ctx, firstRequest)
	defer cancel()
	waitFor(brief, func() bool { return p.unused.Load() == 0 })

	// Shutdown waits for slow peers, and knows nothing of WebSockets and uninspected tunnels.
	go func() { _ = p.guests.Shutdown(ctx) }()
	if !waitFor(ctx, func() bool { return p.tunnels.inUse() == 0 }) {
		return fmt.Errorf("%d tunnels are still open: %w", p.tunnels.inUse(), context.Cause(ctx))
	}
	return nil
}

func waitFor(ctx context.Context, done func() bool) bool {
	for !done() {
		if !transport.Sleep(ctx, drainPoll) {
			return false
		}
	}
	return true
}
