package gate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// socketBufferBytes is asked for in each direction. The kernel doubles it.
const socketBufferBytes = 64 << 10

// DNSAddr is the only place to which the guest may send datagrams.
var DNSAddr = netip.AddrPortFrom(guestproto.GateAddr, 53)

// Listen accepts the guest's connections to any one IPv4 address and port. No one else can reach the
// listener. It keeps the namespace alive, so close it before Destroy.
//
// Its connections have no keep-alive, and survive a pause.
func (g *Gate) Listen(address netip.AddrPort) (*net.TCPListener, error) {
	config := net.ListenConfig{KeepAlive: -1, Control: limitBuffers}
	config.SetMultipathTCP(false)
	var listener net.Listener
	err := g.inside(func() (err error) {
		listener, err = config.Listen(context.Background(), "tcp4", address.String())
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("cannot listen in the gate: %w", err)
	}
	return listener.(*net.TCPListener), nil
}

// limitBuffers applies to the connections that the socket accepts too.
func limitBuffers(_, _ string, socket syscall.RawConn) (err error) {
	failure := socket.Control(func(fd uintptr) {
		err = errors.Join(
			unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, socketBufferBytes),
			unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, socketBufferBytes),
		)
	})
	return errors.Join(failure, err)
}

// Cut breaks the guest's connections to anywhere but the gate's own address, whichever process has them.
func Cut(path string) error {
	return inNamespace(path, func() error {
		abortConnections(func(socket *netlink.Socket) bool {
			return socket.State != netlink.TCP_LISTEN && !socket.ID.Source.Equal(guestproto.GateAddr.AsSlice())
		})
		return nil
	})
}

// ListenPacket receives the guest's datagrams to DNSAddr. Close it before Destroy.
func (g *Gate) ListenPacket() (conn *net.UDPConn, err error) {
	err = g.inside(func() error {
		conn, err = net.ListenUDP("udp4", net.UDPAddrFromAddrPort(DNSAddr))
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("cannot listen in the gate: %w", err)
	}
	return conn, nil
}
