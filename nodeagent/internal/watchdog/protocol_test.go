package watchdog

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

func listenAt(t *testing.T) (path string, listener net.Listener) {
	path = socketPath(t)
	socket, err := listen(path)
	must(t, err)
	t.Cleanup(func() {
		_ = socket.Close()
		socket.unlock()
	})
	return path, socket
}

// serveOneGroup returns a function that waits for a freeze begun after it was called.
func serveOneGroup(t *testing.T, listener net.Listener) (awaitFreeze func()) {
	freezes := make(chan struct{})
	groups := scripted{"a": func(context.Context) error {
		select {
		case freezes <- struct{}{}:
		default:
		}
		return nil
	}}
	background(t, func(ctx context.Context) error { return serve(ctx, listener, groups, zerolog.Nop()) })
	return func() {
		t.Helper()
		select {
		case <-freezes:
		case <-time.After(time.Minute):
			t.Fatal("the watchdog is not freezing")
		}
	}
}

func connect(t *testing.T, path string) *channel {
	conn, err := net.Dial("unix", path)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return newChannel(conn)
}

// The lines are spelled out, because a watchdog from an older release must understand them.
func TestWireFormat(t *testing.T) {
	path, listener := listenAt(t)
	awaitFreeze := serveOneGroup(t, listener)
	soon := int64(host.Uptime() + maxExtension)
	for line, want := range map[string]string{
		`{"version":1,"until_ns":0}`:                     `{"version":1}`,
		fmt.Sprintf(`{"version":2,"until_ns":%d}`, soon): `{"version":1,"refusal":"it speaks protocol 1, not 2"}`,
		fmt.Sprintf(`{"until_ns":%d}`, soon):             `{"version":1,"refusal":"it speaks protocol 1, not 0"}`,
		"hello":                                          `{"version":1,"refusal":"malformed message`,
		strings.Repeat(" ", maxMessageBytes):             `{"version":1,"refusal":"malformed message: longer than`,
	} {
		channel := connect(t, path)
		_, err := io.WriteString(channel, line+"\n")
		must(t, err)
		if got, err := channel.lines.ReadString('\n'); !strings.HasPrefix(got, want) {
			t.Errorf("%.40q: got %q (%v), want %q", line, got, err, want)
		}
	}
	awaitFreeze()
}

func TestDeadlines(t *testing.T) {
	path, listener := listenAt(t)
	awaitFreeze := serveOneGroup(t, listener)
	client := newClient(t, path)
	for _, far := range []time.Duration{host.Uptime() + 2*maxExtension, time.Duration(time.Now().UnixNano()), math.MaxInt64} {
		wantError(t, client.Extend(t.Context(), far), "the limit is 1h")
	}
	awaitFreeze()
	for _, past := range []time.Duration{host.Uptime(), 0, math.MinInt64} {
		must(t, client.Extend(t.Context(), host.Uptime()+maxExtension))
		must(t, client.Extend(t.Context(), past))
		awaitFreeze()
	}
}

func TestRequestThatWasGivenUpOnIsIgnored(t *testing.T) {
	path, listener := listenAt(t)
	client := newClient(t, path)
	// Nothing accepts yet, as with a hung watchdog.
	ctx, cancel := context.WithTimeout(t.Context(), sweepEvery)
	defer cancel()
	if err := client.Extend(ctx, host.Uptime()+maxExtension); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v, want context.DeadlineExceeded", err)
	}
	awaitFreeze := serveOneGroup(t, listener)
	awaitFreeze()
	awaitFreeze()
	must(t, client.Extend(t.Context(), 0))
}

func TestClientRefusesAnotherVersion(t *testing.T) {
	path, listener := listenAt(t)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			channel := newChannel(conn)
			_, _ = channel.receive(new(request)), channel.send(reply{Version: protocolVersion + 1})
		}
	}()
	wantError(t, newClient(t, path).Extend(t.Context(), 0), "speaks protocol 2, not 1")
}

func TestConnectionsAreLimited(t *testing.T) {
	path, listener := listenAt(t)
	serveOneGroup(t, listener)
	for range maxConnections {
		must(t, newClient(t, path).Extend(t.Context(), 0))
	}
	wantError(t, newClient(t, path).Extend(t.Context(), 0), "cannot reach the watchdog")
}
