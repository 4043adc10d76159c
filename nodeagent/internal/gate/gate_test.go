package gate

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func TestGateHasOneLinkAndNoWayOut(t *testing.T) {
	g := newGate(t)
	attach(t, g)
	must(t, g.inside(func() error {
		links, err := netlink.LinkList()
		for _, link := range links {
			if attrs := link.Attrs(); (attrs.Flags&net.FlagUp != 0) != (attrs.Name == linkName) {
				t.Errorf("link %s has flags %s", attrs.Name, attrs.Flags)
			}
		}
		addresses, addressErr := netlink.AddrList(nil, netlink.FAMILY_ALL)
		if len(addresses) != 1 || addresses[0].IPNet.String() != "198.18.0.1/30" {
			t.Errorf("got addresses %v, want only the gate's", addresses)
		}
		if routes, err := netlink.RouteGet(decoy.AsSlice()); len(routes) != 1 || routes[0].Type != unix.RTN_LOCAL {
			t.Errorf("got routes %v (%v) to the decoy, want it to end here", routes, err)
		}
		return errors.Join(err, addressErr)
	}))
}

func TestGateOutlivesItsHandleAndItsVMM(t *testing.T) {
	g := newGate(t)
	tap := attach(t, g)
	if _, err := g.Tap(); !errors.Is(err, unix.EBUSY) {
		t.Errorf("a second attachment got %v, want EBUSY", err)
	}
	must(t, errors.Join(tap.Close(), g.Close()))
	if _, err := g.Tap(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("a closed handle got %v, want net.ErrClosed", err)
	}
	if _, err := Create(g.path); !errors.Is(err, fs.ErrExist) {
		t.Errorf("creating it again got %v, want fs.ErrExist", err)
	}

	again, err := Open(g.path)
	must(t, err)
	boot(t, attach(t, again)).serveEcho(t)
	conn := dial(t, again)
	send(t, conn, "hello")
	expect(t, conn, "hello")
}

func TestHalfMadeGates(t *testing.T) {
	bare := filepath.Join(t.TempDir(), "bare")
	must(t, os.WriteFile(bare, nil, 0o400))
	for name, path := range map[string]string{
		"nothing":          filepath.Join(t.TempDir(), "no", "such"),
		"only the file":    bare,
		"the link was cut": newNamespace(t),
	} {
		if _, err := Open(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s: Open got %v, want fs.ErrNotExist", name, err)
		}
		must(t, errors.Join(Destroy(path), Destroy(path)))
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s: the path remains: %v", name, err)
		}
	}
}

func TestDestroyLeavesOtherFilesAlone(t *testing.T) {
	g := newGate(t)
	dir := t.TempDir()
	notes, link := filepath.Join(dir, "notes"), filepath.Join(dir, "link")
	must(t, errors.Join(os.WriteFile(notes, []byte("keep"), 0o600), os.Symlink(g.path, link)))
	for _, path := range []string{notes, link, dir} {
		if err := Destroy(path); err == nil {
			t.Errorf("%s was destroyed", path)
		}
	}
	_, err := Open(g.path)
	must(t, err)
}

func TestDestroyFreesTheNamespace(t *testing.T) {
	g := newGate(t)
	guest := boot(t, attach(t, g))
	guest.serveEcho(t)
	waiting, abandoned := dial(t, g), dial(t, g)
	guest.deaf.Store(true)
	send(t, waiting, "never acknowledged")
	send(t, abandoned, "nor this")
	must(t, abandoned.Close())

	// The two ends of a veth vanish together, and so show when a namespace is really gone.
	observer := newNamespace(t)
	must(t, inNamespace(observer, func() error {
		peer, err := os.Open(g.path)
		if err != nil {
			return err
		}
		defer peer.Close()
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.PeerName, veth.PeerNamespace = "canary", "canary1", netlink.NsFd(peer.Fd())
		return netlink.LinkAdd(veth)
	}))

	must(t, Destroy(g.path))
	if _, err := waiting.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("an open connection got %v, want it broken", err)
	}
	if _, err := g.Dial(t.Context(), guestproto.Port); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("Dial got %v, want fs.ErrNotExist", err)
	}
	must(t, waiting.Close())
	guest.unplug()
	testkit.Eventually(t, func() error {
		return inNamespace(observer, func() error {
			if _, err := netlink.LinkByName("canary"); !errors.As(err, new(netlink.LinkNotFoundError)) {
				return errors.Join(errors.New("the namespace still exists"), err)
			}
			return nil
		})
	})
}

func TestNoThreadStaysInAGate(t *testing.T) {
	g := newGate(t)
	home, err := os.Readlink(threadNamespace)
	must(t, err)
	var visitors sync.WaitGroup
	for range 8 {
		visitors.Go(func() {
			for range 50 {
				_ = g.inside(func() error {
					main, _ := os.Readlink("/proc/self/ns/net")
					if own, _ := os.Readlink(threadNamespace); main != home || own == home {
						t.Errorf("the visitor is in %s and the main thread in %s; home is %s", own, main, home)
					}
					return errors.New("a failure must bring the thread back too")
				})
			}
		})
	}
	visitors.Wait()

	var gate unix.Stat_t
	must(t, unix.Stat(g.path, &gate))
	threads, _ := filepath.Glob("/proc/self/task/*/ns/net")
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	for _, path := range append(threads, descriptors...) {
		target, _ := os.Readlink(path)
		if target == g.path || strings.Contains(target, fmt.Sprintf("net:[%d]", gate.Ino)) {
			t.Errorf("%s holds the gate", path)
		}
	}
}
