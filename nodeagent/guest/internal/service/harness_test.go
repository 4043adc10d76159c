package service

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

const (
	testPasswd = "root:x:0:0:root:/root:/bin/sh\nmalformed\nagent:x:1500:1600::/home/agent:/bin/sh\n"
	testGroup  = "root:x:0:\nagent:x:1600:\ndocker:x:1700:other,agent\nwheel:x:1800:agents\n"
)

// guest is a service on a loopback port, with a client.
type guest struct {
	*guestclient.Client
	t    *testing.T
	addr string
	ids  atomic.Int64
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t testing.TB) *net.TCPListener {
	t.Helper()
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// openDir returns a directory that every user can enter.
func openDir(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	must(t, os.Chmod(filepath.Dir(dir), 0o755))
	must(t, os.Chmod(dir, 0o755))
	return dir
}

func newEtc(t *testing.T) string {
	t.Helper()
	etc := t.TempDir()
	must(t, os.WriteFile(filepath.Join(etc, "passwd"), []byte(testPasswd), 0o644))
	must(t, os.WriteFile(filepath.Join(etc, "group"), []byte(testGroup), 0o644))
	return etc
}

func startGuest(t *testing.T) *guest { return startGuestWith(t, Options{}) }

func startGuestWith(t *testing.T, o Options) *guest {
	t.Helper()
	l, etc := listen(t), newEtc(t)
	served := make(chan error)
	go func() { served <- serve(l, o, etc) }()
	t.Cleanup(func() {
		must(t, l.Close())
		must(t, <-served)
	})
	return connect(t, l.Addr().String())
}

func connect(t *testing.T, addr string) *guest {
	return connectBy(t, addr, func(conn net.Conn) net.Conn { return conn })
}

func connectBy(t *testing.T, addr string, wrap func(net.Conn) net.Conn) *guest {
	client := guestclient.New(func(ctx context.Context) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		if err != nil {
			return nil, err
		}
		return wrap(conn), nil
	})
	t.Cleanup(func() { _ = client.Close() })
	return &guest{Client: client, t: t, addr: addr}
}

func sh(script string) guestclient.Process {
	return guestclient.Process{Argv: []string{"sh", "-c", script}}
}

func withStdin(p guestclient.Process) guestclient.Process {
	p.Stdin = true
	return p
}

func onTerminal(p guestclient.Process) guestclient.Process {
	p.Terminal = &guestclient.Size{Rows: 24, Columns: 80}
	return p
}

// bind runs a command that does nothing.
func (g *guest) bind(binding guestclient.Binding) error {
	idle := guestclient.Process{ID: fmt.Sprint("p", g.ids.Add(1)), Argv: []string{"/bin/true"}}
	_, err := g.Run(g.t.Context(), binding, idle, 0, func() {}, func(guestclient.Output) error { return nil })
	return err
}

func (g *guest) start(p guestclient.Process) string {
	g.t.Helper()
	if p.ID == "" {
		p.ID = fmt.Sprint("p", g.ids.Add(1))
	}
	must(g.t, g.tryStart(p))
	return p.ID
}

func (g *guest) tryStart(p guestclient.Process) error {
	_, err := g.Start(g.t.Context(), p)
	return err
}

type outcome struct {
	Stdout, Stderr string
	ExitCode       int
}

// collect reads from offset to the exit, and fails at a gap.
func (g *guest) collect(id string, offset uint64) (outcome, error) {
	var stdout, stderr strings.Builder
	exitCode, err := g.Attach(g.t.Context(), id, offset, func(o guestclient.Output) error {
		if o.Offset != offset {
			return fmt.Errorf("output jumps from %d to %d", offset, o.Offset)
		}
		offset = o.End()
		if o.Stderr {
			stderr.Write(o.Data)
		} else {
			stdout.Write(o.Data)
		}
		return nil
	})
	return outcome{stdout.String(), stderr.String(), exitCode}, err
}

func (g *guest) outcome(id string) outcome {
	g.t.Helper()
	got, err := g.collect(id, 0)
	must(g.t, err)
	return got
}

func (g *guest) expect(id string, want outcome) {
	g.t.Helper()
	got := g.outcome(id)
	if got != want && len(got.Stdout)+len(got.Stderr) > 4096 {
		g.t.Fatalf("got %d and %d bytes and exit %d, want %d and %d and exit %d, or the content differs",
			len(got.Stdout), len(got.Stderr), got.ExitCode, len(want.Stdout), len(want.Stderr), want.ExitCode)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		g.t.Fatalf("outcome (-want +got):\n%s", diff)
	}
}

var errEnough = errors.New("seen enough")

// awaitOutput returns the output so far once it contains text.
func (g *guest) awaitOutput(id, text string) string {
	g.t.Helper()
	var seen []byte
	_, err := g.Attach(g.t.Context(), id, 0, func(o guestclient.Output) error {
		if seen = append(seen, o.Data...); strings.Contains(string(seen), text) {
			return errEnough
		}
		return nil
	})
	if !errors.Is(err, errEnough) {
		g.t.Fatalf("no %q in the output %q: %v", text, seen, err)
	}
	return string(seen)
}

func wantRefusal(t *testing.T, err error, code guestclient.Code, text string) {
	t.Helper()
	refusal, ok := errors.AsType[*guestclient.Error](err)
	if !ok || refusal.Code != code || !strings.Contains(refusal.Message, text) {
		t.Fatalf("got %#v (%v), want a refusal with code %s and %q", err, err, code, text)
	}
}

func awaitFile(t *testing.T, path string) {
	t.Helper()
	testkit.Eventually(t, func() error {
		_, err := os.Stat(path)
		return err
	})
}

// seq returns what seq(1) prints, in which no two places look alike.
func seq(n int) string {
	var lines []byte
	for i := range n {
		lines = fmt.Appendln(lines, i+1)
	}
	return string(lines)
}
