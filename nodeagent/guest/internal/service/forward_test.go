package service

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

func portOf(l net.Listener) uint16 { return l.Addr().(*net.TCPAddr).AddrPort().Port() }

// forwarded returns the host's and the workload's ends of a forwarded connection.
func forwarded(t *testing.T, g *guest, l *net.TCPListener) (guestclient.Conn, *net.TCPConn) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel() // The connection outlives it.
	near, err := g.Dial(ctx, portOf(l))
	must(t, err)
	far, err := l.AcceptTCP()
	must(t, err)
	t.Cleanup(func() { _ = errors.Join(near.Close(), far.Close()) })
	return near, far
}

func sendAndClose(t *testing.T, from, to guestclient.Conn, data string) {
	t.Helper()
	var sender errgroup.Group
	sender.Go(func() error {
		_, err := io.WriteString(from, data)
		return errors.Join(err, from.CloseWrite())
	})
	got, err := io.ReadAll(to)
	must(t, errors.Join(err, sender.Wait()))
	if string(got) != data {
		t.Fatalf("got %d bytes, want the %d sent", len(got), len(data))
	}
}

func TestForwardHalfClosesEitherWay(t *testing.T) {
	g, l, data := startGuest(t), listen(t), seq(300000)
	near, far := forwarded(t, g, l)
	sendAndClose(t, near, far, data)
	sendAndClose(t, far, near, data)

	near, far = forwarded(t, g, l)
	sendAndClose(t, far, near, data)
	sendAndClose(t, near, far, data)
}

func TestForwardFallsBackToIPv6(t *testing.T) {
	l, err := net.ListenTCP("tcp6", &net.TCPAddr{IP: net.IPv6loopback})
	if err != nil {
		testkit.Missing(t, "an IPv6 loopback address (%v)", err)
	}
	defer l.Close()
	near, far := forwarded(t, startGuest(t), l)
	sendAndClose(t, near, far, "hello")
}

func TestForwardCloseDeliversWhatWasWritten(t *testing.T) {
	near, far := forwarded(t, startGuest(t), listen(t))
	_, err := io.WriteString(near, "last words")
	must(t, errors.Join(err, near.Close()))
	if got, err := io.ReadAll(far); string(got) != "last words" || err != nil {
		t.Fatalf("got %q, %v", got, err)
	}
}

func TestForwardFailuresAreNotEOF(t *testing.T) {
	g, l := startGuest(t), listen(t)
	near, far := forwarded(t, g, l)
	must(t, errors.Join(far.SetLinger(0), far.Close()))
	_, err := io.ReadAll(near)
	wantRefusal(t, err, guestclient.CodeFailed, "reset")

	var link net.Conn
	cut := connectBy(t, g.addr, func(conn net.Conn) net.Conn { link = conn; return conn })
	near, far = forwarded(t, cut, l)
	_, err = far.Write([]byte("unread"))
	must(t, errors.Join(err, link.Close()))
	for err == nil {
		_, err = near.Write([]byte("x"))
	}
	if _, err := io.ReadAll(near); err == nil {
		t.Fatal("a lost guest read as the end of the stream")
	}

	must(t, l.Close())
	_, err = g.Dial(t.Context(), portOf(l))
	wantRefusal(t, err, guestclient.CodeFailed, "nothing in the guest listens")
}
