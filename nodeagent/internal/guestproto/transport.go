package guestproto

import (
	"io"
	"math"
	"net"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"
)

// MuxConfig configures yamux for either side. It has no timeouts, since a pause may last any time.
func MuxConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	config.EnableKeepAlive = false
	config.StreamOpenTimeout = 0
	config.StreamCloseTimeout = 0
	config.ConnectionWriteTimeout = math.MaxInt64 // This one cannot be turned off.
	config.MaxStreamWindowSize = WindowBytes
	config.LogOutput = io.Discard
	return config
}

// DisableTimeouts keeps TCP from giving up on a frozen peer, as Go's default keep-alives would after
// minutes. It does what it can: a connection that is lost all the same is dialled again.
func DisableTimeouts(conn net.Conn) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return
	}
	_ = tcp.SetKeepAlive(false)
	retransmitForever(tcp)
}

// retransmitForever raises the 15 minutes for which Linux repeats unacknowledged data to 24 days, the
// most that can be asked.
func retransmitForever(conn *net.TCPConn) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, math.MaxInt32)
		})
	}
}
