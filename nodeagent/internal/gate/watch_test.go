package gate

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func watch(t *testing.T, g *Gate) *Watcher {
	t.Helper()
	w, err := g.Watch()
	must(t, err)
	t.Cleanup(func() { _ = w.Close() })
	must(t, w.socket.SetDeadline(time.Now().Add(patience)))
	return w
}

// wantAttempt also shows that nothing before it was taken for one.
func wantAttempt(t *testing.T, w *Watcher, protocol, to string) {
	t.Helper()
	for {
		got, ok, err := w.Next()
		must(t, err)
		if want := (Attempt{protocol, netip.MustParseAddrPort(to)}); ok && got != want {
			t.Fatalf("got %v, want %v", got, want)
		} else if ok {
			return
		}
	}
}

func ipv6Packet(to string) []byte {
	return slices.Concat([]byte{0x60, 0, 0, 0, 0, 4, unix.IPPROTO_TCP, 64}, make([]byte, 16), netip.MustParseAddr(to).AsSlice(), bigEndian(1), bigEndian(443))
}

func TestWatcherSeesWhatIsRefusedAndNothingElse(t *testing.T) {
	g := newGate(t)
	tap := attach(t, g)
	guest, w := boot(t, tap), watch(t, g)
	guest.serveEcho(t)
	conn := dial(t, g)
	send(t, conn, "served")
	expect(t, conn, "served")
	query, err := guest.dial("udp4", 0, DNSAddr)
	must(t, err)
	defer query.Close()
	send(t, query, "served too")

	_, _ = guest.dial("tcp4", 0, netip.AddrPortFrom(decoy, 22))
	wantAttempt(t, w, "tcp", "198.19.0.7:22")
	for _, to := range []string{"198.19.0.7:53", "198.18.0.1:123"} {
		datagrams, err := guest.dial("udp4", 0, netip.MustParseAddrPort(to))
		must(t, err)
		defer datagrams.Close()
		send(t, datagrams, "refused")
		wantAttempt(t, w, "udp", to)
	}
	inject(t, tap, unix.ETH_P_IP, ping(guestproto.GuestAddr))
	wantAttempt(t, w, "icmp", "198.18.0.1:0")
	inject(t, tap, unix.ETH_P_IP, packetToGate(guestproto.GuestAddr, unix.IPPROTO_GRE, 0, make([]byte, 4)))
	wantAttempt(t, w, "47", "198.18.0.1:0")
	inject(t, tap, unix.ETH_P_IPV6, ipv6Packet("ff02::2"))
	inject(t, tap, unix.ETH_P_IPV6, ipv6Packet("2001:db8::1"))
	wantAttempt(t, w, "tcp", "[2001:db8::1]:443")
}

func TestWatcherCountsWhatItHadNoRoomFor(t *testing.T) {
	g := newGate(t)
	tap, w := attach(t, g), watch(t, g)
	const sent = 1000
	for range sent {
		inject(t, tap, unix.ETH_P_IP, ping(guestproto.GuestAddr))
	}
	if missed := w.Missed(); missed == 0 || missed >= sent {
		t.Errorf("it missed %d of %d", missed, sent)
	}
}

func TestConnectionsAreOpenedAtALimitedRate(t *testing.T) {
	g := newGate(t)
	namespace, err := g.Veth()
	must(t, err)
	to := netip.AddrPortFrom(decoy, 80)
	listener, err := g.Listen(to)
	must(t, err)
	defer listener.Close()
	for opened := range 20 * connectBurst {
		conn, err := (&guest{namespace: namespace}).dial("tcp4", 0, to)
		if errors.Is(err, unix.ECONNREFUSED) && opened >= connectBurst {
			return
		}
		must(t, err)
		accepted, err := listener.Accept()
		must(t, errors.Join(err, conn.Close()))
		must(t, accepted.Close())
	}
	t.Error("no connection was refused")
}

func FuzzParseAttempt(f *testing.F) {
	f.Add(ping(guestproto.GuestAddr))
	f.Add(packetToGate(decoy, unix.IPPROTO_TCP, 0, make([]byte, 20)))
	f.Add(ipv6Packet("2001:db8::1"))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if attempt, ok := parseAttempt(packet); ok && (attempt.Protocol == "" || !attempt.To.IsValid()) {
			t.Errorf("got %v", attempt)
		}
	})
}
