package gate

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// guestLinkName is what the guest calls its end.
const guestLinkName = "eth0"

// guestSide is where the namespace of a veth's other end is mounted.
func guestSide(path string) string { return path + ".guest" }

// Veth is Tap for a runtime that takes a network namespace. It replaces the tap with a veth, and
// returns the path of a new namespace that holds nothing but the other end, set up as the guest's.
// It can be called once. Destroy removes that namespace too, even if Veth failed.
func (g *Gate) Veth() (string, error) {
	if err := g.makeVeth(guestSide(g.path)); err != nil {
		return "", fmt.Errorf("cannot give gate %s a veth: %w", g.path, err)
	}
	return guestSide(g.path), nil
}

func (g *Gate) makeVeth(path string) error {
	if err := g.inside(checkLink); err != nil {
		return err
	}
	if err := unix.Mknod(path, unix.S_IFREG|0o400, 0); err != nil {
		return err
	}
	err := inNewNamespace(func() error {
		// The gate speaks only IPv4. The loopback interface, which exists already, keeps both.
		if err := apply([]setting{{"ipv6/conf/default/disable_ipv6", "1"}}); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return mountNamespace(path)
	})
	if err != nil {
		return err
	}
	far, err := os.Open(path)
	if err != nil {
		return err
	}
	defer far.Close()
	if err := g.inside(func() error { return replaceTap(far) }); err != nil {
		return err
	}
	return inNamespace(path, setUpGuestSide)
}

func replaceTap(far *os.File) error {
	tap, err := findLink()
	if err != nil {
		return err
	}
	if err := netlink.LinkDel(tap); err != nil {
		return fmt.Errorf("cannot delete the tap: %w", err)
	}
	attributes := netlink.NewLinkAttrs()
	attributes.Name = linkName
	veth := netlink.NewVeth(attributes)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = guestLinkName, GuestMAC, netlink.NsFd(far.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("%w; it needs the module veth", err)
	}
	return setUpLink()
}

func setUpGuestSide() error {
	loopback, loopbackErr := netlink.LinkByName("lo")
	link, err := netlink.LinkByName(guestLinkName)
	if err := errors.Join(loopbackErr, err); err != nil {
		return err
	}
	address := &net.IPNet{IP: guestproto.GuestAddr.AsSlice(), Mask: net.CIDRMask(guestproto.PrefixBits, 32)}
	return errors.Join(
		netlink.LinkSetUp(loopback),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: address}),
		netlink.LinkSetUp(link),
		netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: guestproto.GateAddr.AsSlice()}),
	)
}
