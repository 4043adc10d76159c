package gate

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func TestEachGateReachesItsOwnGuest(t *testing.T) {
	serving, idle := newGate(t), newGate(t)
	boot(t, attach(t, serving)).serveEcho(t)
	boot(t, attach(t, idle))

	conn := dial(t, serving)
	text := strings.Repeat("0123456789abcdef", 1<<16)
	go func() { _, _ = io.WriteString(conn, text) }()
	expect(t, conn, text)
	if _, err := idle.Dial(t.Context(), guestproto.Port); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("a guest that does not listen got %v, want ECONNREFUSED", err)
	}
}

func TestDialKeepsTryingWhileTheGuestBoots(t *testing.T) {
	g := newGate(t)
	tap := attach(t, g)
	dialled := make(chan error, 1)
	go func() {
		conn, err := g.Dial(t.Context(), guestproto.Port)
		if err == nil {
			err = conn.Close()
		}
		dialled <- err
	}()
	// TCP's own back-off would repeat one SYN from one port. Each new port is a fresh attempt.
	for ports := map[uint16]bool{}; len(ports) < 5; {
		etherType, packet := capture(t, tap)
		if etherType != unix.ETH_P_IP || packet[20+tcpFlags]&flagSYN == 0 {
			t.Fatalf("got frame %#x % x, want a SYN", etherType, packet)
		}
		ports[binary.BigEndian.Uint16(packet[20+tcpSourcePort:])] = true
	}
	guest := newGuest(t)
	guest.serveEcho(t)
	guest.plug(t, tap)
	must(t, <-dialled)
}

func TestDialReachesAGuestSlowerThanItsRetries(t *testing.T) {
	g := newGate(t)
	guest := boot(t, attach(t, g))
	guest.serveEcho(t)
	guest.delay.Store(int64(2 * redialEvery))
	conn := dial(t, g)
	guest.delay.Store(0)
	send(t, conn, "hello")
	expect(t, conn, "hello")
}

func TestDialEndsWithItsContext(t *testing.T) {
	g := newGate(t)
	ctx, cancel := context.WithTimeout(t.Context(), 3*redialEvery)
	defer cancel()
	if _, err := g.Dial(ctx, guestproto.Port); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want context.DeadlineExceeded", err)
	}
}

func TestDialExplainsAnUnreachablePort(t *testing.T) {
	_, err := newGate(t).Dial(t.Context(), guestproto.Port+1)
	if err == nil || !strings.Contains(err.Error(), "only on port") {
		t.Errorf("got %v", err)
	}
}

func TestConnectionSurvivesAPause(t *testing.T) {
	g := newGate(t)
	guest := boot(t, attach(t, g))
	guest.serveEcho(t)
	conn := dial(t, g)
	send(t, conn, "before")
	expect(t, conn, "before")

	guest.deaf.Store(true)
	send(t, conn, "during")
	testkit.Eventually(t, func() error {
		if guest.lost.Load() < 3 {
			return errors.New("the gate has not retransmitted yet")
		}
		return nil
	})
	guest.deaf.Store(false)
	expect(t, conn, "during")

	// No test can wait for hours, so check the two timers that would end the connection by then.
	if retries := readSetting(t, g, "/proc/sys/net/ipv4/tcp_retries2"); retries != "255" {
		t.Errorf("tcp_retries2 is %s", retries)
	}
	raw, err := conn.(*net.TCPConn).SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) {
		if on, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_KEEPALIVE); on != 0 || err != nil {
			t.Errorf("SO_KEEPALIVE is %d (%v)", on, err)
		}
	}))
}
