package proxy

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"
)

// A socket is a TCP connection to a node or an origin, below any TLS, whose Close would wait for the peer.
type socket struct {
	net.Conn
	// link is nil until a tunnel is admitted.
	link atomic.Pointer[link]
	// release, if set, is called once the socket is closed.
	release func()
	closing sync.Once
}

func (s *socket) Write(p []byte) (int, error) {
	if l := s.link.Load(); l != nil {
		if why := l.stopped(); why != nil {
			s.abort()
			return 0, why
		}
	}
	return s.Conn.Write(p)
}

// Close interrupts any write, and returns only when that has ended, even if another call came first.
func (s *socket) Close() (err error) {
	s.closing.Do(func() {
		err = s.Conn.Close()
		if l := s.link.Load(); l != nil {
			l.forget(s)
		}
		if s.release != nil {
			s.release()
		}
	})
	return err
}

// CloseWrite ends one direction.
func (s *socket) CloseWrite() error { return closeWrite(s.bare()) }

// bare looks through a listener's own wrapper.
func (s *socket) bare() net.Conn {
	if wrapper, ok := s.Conn.(interface{ NetConn() net.Conn }); ok {
		return wrapper.NetConn()
	}
	return s.Conn
}

// discardOnClose makes Close reset the connection, and drop what the kernel has yet to send.
func (s *socket) discardOnClose() {
	if tcp, ok := s.bare().(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0) // It fails only if the socket is closed already.
	}
}

func (s *socket) abort() {
	s.discardOnClose()
	_ = s.Close()
}

func closeWrite(conn any) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}
