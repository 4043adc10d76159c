// Package rawtcp reads and writes TCP sockets without telling Go's scheduler of each system call.
//
// Go's sockets never block, yet each call on one wakes the runtime's monitor thread, which then polls every few
// microseconds and moves work between threads. For a relay of small messages that is up to a tenth of its CPU time.
// Waiting, deadlines and Close are still the runtime's.
package rawtcp

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"
)

// maxCallBytes keeps each call short, since the runtime cannot interrupt one.
const maxCallBytes = 64 << 10

// ErrNothingYet is temporary, so a TLS connection outlives it.
var ErrNothingYet error = syscall.EAGAIN

// Conn behaves as its *net.TCPConn does.
type Conn struct {
	*net.TCPConn
	raw     syscall.RawConn
	polling bool
}

// Wrap returns conn itself unless it is a *net.TCPConn.
func Wrap(conn net.Conn) net.Conn {
	if tcp, ok := conn.(*net.TCPConn); ok {
		if raw, err := tcp.SyscallConn(); err == nil {
			return &Conn{TCPConn: tcp, raw: raw}
		}
	}
	return conn
}

// SetPolling makes Read return [ErrNothingYet] in place of waiting. No Read may be in progress.
func (c *Conn) SetPolling(on bool) { c.polling = on }

func (c *Conn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return c.TCPConn.Read(p)
	}
	var got outcome
	err := c.raw.Read(func(fd uintptr) bool {
		got.bytes, got.errno = transfer(syscall.SYS_READ, fd, p)
		return got.errno != syscall.EAGAIN || c.polling
	})
	if err == nil && got.errno == syscall.EAGAIN {
		return 0, ErrNothingYet
	}
	if err == nil && got == (outcome{}) {
		return 0, io.EOF
	}
	return got.bytes, c.explain("read", err, got.errno)
}

func (c *Conn) Write(p []byte) (int, error) {
	var sent outcome
	err := c.raw.Write(func(fd uintptr) bool {
		for sent.errno = 0; sent.bytes < len(p) && sent.errno == 0; {
			var n int
			n, sent.errno = transfer(syscall.SYS_WRITE, fd, p[sent.bytes:])
			sent.bytes += n
		}
		return sent.errno != syscall.EAGAIN
	})
	return sent.bytes, c.explain("write", err, sent.errno)
}

type outcome struct {
	bytes int
	errno syscall.Errno
}

// transfer needs at least one byte in p.
func transfer(call, fd uintptr, p []byte) (int, syscall.Errno) {
	for {
		n, _, errno := syscall.RawSyscall(call, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(min(len(p), maxCallBytes)))
		switch errno {
		case 0:
			return int(n), 0
		case syscall.EINTR:
		default:
			return 0, errno
		}
	}
}

// explain gives an error the form that package net would, since net/http tells errors apart by it.
func (c *Conn) explain(op string, waiting error, errno syscall.Errno) error {
	if failure, ok := errors.AsType[*net.OpError](waiting); ok {
		failure.Op = op
	}
	if waiting != nil || errno == 0 {
		return waiting
	}
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: os.NewSyscallError(op, errno)}
}
