package gate

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// DNSAddr is the only place to which the guest may send datagrams.
var DNSAddr = netip.AddrPortFrom(guestproto.GateAddr, 53)

// Listen accepts the guest's connections to any one IPv4 address and port. No one else can reach the
// listener. It keeps the namespace alive, so close it before Destroy.
//
// Its connections have no keep-alive, and survive a pause.
func (g *Gate) Listen(address netip.AddrPort) (*net.TCPListener, error) {
	config := net.ListenConfig{KeepAlive: -1}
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
