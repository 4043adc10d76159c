// Package service runs processes, copies files and forwards ports inside a guest, for the node agent.
//
// It speaks guestproto. Processes and their output belong to the service, not to a connection, so a
// node agent that restarts carries on where it left off. No call times out.
package service

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

const (
	// maxConnections bounds what dead node agents leave behind. The oldest connection makes room.
	maxConnections = 8
	// acceptPause keeps Serve from spinning while the workload has used up memory or descriptors.
	acceptPause = 100 * time.Millisecond
)

// Options say where the service runs.
type Options struct {
	// Init means that this is PID 1. The service then reaps every child, so that nothing else in the
	// program may wait for one, and it sets the host name and the clock.
	Init bool
	// Contained means that it is only a container's PID 1, which the kernel does not spare when memory runs out.
	Contained bool
	// SharedKernel means that the kernel is the host's. Init then leaves the clock and the host name alone.
	SharedKernel bool
	// Peer is the only remote address served, since whoever is served can run anything as root. Init
	// requires it; otherwise the default is any loopback address.
	Peer netip.Addr
}

type service struct {
	Options
	etc       string // "/etc", except in tests
	accounts  accounts
	processes *table

	bindMu  sync.Mutex
	binding *binding   // nil until bound
	trust   trustStore // open from a rehearsal or a first try until bound

	clockMu  sync.Mutex
	clockSet time.Time
}

// Serve serves l until it fails, or returns nil when it is closed. It then kills the processes that
// are still running, which nobody can reach any more.
func Serve(l net.Listener, o Options) error {
	return serve(l, o, "/etc")
}

func serve(l net.Listener, o Options, etc string) error {
	if o.Init && !o.Peer.IsValid() {
		return errors.New("cannot serve as init without a peer address")
	}
	reaper := startReaper(o)
	defer reaper.stop()
	accounts := accounts{dir: etc}
	s := &service{Options: o, etc: etc, accounts: accounts, processes: &table{reaper: reaper, accounts: accounts}}

	var sessions []*yamux.Session
	defer func() {
		for _, session := range sessions {
			_ = session.Close()
		}
	}()
	for {
		conn, err := s.accept(l)
		if errors.Is(err, net.ErrClosed) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("cannot accept a connection: %w", err)
		}
		guestproto.DisableTimeouts(conn)
		session, err := yamux.Server(&guestproto.Gatherer{Conn: conn}, guestproto.MuxConfig())
		if err != nil {
			_ = conn.Close()
			return fmt.Errorf("cannot serve a connection: %w", err)
		}
		sessions = append(slices.DeleteFunc(sessions, (*yamux.Session).IsClosed), session)
		if len(sessions) > maxConnections {
			_ = sessions[0].Close()
		}
		go s.serveSession(session)
	}
}

// accept returns the next connection from the peer.
func (s *service) accept(l net.Listener) (net.Conn, error) {
	for {
		conn, err := l.Accept()
		switch errno, _ := errors.AsType[syscall.Errno](err); {
		case errno == syscall.ENOMEM, errno == syscall.ENOBUFS, errno == syscall.ENFILE, errno == syscall.EMFILE:
			time.Sleep(acceptPause)
		case err != nil:
			return nil, err
		case s.isPeer(conn.RemoteAddr()):
			return conn, nil
		default:
			_ = conn.Close()
		}
	}
}

func (s *service) isPeer(remote net.Addr) bool {
	tcp, ok := remote.(*net.TCPAddr)
	if !ok {
		return false
	}
	addr := tcp.AddrPort().Addr().Unmap()
	if !s.Peer.IsValid() {
		return addr.IsLoopback()
	}
	return addr == s.Peer.Unmap()
}

func (s *service) serveSession(session *yamux.Session) {
	defer session.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	for {
		stream, err := session.AcceptStream()
		if err != nil {
			return
		}
		go s.serveCall(ctx, stream)
	}
}

// setClock ignores a time before the last one set, which a pause has held up.
func (s *service) setClock(now time.Time) error {
	s.clockMu.Lock()
	defer s.clockMu.Unlock()
	if !s.Init || s.SharedKernel || !now.After(s.clockSet) {
		return nil
	}
	timeval := syscall.NsecToTimeval(now.UnixNano())
	if err := syscall.Settimeofday(&timeval); err != nil {
		return fmt.Errorf("cannot set the clock: %w", err)
	}
	s.clockSet = now
	return nil
}
