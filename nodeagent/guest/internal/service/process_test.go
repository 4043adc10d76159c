package service

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func TestDelayedOutputArrivesWholeAndStdinEOFReachesTheProcess(t *testing.T) {
	const script = `echo one; echo uno >&2; sleep 0.1; echo two; sleep 0.1; echo dos >&2; cat; echo end; exit 3`
	t.Run("without stdin", func(t *testing.T) {
		g := startGuest(t)
		g.expect(g.start(sh(script)), outcome{"one\ntwo\nend\n", "uno\ndos\n", 3})
	})
	t.Run("with stdin", func(t *testing.T) {
		g := startGuest(t)
		id := g.start(withStdin(sh(script)))
		var writer errgroup.Group
		writer.Go(func() error { return g.WriteStdin(t.Context(), id, 0, []byte("typed\n"), true) })
		g.expect(id, outcome{"one\ntwo\ntyped\nend\n", "uno\ndos\n", 3})
		must(t, writer.Wait())
	})
}

func TestStdinOffsets(t *testing.T) {
	g, ctx := startGuest(t), t.Context()
	id := g.start(withStdin(sh("cat")))
	must(t, g.WriteStdin(ctx, id, 0, []byte("abc"), false))
	must(t, g.WriteStdin(ctx, id, 0, []byte("ab"), false))
	must(t, g.WriteStdin(ctx, id, 1, []byte("bcde"), false))
	wantRefusal(t, g.WriteStdin(ctx, id, 6, []byte("g"), true), guestclient.CodeInvalid, "only 5 bytes")
	must(t, g.WriteStdin(ctx, id, 5, []byte("f"), true))
	must(t, g.WriteStdin(ctx, id, 5, []byte("f"), true))
	g.expect(id, outcome{Stdout: "abcdef"})
	must(t, g.WriteStdin(ctx, id, 99, []byte("after the exit"), false))
}

func TestStdinThatNobodyReadsIsDiscarded(t *testing.T) {
	g, flood := startGuest(t), []byte(seq(200_000))
	closed := g.start(withStdin(sh("exec <&-; exec sleep 1000")))
	must(t, g.WriteStdin(t.Context(), closed, 0, flood, true))
	for _, p := range []guestclient.Process{sh("read line"), onTerminal(sh("read line"))} {
		must(t, g.WriteStdin(t.Context(), g.start(withStdin(p)), 0, flood, true))
	}
}

func TestInterruptedStdinIsWrittenOnceWhenRepeated(t *testing.T) {
	g, data := startGuest(t), seq(300_000)
	// It takes one byte and stops, so the write cannot finish before it is cancelled.
	id := g.start(withStdin(sh(`dd bs=1 count=1 2>/dev/null; kill -STOP $$; exec cat`)))
	ctx, cancel := context.WithCancel(t.Context())
	var writer errgroup.Group
	writer.Go(func() error { return g.WriteStdin(ctx, id, 0, []byte(data), true) })
	g.awaitOutput(id, "1")
	cancel()
	if err := writer.Wait(); !errors.Is(err, context.Canceled) {
		t.Fatalf("the blocked write returned %v", err)
	}

	var done errgroup.Group
	written := make(chan error, 1)
	go func() { written <- g.WriteStdin(t.Context(), id, 0, []byte(data), true) }()
	done.Go(func() error {
		got, err := g.collect(id, 0)
		if err == nil && got.Stdout != data {
			err = fmt.Errorf("the process read %d bytes, want the %d sent", len(got.Stdout), len(data))
		}
		return err
	})
	testkit.Eventually(t, func() error {
		must(t, g.Signal(t.Context(), id, int(syscall.SIGCONT)))
		if len(written) == 0 {
			return errors.New("still writing")
		}
		return nil
	})
	must(t, <-written)
	must(t, done.Wait())
}

func TestBackgroundGrandchildNeitherDelaysTheExitNorDies(t *testing.T) {
	for name, on := range map[string]func(guestclient.Process) guestclient.Process{"pipes": withStdin, "terminal": onTerminal} {
		t.Run(name, func(t *testing.T) {
			g, dir := startGuest(t), t.TempDir()
			// The grandchild waits for the test, but not once the test's directory is gone.
			p := on(sh(`trap '' HUP; d=$PWD
				(until [ -e go ] || [ ! -d "$d" ]; do sleep 0.02; done; seq 100000 && touch survived) &
				seq 15000; exit 5`))
			p.Workdir = dir
			id := g.start(p)
			if exitCode, err := g.Wait(t.Context(), id); exitCode != 5 || err != nil {
				t.Fatalf("Wait = %d, %v", exitCode, err)
			}
			must(t, os.WriteFile(filepath.Join(dir, "go"), nil, 0o644))
			awaitFile(t, filepath.Join(dir, "survived"))
			want := seq(15000)
			if p.Terminal != nil {
				want = strings.ReplaceAll(want, "\n", "\r\n")
			}
			g.expect(id, outcome{Stdout: want, ExitCode: 5})
		})
	}
}

