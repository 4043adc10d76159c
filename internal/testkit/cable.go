package testkit

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// Cable passes connections from a loopback port of its own to a server, and simulates that server's faults.
type Cable struct {
	// Addr stands in for the server's address.
	Addr string
	// Cut closes every connection and refuses new ones, as a dead server's host does.
	Cut func()

	accepted atomic.Int64
	mu       sync.Mutex
	// flowing is closed unless the cable hangs.
	flowing chan struct{}
}

// NewCable returns a cable to the server at addr, which lasts as long as the test.
func NewCable(t testing.TB, addr string) *Cable {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	c := &Cable{Addr: listener.Addr().String(), flowing: make(chan struct{})}
	close(c.flowing)
	var running sync.WaitGroup
	c.Cut = func() {
		_ = listener.Close()
		cancel()
		running.Wait()
	}
	t.Cleanup(c.Cut)
	running.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			c.accepted.Add(1)
			running.Go(func() { c.carry(ctx, near, addr) })
		}
	})
	return c
}

// Accepted counts the connections so far.
func (c *Cable) Accepted() int { return int(c.accepted.Load()) }

// Hang holds back every byte until heal is called, and still accepts connections, as a stopped process does.
func (c *Cable) Hang() (heal func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	flowing := make(chan struct{})
	c.flowing = flowing
	return func() { close(flowing) }
}

func (c *Cable) carry(ctx context.Context, near net.Conn, addr string) {
	defer near.Close()
	far, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer far.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pump := func(to, from net.Conn) {
		defer cancel()
		for buffer := make([]byte, 32<<10); ; {
			n, readErr := from.Read(buffer)
			if !c.awaitFlow(ctx) {
				return
			}
			if _, err := to.Write(buffer[:n]); err != nil || readErr != nil {
				return
			}
		}
	}
	go pump(near, far)
	go pump(far, near)
	<-ctx.Done()
}

func (c *Cable) awaitFlow(ctx context.Context) bool {
	c.mu.Lock()
	flowing := c.flowing
	c.mu.Unlock()
	select {
	case <-flowing:
		return true
	case <-ctx.Done():
		return false
	}
}
