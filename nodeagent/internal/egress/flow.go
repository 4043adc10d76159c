package egress

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/rawtcp"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
)

// copyBytes is one TLS record.
const copyBytes = 16 << 10

var errUnwanted = errors.New("the other end takes no more")

// flow is one of the guest's connections, and its tunnel.
type flow struct {
	grant    grant
	guest    *net.TCPConn
	observer Observer
	// Once ctx has ended, no write begins.
	ctx    context.Context
	cancel context.CancelFunc
	// tunnel is nil until a gateway has answered.
	tunnel atomic.Pointer[tunnel.Conn]

	mu      sync.Mutex
	gateway *net.TCPConn
}

// setGateway drops the connection to any gateway that was tried before.
func (f *flow) setGateway(conn *net.TCPConn) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.gateway != nil {
		reset(f.gateway)
	}
	f.gateway = conn
}

// cut resets both connections, so that neither end takes what it got for all that there was.
func (f *flow) cut() {
	f.cancel()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.gateway != nil {
		reset(f.gateway)
	}
	reset(f.guest)
}

// carry returns when both directions have ended, and closes both connections. It calls received
// when the direction to the guest has ended.
func (f *flow) carry(far net.Conn, received func()) {
	var up sync.WaitGroup
	up.Go(func() {
		// A destination may stop reading and still answer.
		if err := f.copy(far, f.guest); err != nil && !errors.Is(err, errUnwanted) {
			f.cut()
		}
	})
	if f.copy(f.guest, far) != nil {
		f.cut()
	}
	received()
	up.Wait()

	// What the kernel still holds for a peer that does not read must count against the session's limit.
	for pause := time.Millisecond; unsent(f.guest) || unsent(f.gateway); pause = min(2*pause, time.Second) {
		select {
		case <-time.After(pause):
		case <-f.ctx.Done():
			f.cut()
		}
	}
	_, _ = f.guest.Close(), f.gateway.Close()
}

func (f *flow) copy(to, from net.Conn) error {
	reader, writer, buffer := rawtcp.Wrap(from), rawtcp.Wrap(to), make([]byte, copyBytes)
	for {
		n, err := reader.Read(buffer)
		if n > 0 && from == f.guest {
			f.observer.Sending(n)
		}
		if f.ctx.Err() != nil {
			return f.ctx.Err()
		}
		if n > 0 {
			if _, err := writer.Write(buffer[:n]); err != nil {
				return errUnwanted
			}
		}
		if errors.Is(err, io.EOF) {
			if to.(interface{ CloseWrite() error }).CloseWrite() != nil && to != f.guest {
				// TLS gives up on saying so if the gateway is slow to read.
				_ = f.gateway.CloseWrite()
			}
			return nil
		} else if err != nil {
			return err
		}
	}
}

// reset discards what is unsent, and waits for no peer.
func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// unsent reports whether a connection is still trying to deliver something.
func unsent(conn *net.TCPConn) (some bool) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			some = err == nil && info.State != unix.BPF_TCP_CLOSE && (info.Unacked > 0 || info.Notsent_bytes > 0)
		})
	}
	return some
}
