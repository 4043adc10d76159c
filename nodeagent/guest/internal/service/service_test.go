package service

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// initEtcVariable makes the test binary serve as the init of new namespaces, on descriptor 3.
const initEtcVariable = "BULKHEAD_TEST_INIT_ETC"

func TestMain(m *testing.M) {
	if etc := os.Getenv(initEtcVariable); etc != "" && os.Getpid() == 1 {
		fmt.Fprintln(os.Stderr, serveAsInit(etc))
		os.Exit(1)
	}
	os.Exit(m.Run())
}

func serveAsInit(etc string) error {
	if err := syscall.Mount("proc", "/proc", "proc", 0, ""); err != nil {
		return err
	}
	file := os.NewFile(3, "listener")
	l, err := net.FileListener(file)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	return serve(l, Options{Init: true, Contained: true, Peer: netip.MustParseAddr("127.0.0.1")}, etc)
}

// startInit returns a guest that shares the host's clock, so no test may call SetClock on it.
func startInit(t *testing.T, etc string) (*guest, *os.Process) {
	testkit.NeedRoot(t)
	l := listen(t)
	file, err := l.File()
	must(t, err)
	defer file.Close()
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), initEtcVariable+"="+etc)
	cmd.ExtraFiles, cmd.Stderr = []*os.File{file}, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS, Unshareflags: syscall.CLONE_NEWNS}
	must(t, cmd.Start())
	t.Cleanup(func() {
		must(t, cmd.Process.Kill())
		_ = cmd.Wait() // It was killed.
	})
	must(t, l.Close())
	return connect(t, l.Addr().String()), cmd.Process
}

func TestInitReapsOrphansAndKeepsExitStatuses(t *testing.T) {
	g, _ := startInit(t, newEtc(t))
	for i := range 20 {
		g.expect(g.start(sh(fmt.Sprintf("(exit 99) & (sleep 0.01) & exit %d", i))), outcome{ExitCode: i})
	}
	testkit.Eventually(t, func() error {
		if pids := g.outcome(g.start(sh("echo /proc/[0-9]*"))).Stdout; len(strings.Fields(pids)) != 2 {
			return fmt.Errorf("more than init and the shell are left: %s", pids)
		}
		return nil
	})
}

func TestInitSetsTheHostname(t *testing.T) {
	etc := newEtc(t)
	must(t, os.WriteFile(etc+"/hosts", []byte("127.0.0.1 localhost\n"), 0o644))
	g, _ := startInit(t, etc)
	must(t, g.bind(guestclient.Binding{Hostname: "box", Workdir: etc}))
	g.expect(g.start(sh("uname -n; cat hostname hosts")), outcome{Stdout: "box\nbox\n127.0.0.1 localhost\n127.0.1.1 box\n"})
}

func TestChildrenDoNotInheritTimerSlack(t *testing.T) {
	runtime.LockOSThread() // The thread ends with the test.
	must(t, unix.Prctl(unix.PR_SET_TIMERSLACK, 4_000_000, 0, 0, 0))
	g, _ := startInit(t, newEtc(t))
	g.expect(g.start(sh("cat /proc/self/timerslack_ns")), outcome{Stdout: "50000\n"})
}

func TestChildrenDoNotInheritTheOOMScore(t *testing.T) {
	g, init := startInit(t, newEtc(t))
	must(t, g.Ping(t.Context()))
	// Raising the score needs no privilege, so inheritance shows even where init cannot lower it.
	must(t, os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", init.Pid), []byte("500"), 0))
	g.expect(g.start(sh("cat /proc/self/oom_score_adj")), outcome{Stdout: "0\n"})

	if exec.Command("sh", "-c", "echo -1000 >/proc/self/oom_score_adj").Run() == nil {
		id := g.start(withStdin(sh("read x; cat /proc/1/oom_score_adj")))
		must(t, g.WriteStdin(t.Context(), id, 0, nil, true))
		g.expect(id, outcome{Stdout: "-1000\n"})
	}
}

func TestCallsCarryOnAfterAFreeze(t *testing.T) {
	g, init := startInit(t, newEtc(t))
	id := g.start(withStdin(sh("cat")))
	must(t, init.Signal(syscall.SIGSTOP))
	written := make(chan error)
	go func() { written <- g.WriteStdin(t.Context(), id, 0, []byte("thawed"), true) }()
	testkit.Eventually(t, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), acceptPause)
		defer cancel()
		if err := g.Ping(ctx); !errors.Is(err, context.DeadlineExceeded) {
			return errors.Join(errors.New("not frozen"), err)
		}
		return nil
	})
	must(t, init.Signal(syscall.SIGCONT))
	must(t, <-written)
	g.expect(id, outcome{Stdout: "thawed"})
}

func TestOnlyThePeerIsServed(t *testing.T) {
	g := startGuestWith(t, Options{Peer: netip.MustParseAddr("127.0.0.2")})
	if g.Ping(t.Context()) == nil {
		t.Fatal("a stranger was served")
	}
	peer := guestclient.New(func(ctx context.Context) (net.Conn, error) {
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}
		return dialer.DialContext(ctx, "tcp", g.addr)
	})
	defer peer.Close()
	must(t, peer.Ping(t.Context()))

	if Serve(listen(t), Options{Init: true}) == nil {
		t.Fatal("init served without a peer")
	}
}

func TestOldestConnectionMakesRoomAndItsClientRedials(t *testing.T) {
	g := startGuest(t)
	near, _ := forwarded(t, g, listen(t))
	for range maxConnections {
		must(t, connect(t, g.addr).Ping(t.Context()))
	}
	if _, err := near.Read(make([]byte, 1)); err == nil {
		t.Fatal("the oldest connection is still open")
	}
	must(t, g.Ping(t.Context()))
}

func TestAbandonedCallsLeaveNothingBehind(t *testing.T) {
	g, l := startGuest(t), listen(t)
	id := g.start(sh("echo ready; exec sleep 1000"))
	before := runtime.NumGoroutine()
	for range 200 {
		g.awaitOutput(id, "ready")
		near, _ := forwarded(t, g, l)
		must(t, near.Close())
	}
	testkit.Eventually(t, func() error {
		if now := runtime.NumGoroutine(); now > before+5 {
			return fmt.Errorf("%d goroutines, up from %d", now, before)
		}
		return nil
	})
}

func TestRequestsFromANewerHost(t *testing.T) {
	conn, err := net.Dial("tcp", startGuest(t).addr)
	must(t, err)
	session, err := yamux.Client(conn, guestproto.MuxConfig())
	must(t, err)
	defer session.Close()
	for request, refused := range map[string]bool{
		`{"version":1,"op":"ping","added":[1]}`: false,
		`{"version":1,"op":"teleport"}`:         true,
		`{"version":2,"op":"ping"}`:             true,
	} {
		stream, err := session.Open()
		must(t, err)
		_, err = stream.Write(guestproto.Frame{Kind: guestproto.KindRequest, Payload: []byte(request)}.Encode())
		must(t, err)
		frame, err := guestproto.ReadFrame(stream, guestproto.FromGuest)
		must(t, err)
		result, err := frame.Result()
		must(t, err)
		if refused {
			wantRefusal(t, result.Error, guestclient.CodeInvalid, "older version")
		} else if result.Error != nil {
			t.Errorf("%s: %v", request, result.Error)
		}
	}
}