func TestChattyGrandchildDoesNotDelayTheExit(t *testing.T) {
	g := startGuest(t)
	got := g.outcome(g.start(sh(`yes >&2 & sleep 0.05; printf $!; exit 2`)))
	pid, err := strconv.Atoi(got.Stdout)
	must(t, err)
	must(t, syscall.Kill(pid, syscall.SIGKILL))
	if got.ExitCode != 2 {
		t.Fatalf("exit code %d", got.ExitCode)
	}
}

func TestShortProcessesKeepTheirOutputAndStatus(t *testing.T) {
	g := startGuest(t)
	var all errgroup.Group
	all.SetLimit(16)
	for i := range 200 {
		all.Go(func() error {
			p := sh(fmt.Sprintf("printf %d; exit %[1]d", i))
			if p.ID = fmt.Sprint(i); i%2 == 0 {
				p = onTerminal(p)
			}
			if err := g.tryStart(p); err != nil {
				return err
			}
			got, err := g.collect(p.ID, 0)
			if want := (outcome{Stdout: p.ID, ExitCode: i}); err == nil && got != want {
				err = fmt.Errorf("got %+v, want %+v", got, want)
			}
			return err
		})
	}
	must(t, all.Wait())
}

func TestSignalReachesTheGroup(t *testing.T) {
	g := startGuest(t)
	id := g.start(sh(`trap : TERM; sh -c 'echo ready; exec sleep 1000'; echo "child $?"; kill -KILL $$`))
	g.awaitOutput(id, "ready")
	must(t, g.Signal(t.Context(), id, int(syscall.SIGTERM)))
	if got := g.outcome(id); got.Stdout != "ready\nchild 143\n" || got.ExitCode != 137 {
		t.Fatalf("got %+v", got)
	}
	must(t, g.Signal(t.Context(), id, int(syscall.SIGTERM)))
}

func TestTerminal(t *testing.T) {
	g, ctx := startGuest(t), t.Context()
	id := g.start(withStdin(onTerminal(sh(`stty -echo; echo $TERM >&2; stty size </dev/tty; read x; stty size; cat; echo .`))))
	g.awaitOutput(id, "24 80")
	must(t, g.Resize(ctx, id, guestclient.Size{Rows: 50, Columns: 132}))
	must(t, g.WriteStdin(ctx, id, 0, []byte("\nno newline"), true))
	g.expect(id, outcome{Stdout: defaultTerm + "\r\n24 80\r\n50 132\r\nno newline.\r\n"})
	must(t, g.Resize(ctx, id, guestclient.Size{Rows: 1, Columns: 1}))

	id = g.start(withStdin(onTerminal(guestclient.Process{Argv: []string{"sleep", "1000"}})))
	must(t, g.WriteStdin(ctx, id, 0, []byte{0x03}, false))
	if got := g.outcome(id); got.ExitCode != 130 {
		t.Fatalf("after Ctrl-C: %+v", got)
	}
}

