package chaos

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os/exec"
	"runtime"
	"slices"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// port is where each machine's daemon listens.
const port = 7420

// hubAddr is the test's own address, in a range that is set aside for documentation.
var hubAddr = netip.MustParseAddr("192.0.2.1")

// network is a bridge in the test's own namespace. No namespace on it has a route to anywhere else.
// The test's clients are never cut off, so they go on asking servers that ought not to answer.
type network struct {
	t        *testing.T
	bridge   *netlink.Bridge
	machines []*machine
}

// machine is a network namespace with one link to the bridge.
type machine struct {
	name     string
	ip       netip.Addr
	ns       netns.NsHandle
	links    *netlink.Handle
	firewall *nftables.Conn
	input    *nftables.Chain
}

func (m *machine) String() string { return m.name }

func (m *machine) addr() string { return netip.AddrPortFrom(m.ip, port).String() }

func newNetwork(t *testing.T) *network {
	if routes := must(netlink.RouteList(nil, netlink.FAMILY_ALL)); len(routes) > 0 {
		t.Fatalf("this namespace has the routes %v, so it is not the test's own; call isolated first", routes)
	}
	n := &network{t: t, bridge: &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs()}}
	// Otherwise the bridge takes the lowest address of its ports, and changes it as machines are added.
	n.bridge.Name, n.bridge.HardwareAddr = "hub", net.HardwareAddr{2, 0, 0, 0, 0, 1}
	check(t, netlink.LinkAdd(n.bridge))
	n.bringUp(must(netlink.NewHandle(unix.NETLINK_ROUTE)), n.bridge.Name, hubAddr)
	return n
}

func (n *network) bringUp(links *netlink.Handle, name string, ip netip.Addr) {
	link := must(links.LinkByName(name))
	check(n.t, links.AddrAdd(link, must(netlink.ParseAddr(ip.String()+"/24"))))
	check(n.t, links.LinkSetUp(link))
	check(n.t, links.LinkSetUp(must(links.LinkByName("lo"))))
}

func (n *network) addMachine(name string) *machine {
	m := &machine{name: name, ip: hubAddr.Next()}
	if len(n.machines) > 0 {
		m.ip = n.machines[len(n.machines)-1].ip.Next()
	}
	n.machines = append(n.machines, m)
	check(n.t, visiting(func() (err error) {
		m.ns, err = netns.New()
		return err
	}))

	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.MasterIndex, veth.PeerName, veth.PeerNamespace = name, n.bridge.Index, "eth0", netlink.NsFd(m.ns)
	check(n.t, netlink.LinkAdd(veth))
	check(n.t, netlink.LinkSetUp(veth))
	m.links = must(netlink.NewHandleAt(m.ns, unix.NETLINK_ROUTE))
	n.bringUp(m.links, veth.PeerName, m.ip)

	m.firewall = must(nftables.New(nftables.WithNetNSFd(int(m.ns)), nftables.AsLasting()))
	m.input = m.firewall.AddChain(&nftables.Chain{
		Name: "input", Table: m.firewall.AddTable(&nftables.Table{Name: "cuts", Family: nftables.TableFamilyIPv4}),
		Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter,
	})
	check(n.t, m.firewall.Flush())
	return m
}

// visiting runs work, which may enter another network namespace, and then comes back.
func visiting(work func() error) error {
	runtime.LockOSThread()
	home := must(netns.Get())
	defer home.Close()
	err := work()
	if err := netns.Set(home); err != nil {
		panic(err)
	}
	runtime.UnlockOSThread()
	return err
}

func (m *machine) start(cmd *exec.Cmd) error {
	return visiting(func() error {
		if err := netns.Set(m.ns); err != nil {
			return err
		}
		return cmd.Start()
	})
}

// dropPackets loses all that one machine sends to another. It acts where they arrive, so that the
// sender gets silence and not an error.
func (n *network) dropPackets(from, to *machine, only ...expr.Any) {
	const sourceOffset = 12
	rule := slices.Concat(field(expr.PayloadBaseNetworkHeader, sourceOffset, from.ip.AsSlice()), only, []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}})
	to.firewall.AddRule(&nftables.Rule{Table: to.input.Table, Chain: to.input, Exprs: rule})
	check(n.t, to.firewall.Flush())
}

// dropCalls is one-way for whole connections, as a wrong firewall rule is: calls in the other
// direction still get their answers.
func (n *network) dropCalls(from, to *machine) {
	const destinationPortOffset = 2
	n.dropPackets(from, to, field(expr.PayloadBaseTransportHeader, destinationPortOffset, binary.BigEndian.AppendUint16(nil, port))...)
}

func field(header expr.PayloadBase, offset uint32, value []byte) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: unix.NFT_REG_1, Base: header, Offset: offset, Len: uint32(len(value))},
		&expr.Cmp{Op: expr.CmpOpEq, Register: unix.NFT_REG_1, Data: value},
	}
}

// cut parts one machine from others, in both directions.
func (n *network) cut(one *machine, others ...*machine) {
	for _, other := range without(others, one) {
		n.dropPackets(one, other)
		n.dropPackets(other, one)
	}
}

func (n *network) cutOff(m *machine) { n.cut(m, n.machines...) }

func (n *network) reconnect() {
	for _, m := range n.machines {
		m.firewall.FlushChain(m.input)
		check(n.t, m.firewall.Flush())
	}
}

func without[T comparable](all []T, unwanted ...T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(one T) bool { return slices.Contains(unwanted, one) })
}
