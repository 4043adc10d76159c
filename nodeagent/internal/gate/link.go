package gate

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// Everything in this file acts on the namespace of the calling thread.

// linkName must never change: gates outlive an upgrade.
const linkName = "guest0"

// Every link is private, so all use the same, locally administered, addresses.
var (
	// GuestMAC is the address that the VMM must give the guest's network card.
	GuestMAC = net.HardwareAddr{0x02, 0x62, 0x68, 0x00, 0x00, 0x02}
	gateMAC  = net.HardwareAddr{0x02, 0x62, 0x68, 0x00, 0x00, 0x01}
)

type setting struct{ key, value string }

var (
	// A new namespace inherits some of these from the host, so the kernel's defaults are spelled out too.
	ipv4Settings = []setting{
		{"ipv4/conf/all/forwarding", "0"},
		{"ipv4/conf/default/forwarding", "0"},
		{"ipv4/conf/all/arp_ignore", "0"},
		{"ipv4/conf/default/arp_ignore", "0"},
		// All namespaces share one neighbour table, which ARP from forged senders could fill.
		{"ipv4/conf/all/rp_filter", "1"},
		{"ipv4/conf/default/rp_filter", "1"},
		{"ipv4/conf/all/arp_accept", "0"},
		{"ipv4/conf/default/arp_accept", "0"},
		// A refusal that is held back turns into a time-out in the guest.
		{"ipv4/icmp_ratemask", "0"},
		// The kernel's maximum: data sent to a paused guest waits for a little over eight hours.
		{"ipv4/tcp_retries2", "255"},
		// What the guest can make the kernel keep: for each listener, and after a connection.
		{"core/somaxconn", "128"},
		// With a cookie, a guest could open connections without the SYNs that the firewall counts.
		{"ipv4/tcp_syncookies", "0"},
		{"ipv4/tcp_max_tw_buckets", "1024"},
	}
	ipv6Settings = []setting{
		{"ipv6/conf/all/disable_ipv6", "1"},
		{"ipv6/conf/default/disable_ipv6", "1"},
	}
	// A socket keeps its namespace alive for as long as it retransmits.
	farewellSettings = []setting{
		{"ipv4/tcp_retries2", "1"},
		{"ipv4/tcp_orphan_retries", "1"},
	}
)

func apply(settings []setting) error {
	for _, s := range settings {
		if err := os.WriteFile("/proc/sys/net/"+s.key, []byte(s.value), 0); err != nil {
			return err
		}
	}
	return nil
}

func tuneStack() error {
	// A kernel without IPv6 has nothing to turn off.
	if err := apply(ipv6Settings); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return apply(ipv4Settings)
}

func makeLink() error {
	if err := makeTap(); err != nil {
		return fmt.Errorf("cannot make the tap: %w", err)
	}
	return setUpLink()
}

func setUpLink() error {
	link, err := findLink()
	if err != nil {
		return err
	}
	if err := netlink.LinkSetHardwareAddr(link, gateMAC); err != nil {
		return fmt.Errorf("cannot set the link's hardware address: %w", err)
	}
	address := &net.IPNet{IP: guestproto.GateAddr.AsSlice(), Mask: net.CIDRMask(guestproto.PrefixBits, 32)}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: address}); err != nil {
		return fmt.Errorf("cannot set the link's address: %w", err)
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("cannot bring the link up: %w", err)
	}
	if err := claimAddresses(link); err != nil {
		return fmt.Errorf("cannot add the gate's routes: %w", err)
	}
	// A guest that is booting or paused answers no ARP, and would be declared unreachable.
	err = netlink.NeighAdd(&netlink.Neigh{
		LinkIndex:    link.Attrs().Index,
		State:        netlink.NUD_PERMANENT,
		IP:           guestproto.GuestAddr.AsSlice(),
		HardwareAddr: GuestMAC,
	})
	if err != nil {
		return fmt.Errorf("cannot add the guest as a neighbour: %w", err)
	}
	return nil
}

// claimAddresses makes every address but the guest's a local one. So a listener sees the address that
// the guest dialled, with no translation and no tracking of connections.
func claimAddresses(link netlink.Link) error {
	toGuest := netlink.Route{
		Type: unix.RTN_UNICAST, Scope: netlink.SCOPE_LINK, Src: guestproto.GateAddr.AsSlice(),
		Dst: &net.IPNet{IP: guestproto.GuestAddr.AsSlice(), Mask: net.CIDRMask(32, 32)},
	}
	theRest := netlink.Route{Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Dst: &net.IPNet{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}}
	for _, route := range []netlink.Route{toGuest, theRest} {
		route.Table, route.LinkIndex = unix.RT_TABLE_LOCAL, link.Attrs().Index
		if err := netlink.RouteAdd(&route); err != nil {
			return err
		}
	}
	return nil
}

func makeTap() error {
	// A child forked now would hold the tap until its exec, and make the VMM's attachment fail.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	tap, err := attachTap()
	if err != nil {
		return err
	}
	defer tap.Close()
	return os.NewSyscallError("TUNSETPERSIST", unix.IoctlSetInt(int(tap.Fd()), unix.TUNSETPERSIST, 1))
}

func attachTap() (*os.File, error) {
	const device = "/dev/net/tun"
	request, err := unix.NewIfreq(linkName)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	// Not os.Open: Go must not poll the descriptor before it is attached.
	fd, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w; run `modprobe tun`, or give the container that device", device, err)
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		_ = unix.Close(fd)
		if errors.Is(err, unix.EBUSY) {
			return nil, fmt.Errorf("the tap is already in use: %w", err)
		}
		return nil, os.NewSyscallError("TUNSETIFF", err)
	}
	return os.NewFile(uintptr(fd), linkName), nil
}

func findLink() (netlink.Link, error) {
	link, err := netlink.LinkByName(linkName)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil, fmt.Errorf("the namespace has no link %s: %w", linkName, fs.ErrNotExist)
	}
	return link, err
}

func checkLink() error {
	_, err := findLink()
	return err
}

// cutLink leaves nothing that could carry a frame, whoever still holds the namespace.
func cutLink() error {
	link, err := findLink()
	if err != nil {
		return err
	}
	if err := apply(farewellSettings); err != nil {
		return err
	}
	abortConnections(func(*netlink.Socket) bool { return true })
	if err := netlink.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("cannot delete the link: %w", err)
	}
	return nil
}

// abortConnections wakes whoever waits on the guest. On a kernel that cannot do this (it takes
// CONFIG_INET_DIAG_DESTROY), connections stay silent until their owners close them.
func abortConnections(chosen func(*netlink.Socket) bool) {
	sockets, _ := netlink.SocketDiagTCP(unix.AF_INET)
	for _, socket := range sockets {
		// One that is already closed has no inode. It expires, but before Linux 6.11 not if it is aborted.
		if id := socket.ID; socket.INode != 0 && chosen(socket) {
			_ = netlink.SocketDestroy(
				&net.TCPAddr{IP: id.Source, Port: int(id.SourcePort)},
				&net.TCPAddr{IP: id.Destination, Port: int(id.DestinationPort)},
			)
		}
	}
}
