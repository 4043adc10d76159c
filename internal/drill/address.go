package drill

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// decoyAddress returns one at which gateways will find the decoy and nothing else.
func (d *drill) decoyAddress() (at netip.AddrPort, err error) {
	if at = d.Decoy; !at.IsValid() {
		if at, err = d.addressTowardServers(); err != nil {
			return at, fmt.Errorf("cannot tell at which address gateways reach this host: %w; give one with --decoy", err)
		}
	}
	list, err := d.Client.Gateways.ListGateways(d.ctx, &pb.ListGatewaysRequest{})
	if err != nil {
		return at, fmt.Errorf("cannot begin a drill, which takes an operator's token: %w", err)
	}
	return at, checkDecoyAddress(at.Addr(), list.GetGateways())
}

func (d *drill) addressTowardServers() (netip.AddrPort, error) {
	servers, err := transport.ParseAddrs(d.Servers)
	if err != nil {
		return netip.AddrPort{}, err
	}
	// This only looks the route up. Nothing is sent.
	conn, err := new(net.Dialer).DialContext(d.ctx, "udp4", servers[0])
	if err != nil {
		return netip.AddrPort{}, err
	}
	defer conn.Close()
	own, err := netip.ParseAddrPort(conn.LocalAddr().String())
	return netip.AddrPortFrom(own.Addr(), 0), err
}

func checkDecoyAddress(address netip.Addr, gateways []*pb.Gateway) error {
	if err := fleet.CheckDecoyAddress(address); err != nil {
		return err
	}
	// That it can be bound does not show this: a host may allow any address to be.
	if !isOwn(address) {
		return fmt.Errorf("a decoy cannot be at %s, which is not this host; give --decoy one of this host's addresses", address)
	}
	for _, gateway := range gateways {
		if !address.IsLoopback() || gateway.GetState() == api.NodeRevoked || gateway.GetAddress() == "" {
			continue
		}
		if at, err := netip.ParseAddrPort(gateway.GetAddress()); err != nil || !isOwn(at.Addr()) {
			return fmt.Errorf("a decoy cannot be at %s, since gateway %s at %s would look for it on its own host; give --decoy the address at which gateways reach this one",
				address, gateway.GetName(), gateway.GetAddress())
		}
	}
	return nil
}

func isOwn(address netip.Addr) bool {
	own, _ := net.InterfaceAddrs() // Then only loopback is.
	return address.IsLoopback() || slices.ContainsFunc(own, func(other net.Addr) bool {
		prefix, err := netip.ParsePrefix(other.String())
		return err == nil && prefix.Addr() == address
	})
}
