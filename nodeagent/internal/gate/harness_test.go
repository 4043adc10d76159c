package gate

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// decoy stands for the rest of the world. It exists nowhere.
var decoy = netip.MustParseAddr("198.19.0.7")

const (
	vnetHeaderBytes = 10
	etherTypeOffset = vnetHeaderBytes + 12
	packetOffset    = etherTypeOffset + 2

	// patience only ends a test that would otherwise hang.
	patience = time.Minute
)

func newGate(t *testing.T) *Gate {
	t.Helper()
	testkit.NeedRoot(t)
	path := filepath.Join(t.TempDir(), "gates", "a")
	g, err := Create(path)
	must(t, err)
	t.Cleanup(func() { must(t, Destroy(path)) })
	return g
}

func attach(t *testing.T, g *Gate) *os.File {
	t.Helper()
	tap, err := g.Tap()
	must(t, err)
	t.Cleanup(func() { _ = tap.Close() })
	must(t, tap.SetReadDeadline(time.Now().Add(patience)))
	awaitCarrier(t, g)
	return tap
}

// newNamespace makes an empty network namespace.
func newNamespace(t *testing.T) string {
	t.Helper()
	testkit.NeedRoot(t)
	path := filepath.Join(t.TempDir(), "namespace")
	must(t, os.WriteFile(path, nil, 0o400))
	must(t, inNewNamespace(func() error { return unix.Mount(threadNamespace, path, "", unix.MS_BIND, "") }))
	t.Cleanup(func() { _ = unix.Unmount(path, unix.MNT_DETACH) })
	return path
}

// guest is a real network stack in a namespace of its own. The test plays the VMM, and carries
// frames between the guest's tap and the gate's.
type guest struct {
	namespace string
	tap       *os.File
	unplug    func()       // closes both taps, as the death of a VMM would
	deaf      atomic.Bool  // frames for the guest are lost
	lost      atomic.Int64 // how many
	delay     atomic.Int64 // nanoseconds for which each frame for the guest is held up
}

func boot(t *testing.T, gateTap *os.File) *guest {
	t.Helper()
	g := newGuest(t)
	g.plug(t, gateTap)
	return g
}

func newGuest(t *testing.T) *guest {
	t.Helper()
	g := &guest{namespace: newNamespace(t)}
	must(t, inNamespace(g.namespace, func() (err error) {
		if g.tap, err = attachTap(); err != nil {
			return err
		}
		return configureGuest()
	}))
	return g
}

func (g *guest) plug(t *testing.T, gateTap *os.File) {
	var relays sync.WaitGroup
	relays.Go(func() { relay(gateTap, g.tap, func() bool { return true }) })
	relays.Go(func() {
		relay(g.tap, gateTap, func() bool {
			time.Sleep(time.Duration(g.delay.Load()))
			deaf := g.deaf.Load()
			if deaf {
				g.lost.Add(1)
			}
			return !deaf
		})
	})
	g.unplug = func() {
		_, _ = g.tap.Close(), gateTap.Close()
		relays.Wait()
	}
	t.Cleanup(func() {
		g.unplug()
		must(t, Destroy(g.namespace))
	})
}

func configureGuest() error {
	link, err := findLink()
	if err != nil {
		return err
	}
	address := &net.IPNet{IP: guestproto.GuestAddr.AsSlice(), Mask: net.CIDRMask(guestproto.PrefixBits, 32)}
	if err := netlink.LinkSetHardwareAddr(link, GuestMAC); err != nil {
		return err
	}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: address}); err != nil {
		return err
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return err
	}
	return netlink.RouteAdd(&netlink.Route{Gw: guestproto.GateAddr.AsSlice()})
}

func relay(to, from *os.File, deliver func() bool) {
	frame := make([]byte, 1<<16)
	for {
		n, err := from.Read(frame)
		if err != nil {
			return
		}
		if deliver() {
			_, _ = to.Write(frame[:n])
		}
	}
}

func (g *guest) dial(network string, fromPort int, to netip.AddrPort) (conn net.Conn, err error) {
	dialer := net.Dialer{Timeout: patience}
	if fromPort != 0 {
		dialer.LocalAddr = &net.TCPAddr{Port: fromPort}
	}
	err = inNamespace(g.namespace, func() error {
		conn, err = dialer.Dial(network, to.String())
		return err
	})
	return conn, err
}

// serveEcho starts the guest's service.
func (g *guest) serveEcho(t *testing.T) {
	t.Helper()
	listener := listenIn(t, g.namespace, netip.AddrPortFrom(guestproto.GuestAddr, guestproto.Port))
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
}

func listenIn(t *testing.T, namespace string, address netip.AddrPort) (listener net.Listener) {
	t.Helper()
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	must(t, inNamespace(namespace, func() (err error) {
		listener, err = config.Listen(context.Background(), "tcp4", address.String())
		return err
	}))
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func dial(t *testing.T, g *Gate) net.Conn {
	t.Helper()
	conn, err := g.Dial(t.Context(), guestproto.Port)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	return conn
}

func send(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	must(t, err)
}

func expect(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(conn, got); string(got) != want {
		t.Fatalf("read %.40q (%v), want %.40q", got, err, want)
	}
}

// inject hands the gate one frame, as if from the guest.
func inject(t *testing.T, tap *os.File, etherType uint16, packet []byte) {
	t.Helper()
	frame := append(append(make([]byte, vnetHeaderBytes), gateMAC...), GuestMAC...)
	_, err := tap.Write(append(binary.BigEndian.AppendUint16(frame, etherType), packet...))
	must(t, err)
}

// capture returns the next packet that the gate sends.
func capture(t *testing.T, tap *os.File) (etherType uint16, packet []byte) {
	t.Helper()
	frame := make([]byte, 1<<16)
	n, err := tap.Read(frame)
	must(t, err)
	return binary.BigEndian.Uint16(frame[etherTypeOffset:]), frame[packetOffset:n]
}

func readSetting(t *testing.T, g *Gate, path string) (text string) {
	t.Helper()
	must(t, g.inside(func() error {
		data, err := os.ReadFile(path)
		text = strings.TrimSpace(string(data))
		return err
	}))
	return text
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// awaitCarrier waits until the kernel has noticed the attachment. Before that it drops what it sends.
func awaitCarrier(t *testing.T, g *Gate) {
	t.Helper()
	testkit.Eventually(t, func() error {
		return g.inside(func() error {
			link, err := findLink()
			if err == nil && link.Attrs().OperState != netlink.OperUp {
				err = fmt.Errorf("the link is %s", link.Attrs().OperState)
			}
			return err
		})
	})
}
