package gate

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func TestGuestReachesOnlyListeners(t *testing.T) {
	g := newGate(t)
	guest := boot(t, attach(t, g))
	listening := netip.AddrPortFrom(decoy, 80)
	listener, err := g.Listen(listening)
	must(t, err)
	defer listener.Close()
	conn, err := guest.dial("tcp4", 0, listening)
	must(t, err)
	defer conn.Close()
	accepted, err := listener.Accept()
	must(t, err)
	defer accepted.Close()
	send(t, accepted, "hello")
	expect(t, conn, "hello")

	for _, to := range []netip.AddrPort{netip.AddrPortFrom(guestproto.GateAddr, 80), netip.AddrPortFrom(decoy, 443)} {
		for _, fromPort := range []int{0, guestproto.Port} {
			if _, err := guest.dial("tcp4", fromPort, to); !errors.Is(err, unix.ECONNREFUSED) {
				t.Errorf("from port %d to %s: got %v, want ECONNREFUSED", fromPort, to, err)
			}
		}
	}
}

func TestEveryDatagramIsRefused(t *testing.T) {
	g := newGate(t)
	guest := boot(t, attach(t, g))
	for _, to := range []netip.Addr{guestproto.GateAddr, decoy} {
		conn, err := guest.dial("udp4", 0, netip.AddrPortFrom(to, 53))
		must(t, err)
		defer conn.Close()
		must(t, conn.SetDeadline(time.Now().Add(patience)))
		// More than the kernel's usual limits on ICMP would answer.
		for range 200 {
			send(t, conn, "query")
			if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNREFUSED) {
				t.Fatalf("to %s: got %v, want ECONNREFUSED", to, err)
			}
		}
	}
}

func checksummed(data []byte, offset int) []byte {
	var sum uint32
	for word := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	sum = sum>>16 + sum&0xffff
	binary.BigEndian.PutUint16(data[offset:], ^uint16(sum+sum>>16))
	return data
}

func packetToGate(from netip.Addr, protocol byte, fragment uint16, payload []byte) []byte {
	header := slices.Concat([]byte{0x45, 0}, bigEndian(uint16(20+len(payload))), bigEndian(1), bigEndian(fragment),
		[]byte{64, protocol, 0, 0}, from.AsSlice(), guestproto.GateAddr.AsSlice())
	return append(checksummed(header, 10), payload...)
}

func ping(from netip.Addr) []byte {
	return packetToGate(from, unix.IPPROTO_ICMP, 0, checksummed([]byte{8, 0, 0, 0, 0, 1, 0, 1}, 2))
}

// wantPingRefused also shows that the gate had nothing to say to the frames before it.
func wantPingRefused(t *testing.T, tap *os.File) {
	t.Helper()
	const destinationUnreachable = 3
	inject(t, tap, unix.ETH_P_IP, ping(guestproto.GuestAddr))
	etherType, packet := capture(t, tap)
	if etherType != unix.ETH_P_IP || packet[ipProtocol] != unix.IPPROTO_ICMP || packet[20] != destinationUnreachable {
		t.Errorf("got frame %#x % x, want an ICMP refusal", etherType, packet)
	}
}

func TestWrongSendersAndFragmentsLeaveNoState(t *testing.T) {
	g := newGate(t)
	tap := attach(t, g)

	inject(t, tap, unix.ETH_P_IP, ping(decoy))
	inject(t, tap, unix.ETH_P_ARP, slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 1},
		GuestMAC, decoy.AsSlice(), make([]byte, 6), guestproto.GateAddr.AsSlice()))
	const moreFragments = 0x2000
	reply := make([]byte, 24)
	copy(reply, bigEndian(guestproto.Port))
	reply[tcpFlags] = flagACK
	inject(t, tap, unix.ETH_P_IP, packetToGate(guestproto.GuestAddr, unix.IPPROTO_TCP, moreFragments, reply))
	wantPingRefused(t, tap)

	if sockstat := readSetting(t, g, "/proc/thread-self/net/sockstat"); !strings.Contains(sockstat, "FRAG: inuse 0") {
		t.Errorf("fragments are waiting for reassembly:\n%s", sockstat)
	}
	must(t, g.inside(func() error {
		neighbours, err := netlink.NeighList(0, netlink.FAMILY_V4)
		if len(neighbours) != 1 || neighbours[0].State != netlink.NUD_PERMANENT {
			t.Errorf("got neighbours %v, want only the guest's permanent entry", neighbours)
		}
		// The file is absent when the kernel has not loaded connection tracking at all.
		if count, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count"); err == nil && string(count) != "0\n" {
			t.Errorf("the gate tracks %s connections", count)
		}
		return err
	}))
}
