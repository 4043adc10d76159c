package microvm

import (
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"
)

const (
	// consoleBytes is how much of a guest's latest output is kept.
	consoleBytes = 16 << 10
	// After consoleBurstBytes, reads are consolePause apart, so a chatty guest slows itself down
	// instead of using the node agent's CPU.
	consoleBurstBytes = 64 << 10
	consolePause      = 10 * time.Millisecond
	// consoleDrainTimeout bounds the wait for the last output of a VMM that has gone.
	consoleDrainTimeout = time.Second
)

// A console keeps the end of what a guest printed.
type console struct {
	conn net.Conn
	eof  chan struct{}

	mu     sync.Mutex
	latest []byte
}

// atConsoleSocket names the socket through a descriptor, as its path may be too long for an address.
func atConsoleSocket(runDir string, use func(*net.UnixAddr) error) error {
	dir, err := os.Open(runDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(&net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/console", dir.Fd())})
}

func listenConsole(runDir string) (file *os.File, err error) {
	err = atConsoleSocket(runDir, func(addr *net.UnixAddr) error {
		listener, err := net.ListenUnix(addr.Net, addr)
		if err != nil {
			return err
		}
		defer listener.Close()
		listener.SetUnlinkOnClose(false)
		file, err = listener.File()
		return err
	})
	return file, err
}

// connectConsole does not wait for QEMU, which may be frozen or not yet started.
func connectConsole(runDir string) (*console, error) {
	c := &console{eof: make(chan struct{})}
	err := atConsoleSocket(runDir, func(addr *net.UnixAddr) (err error) {
		c.conn, err = net.DialUnix(addr.Net, nil, addr)
		return err
	})
	if err != nil {
		return nil, err
	}
	go c.follow()
	return c, nil
}

func (c *console) follow() {
	defer close(c.eof)
	chunk := make([]byte, 4096)
	for total := 0; ; {
		n, err := c.conn.Read(chunk)
		c.keep(chunk[:n])
		if err != nil {
			return
		}
		if total += n; total > consoleBurstBytes {
			time.Sleep(consolePause)
		}
	}
}

func (c *console) keep(output []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.latest = append(c.latest, output...)
	c.latest = c.latest[max(0, len(c.latest)-consoleBytes):]
}

func (c *console) drain() {
	select {
	case <-c.eof:
	case <-time.After(consoleDrainTimeout):
	}
}

func (c *console) tail() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.latest)
}
