package gate

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestVethIsTheSameGate(t *testing.T) {
	g := newGate(t)
	namespace, err := g.Veth()
	must(t, err)
	if _, err := g.Veth(); !errors.Is(err, fs.ErrExist) {
		t.Errorf("a second veth got %v, want fs.ErrExist", err)
	}
	container := &guest{namespace: namespace}
	container.serveEcho(t)
	again, err := Open(g.path)
	must(t, err)
	conn := dial(t, again)
	send(t, conn, "hello")
	expect(t, conn, "hello")
	if _, err := container.dial("tcp4", 0, netip.AddrPortFrom(decoy, 80)); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("the guest's connection got %v, want it refused", err)
	}

	must(t, Destroy(g.path))
	if _, err := os.Lstat(namespace); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the guest's namespace is left: %v", err)
	}
}