func TestCommandThatCannotStartExitsLikeAShell(t *testing.T) {
	g, dir := startGuest(t), t.TempDir()
	must(t, os.WriteFile(dir+"/plain", nil, 0o644))
	must(t, os.WriteFile(dir+"/garbage", []byte("echo"), 0o755))
	must(t, os.WriteFile(dir+"/orphan", []byte("#!/no/such/shell\n"), 0o755))
	for _, test := range []struct {
		process  guestclient.Process
		exitCode int
		text     string
	}{
		{guestclient.Process{Argv: []string{"no-such-command"}}, 127, `"no-such-command": command not found`},
		{guestclient.Process{Argv: []string{""}}, 127, "command not found"},
		{guestclient.Process{Argv: []string{"sh"}, Env: []string{"PATH=" + dir}}, 127, dir},
		{guestclient.Process{Argv: []string{dir + "/absent"}}, 127, "command not found"},
		{guestclient.Process{Argv: []string{dir + "/orphan"}}, 127, "interpreter"},
		{guestclient.Process{Argv: []string{"./plain"}, Workdir: dir}, 126, "not an executable"},
		{guestclient.Process{Argv: []string{dir}}, 126, "not an executable"},
		{guestclient.Process{Argv: []string{dir + "/garbage"}}, 126, "#!"},
		{guestclient.Process{Argv: []string{"true"}, Workdir: dir + "/absent"}, 126, "working directory"},
		{guestclient.Process{Argv: []string{"true"}, Workdir: dir + "/plain"}, 126, "not a directory"},
		{guestclient.Process{Argv: []string{"true"}, User: "ghost"}, 126, `no user "ghost"`},
		{guestclient.Process{Argv: []string{"true"}, User: "4294967295"}, 126, "no user"},
		{guestclient.Process{Argv: []string{"true"}, User: "agent:ghosts"}, 126, `no group "ghosts"`},
	} {
		got := g.outcome(g.start(test.process))
		if got.ExitCode != test.exitCode || got.Stdout != "" || !strings.Contains(got.Stderr, test.text) {
			t.Errorf("%+v: got %+v, want exit %d and %q", test.process, got, test.exitCode, test.text)
		}
	}

	id := g.start(withStdin(onTerminal(guestclient.Process{Argv: []string{"no-such-command"}})))
	must(t, g.WriteStdin(t.Context(), id, 0, []byte("x"), true))
	must(t, g.Resize(t.Context(), id, guestclient.Size{}))
	must(t, g.Signal(t.Context(), id, 9))
	if got := g.outcome(id); got.ExitCode != 127 || !strings.Contains(got.Stdout, "not found") {
		t.Errorf("on a terminal: %+v", got)
	}
}

func TestStartIsIdempotent(t *testing.T) {
	g := startGuest(t)
	first, second := sh("echo first"), sh("echo second")
	first.ID, second.ID = "same", "same"
	g.start(first)
	g.expect(g.start(second), outcome{Stdout: "first\n"})
	g.expect(g.start(second), outcome{Stdout: "first\n"})
}

func TestRefusals(t *testing.T) {
	g, ctx := startGuest(t), t.Context()
	id, argv := g.start(sh("exec sleep 1000")), []string{"true"}
	_, err := g.Wait(ctx, "ghost")
	wantRefusal(t, err, guestclient.CodeNotFound, "ghost")
	wantRefusal(t, g.WriteStdin(ctx, "ghost", 0, make([]byte, 1<<20), false), guestclient.CodeNotFound, "ghost")
	for text, err := range map[string]error{
		"without stdin":      g.WriteStdin(ctx, id, 0, []byte("x"), false),
		"without a terminal": g.Resize(ctx, id, guestclient.Size{}),
		"signal -1":          g.Signal(ctx, id, -1),
		"an id is":           g.tryStart(guestclient.Process{ID: "a b", Argv: argv}),
		"no command":         g.tryStart(guestclient.Process{ID: "a"}),
		"NAME=VALUE":         g.tryStart(guestclient.Process{ID: "a", Argv: argv, Env: []string{"=x"}}),
	} {
		wantRefusal(t, err, guestclient.CodeInvalid, text)
	}
}

func TestRunningProcessesAreBounded(t *testing.T) {
	g, idle := startGuest(t), withStdin(guestclient.Process{Argv: []string{"cat"}})
	var last string
	for range maxRunning {
		last = g.start(idle)
	}
	idle.ID = "extra"
	wantRefusal(t, g.tryStart(idle), guestclient.CodeLimit, "limit")
	must(t, g.WriteStdin(t.Context(), last, 0, nil, true))
	g.expect(last, outcome{})
	g.start(idle)
}

func TestExitedProcessesAreForgottenExceptMainAndUnread(t *testing.T) {
	for name, test := range map[string]struct {
		argv  []string
		count int
	}{
		"by number": {[]string{"true"}, maxExited + 1},
		"by size":   {[]string{"head", "-c", "500000", "/dev/zero"}, maxExitedBytes/historyBytes + 2},
	} {
		t.Run(name, func(t *testing.T) {
			g := startGuest(t)
			main := sh("echo main")
			main.ID = guestproto.MainProcess
			g.outcome(g.start(main))
			unread, read := g.start(sh("echo unread")), g.start(sh("echo read"))
			g.outcome(read)
			for range test.count {
				g.outcome(g.start(guestclient.Process{Argv: test.argv}))
			}
			_, err := g.Wait(t.Context(), read)
			wantRefusal(t, err, guestclient.CodeNotFound, read)
			g.expect(unread, outcome{Stdout: "unread\n"})
			g.expect(main.ID, outcome{Stdout: "main\n"})
		})
	}
}
