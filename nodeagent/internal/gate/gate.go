// Package gate makes the network namespace at the far end of a guest's link.
//
// The namespace has one interface, a tap or a veth, so there is nothing to route to, whatever frames
// the guest forges. The node agent dials the guest from inside it. Every address that the guest may
// try is the gate's own, so it reaches the agent's listeners in there, and is refused everywhere else.
//
// A gate lives in the kernel, held by a bind mount, and outlives the process that made it. Its path
// is its identity, so a path must not be used for a second guest.
package gate

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Gate is a handle on a gate, and safe for concurrent use. It holds no descriptor between calls, so
// one that is forgotten cannot keep a destroyed namespace alive.
type Gate struct {
	path   string
	closed atomic.Bool
}

// Create makes a gate at path, which must not exist. A failure leaves nothing behind.
func Create(path string) (*Gate, error) {
	if err := create(path); err != nil {
		if errors.Is(err, fs.ErrPermission) {
			err = fmt.Errorf("%w; run as root", err)
		}
		return nil, fmt.Errorf("cannot create gate %s: %w", path, err)
	}
	return &Gate{path: path}, nil
}

func create(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := unix.Mknod(path, unix.S_IFREG|0o400, 0); err != nil {
		return err
	}
	err := inNewNamespace(func() error {
		for _, step := range []func() error{tuneStack, installFirewall, makeLink} {
			if err := step(); err != nil {
				return err
			}
		}
		// The mount comes last: until then a crash frees the namespace, and after it the gate is whole.
		return mountNamespace(path)
	})
	if err != nil {
		return errors.Join(err, destroy(path))
	}
	return nil
}

// Open returns a handle on the gate at path. If there is none, or it was never finished, the error
// satisfies errors.Is(err, fs.ErrNotExist).
func Open(path string) (*Gate, error) {
	if err := inNamespace(path, checkLink); err != nil {
		return nil, fmt.Errorf("cannot open gate %s: %w", path, err)
	}
	return &Gate{path: path}, nil
}

// Destroy removes the gate at path, whole or half-made, and breaks the connections that were dialled
// through it. A gate that does not exist is no error.
func Destroy(path string) error {
	if err := errors.Join(destroy(path), destroy(guestSide(path))); err != nil {
		return fmt.Errorf("cannot destroy gate %s: %w", path, err)
	}
	return nil
}

func destroy(path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() || info.Size() > 0 {
		return errors.New("it is some other kind of file")
	}
	if err := inNamespace(path, cutLink); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// EINVAL means that nothing is mounted there.
	err = unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, fs.ErrNotExist) {
		return os.NewSyscallError("umount", err)
	}
	// This also drops the copies of the mount that other mount namespaces have inherited.
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Tap attaches to the guest's end of the link, for the VMM. Each read or write is one Ethernet
// frame behind a virtio-net header. There can be one attachment at a time, and the caller closes it.
func (g *Gate) Tap() (*os.File, error) {
	var tap *os.File
	err := g.inside(func() (err error) {
		// Attaching to a name that does not exist would make a new tap.
		if err := checkLink(); err != nil {
			return err
		}
		tap, err = attachTap()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("cannot attach to gate %s: %w", g.path, err)
	}
	return tap, nil
}

// Close ends the use of the handle. The gate, its connections and the attached tap stay.
func (g *Gate) Close() error {
	g.closed.Store(true)
	return nil
}

func (g *Gate) inside(work func() error) error {
	if g.closed.Load() {
		return net.ErrClosed
	}
	return inNamespace(g.path, work)
}
