package gate

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strconv"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

const (
	// headBytes is as much of a packet as says where it was going.
	headBytes = 64
	// watchBufferBytes bounds the packets that wait for Next.
	watchBufferBytes = 64 << 10

	ipHeaderBytes   = 20
	ipv6HeaderBytes = 40
	ipv6NextHeader  = 6
	ipv6Destination = 24
)

// Attempt is a packet that the gate refused.
type Attempt struct {
	// Protocol is "tcp", "udp", "icmp" or a number.
	Protocol string
	// To has port 0 where there is none.
	To netip.AddrPort
}

// Watcher sees what the kernel refuses. It has no part in the refusing, so reading it slowly delays nothing.
type Watcher struct{ socket *os.File }

// Watch begins to watch. Close the watcher before Destroy.
func (g *Gate) Watch() (*Watcher, error) {
	var fd int
	err := g.inside(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		return os.NewSyscallError("socket", err)
	})
	if err == nil {
		if err = startWatching(fd); err != nil {
			_ = unix.Close(fd)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot watch the gate's link: %w; it needs packet sockets", err)
	}
	return &Watcher{os.NewFile(uintptr(fd), "gate")}, nil
}

func startWatching(fd int) error {
	program, err := bpf.Assemble(refusedPackets())
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(program))
	for i, step := range program {
		filter[i] = unix.SockFilter{Code: step.Op, Jt: step.Jt, Jf: step.Jf, K: step.K}
	}
	return errors.Join(
		unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, watchBufferBytes),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16(bigEndian(unix.ETH_P_ALL))}),
	)
}

// refusedPackets keeps the guest's packets that are neither TCP nor DNS, and the gate's resets of its SYNs.
func refusedPackets() []bpf.Instruction {
	const keep, skip = headBytes, 0
	unless := func(test bpf.JumpTest, value, verdict uint32, loads ...bpf.Instruction) []bpf.Instruction {
		return append(loads, bpf.JumpIf{Cond: test, Val: value, SkipTrue: 1}, bpf.RetConstant{Val: verdict})
	}
	etherType, protocol := bpf.LoadExtension{Num: bpf.ExtProto}, bpf.LoadAbsolute{Off: ipProtocol, Size: 1}
	sent := slices.Concat(
		unless(bpf.JumpEqual, unix.IPPROTO_TCP, skip, protocol),
		unless(bpf.JumpEqual, flagRST|flagACK, skip, bpf.LoadAbsolute{Off: ipHeaderBytes + tcpFlags, Size: 1}),
		// The reset of an open connection has a sequence number.
		unless(bpf.JumpEqual, 0, skip, bpf.LoadAbsolute{Off: ipHeaderBytes + tcpSequence, Size: 4}),
		[]bpf.Instruction{bpf.RetConstant{Val: keep}},
	)
	received := slices.Concat(
		unless(bpf.JumpNotEqual, unix.IPPROTO_TCP, skip, protocol),
		unless(bpf.JumpEqual, unix.IPPROTO_UDP, keep),
		unless(bpf.JumpEqual, binary.BigEndian.Uint32(guestproto.GateAddr.AsSlice()), keep, bpf.LoadAbsolute{Off: ipDestination, Size: 4}),
		unless(bpf.JumpEqual, uint32(DNSAddr.Port()), keep, bpf.LoadMemShift{}, bpf.LoadIndirect{Off: udpDestinationPort, Size: 2}),
		[]bpf.Instruction{bpf.RetConstant{Val: skip}},
	)
	return slices.Concat(
		unless(bpf.JumpNotEqual, unix.ETH_P_IPV6, keep, etherType),
		unless(bpf.JumpEqual, unix.ETH_P_IP, skip),
		[]bpf.Instruction{bpf.LoadExtension{Num: bpf.ExtType}, bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.PACKET_OUTGOING, SkipFalse: uint8(len(sent))}},
		sent, received,
	)
}

// Next waits for a packet. It is not ok if it was no attempt to reach anything, or made no sense.
func (w *Watcher) Next() (attempt Attempt, ok bool, err error) {
	head := make([]byte, headBytes)
	n, err := w.socket.Read(head)
	// The link goes down for a moment when a runtime takes it over, and an empty frame reads as the end.
	if err != nil && !errors.Is(err, unix.ENETDOWN) && !errors.Is(err, io.EOF) {
		return Attempt{}, false, err
	}
	attempt, ok = parseAttempt(head[:n])
	return attempt, ok, nil
}

// Missed says how many packets found the watcher's buffer full since it was last asked.
func (w *Watcher) Missed() (count uint32) {
	if raw, err := w.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if stats, err := unix.GetsockoptTpacketStats(int(fd), unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil {
				count = stats.Drops
			}
		})
	}
	return count
}

// Close ends a call of Next too.
func (w *Watcher) Close() error { return w.socket.Close() }

func parseAttempt(packet []byte) (Attempt, bool) {
	const icmpUnreachable, offsetBits = 3, 0x1fff
	switch {
	case len(packet) >= ipv6HeaderBytes && packet[0]>>4 == 6:
		to := netip.AddrFrom16([16]byte(packet[ipv6Destination:]))
		// Any stack that has IPv6 turned on calls out to its link.
		return attemptOf(packet[ipv6NextHeader], to, packet[ipv6HeaderBytes:]), !to.IsLinkLocalMulticast()
	case len(packet) < ipHeaderBytes || packet[0]>>4 != 4:
		return Attempt{}, false
	}
	var payload []byte
	if binary.BigEndian.Uint16(packet[ipFragment:])&offsetBits == 0 {
		payload = packet[min(len(packet), int(packet[0]&0xf)*4):]
	}
	switch protocol := packet[ipProtocol]; {
	case protocol == unix.IPPROTO_TCP && len(payload) >= 2:
		// This is our reset, so it comes from where the guest was going.
		from := netip.AddrFrom4([4]byte(packet[ipSource:]))
		return Attempt{"tcp", netip.AddrPortFrom(from, binary.BigEndian.Uint16(payload[tcpSourcePort:]))}, true
	case protocol == unix.IPPROTO_ICMP && len(payload) > 0 && payload[0] == icmpUnreachable:
		return Attempt{}, false // The guest had stopped waiting for an answer.
	default:
		return attemptOf(protocol, netip.AddrFrom4([4]byte(packet[ipDestination:])), payload), true
	}
}

func attemptOf(protocol byte, to netip.Addr, payload []byte) Attempt {
	var port uint16
	if len(payload) >= udpDestinationPort+2 {
		port = binary.BigEndian.Uint16(payload[udpDestinationPort:])
	}
	switch protocol {
	case unix.IPPROTO_TCP:
		return Attempt{"tcp", netip.AddrPortFrom(to, port)}
	case unix.IPPROTO_UDP:
		return Attempt{"udp", netip.AddrPortFrom(to, port)}
	case unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6:
		return Attempt{"icmp", netip.AddrPortFrom(to, 0)}
	default:
		return Attempt{strconv.Itoa(int(protocol)), netip.AddrPortFrom(to, 0)}
	}
}
