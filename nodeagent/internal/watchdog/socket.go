package watchdog

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/unixsock"
)

// maxSocketPath is the size of sun_path, less the closing NUL.
const maxSocketPath = len(unix.RawSockaddrUnix{}.Path) - 1

// socket is a listener together with the lock that makes it the only one at its path.
type socket struct {
	net.Listener
	lock *os.File
}

func listen(path string) (*socket, error) {
	if path == "" || len(path) > maxSocketPath {
		return nil, fmt.Errorf("the path must be 1 to %d bytes long, not %d", maxSocketPath, len(path))
	}
	if err := makePrivateDir(filepath.Dir(path)); err != nil {
		return nil, err
	}
	lock, err := takeLock(path + ".lock")
	if err != nil {
		return nil, err
	}
	s := &socket{lock: lock}
	if s.Listener, err = unixsock.Listen(path); err != nil {
		s.unlock()
		return nil, err
	}
	return s, nil
}

// makePrivateDir refuses a directory in which another user could put a false watchdog.
func makePrivateDir(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if owner := info.Sys().(*syscall.Stat_t).Uid; int(owner) != os.Geteuid() || info.Mode().Perm()&0o022 != 0 {
		return fmt.Errorf("other users can write to %s; use a directory that belongs to root, with mode 0700", dir)
	}
	return nil
}

// takeLock tells a live watchdog, even a hung one, from the remains of a dead one.
func takeLock(path string) (*os.File, error) {
	const running = "another watchdog is running there; stop it first, or use another socket"
	lock, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	// A watchdog that was just leaving has removed the file, and a lock on that excludes nobody.
	if errors.Is(err, unix.EWOULDBLOCK) || err == nil && !isAt(lock, path) {
		err = errors.New(running)
	}
	if err != nil {
		_ = lock.Close()
		return nil, err
	}
	return lock, nil
}

func isAt(file *os.File, path string) bool {
	held, err := file.Stat()
	if err != nil {
		return false
	}
	named, err := os.Lstat(path)
	return err == nil && os.SameFile(held, named)
}

func (s *socket) unlock() {
	_ = os.Remove(s.lock.Name())
	_ = s.lock.Close()
}

// fromOwnUser does not rely on the socket's mode, which is set only after it has begun to listen.
func fromOwnUser(conn net.Conn) (own bool) {
	control(conn, func(fd int) {
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		own = err == nil && int(peer.Uid) == os.Geteuid()
	})
	return own
}

// hungUp spots a request that its sender gave up on, which must not overwrite a newer one.
func hungUp(conn net.Conn) (gone bool) {
	control(conn, func(fd int) {
		state := []unix.PollFd{{Fd: int32(fd)}}
		_, _ = unix.Poll(state, 0)
		gone = state[0].Revents&unix.POLLHUP != 0
	})
	return gone
}

// control calls use with the connection's descriptor, unless it is closed.
func control(conn net.Conn, use func(fd int)) {
	if raw, err := conn.(*net.UnixConn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}

// RemoveStale removes what a watchdog that was killed has left at path. A live one is left alone.
func RemoveStale(path string) {
	if s, err := listen(path); err == nil {
		_ = s.Close() // This unlinks the socket.
		s.unlock()
	}
}
