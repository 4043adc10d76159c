package cli

import (
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/creack/pty"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// screen is a terminal, and all that has been written to it.
type screen struct {
	transcript
	tty    *os.File
	closed chan struct{}
}

func newScreen(t *testing.T, columns uint16) *screen {
	far, tty, err := pty.Open()
	must(t, err)
	must(t, pty.Setsize(far, &pty.Winsize{Rows: 24, Cols: columns}))
	t.Cleanup(func() { _, _ = tty.Close(), far.Close() })
	s := &screen{tty: tty, closed: make(chan struct{})}
	go func() {
		defer close(s.closed)
		_, _ = io.Copy(&s.transcript, far) // It ends in an error, once nobody has the terminal open.
	}()
	return s
}

// all returns what was written, once the command has exited.
func (s *screen) all() string {
	_ = s.tty.Close()
	<-s.closed
	return strings.ReplaceAll(s.String(), "\r\n", "\n")
}

var erased = regexp.MustCompile(`[^\n]*\r\x1b\[K`)

// remains returns what a person is left looking at.
func (s *screen) remains() string { return erased.ReplaceAllString(s.all(), "") }

func (c *invocation) with(variables ...string) *invocation {
	c.Env = slices.Concat(c.Env, variables)
	return c
}

// watched puts stderr on a terminal.
func (c *invocation) watched(columns uint16) *screen {
	s := newScreen(c.t, columns)
	c.Stderr = s.tty
	return s
}

func onNode(s *pb.Session) { s.Node = "n1" }

func TestProgressFollowsAStartAndLeavesNoTrace(t *testing.T) {
	f := newFakeFleet(t)
	explain := func(summary string) { f.update(func() { f.explanation = summary }) }
	explain("no core is free")
	run := f.command("run --pool acme/web").with("TERM=xterm")
	screen := run.watched(70)
	run.start()
	screen.await(t, "session s1 waits for a node")
	screen.await(t, "no core is free")

	f.setState("s1", api.SessionStarting, onNode)
	screen.await(t, "session s1: no core is free")
	explain("node n1 is pulling its image: 1.5 of 40.0 MiB\x1b[2J, and more than the line has room for")
	screen.await(t, "session s1: node n1 is pulling its image: 1.5 of 40.0 MiB[2J")
	f.setState("s1", api.SessionRunning)
	f.say(mainProcess, "out\n", "err\n")
	f.exit(mainProcess, 0)

	run.exits(0).prints("out\n")
	equal(t, screen.remains(), "bulkhead: session s1 is waiting: no core is free\nerr\n")
	for frame := range strings.SplitSeq(screen.all(), eraseLine) {
		if len(frame) >= 70 {
			t.Errorf("%q would wrap", frame)
		}
	}
}

func TestProgressFollowsAStop(t *testing.T) {
	f := newFakeFleet(t)
	f.setState("s1", api.SessionRunning, onNode)
	stop := f.command("session stop s1").with("TERM=xterm", "NO_COLOR=1")
	screen := stop.watched(80)
	stop.start()
	screen.await(t, "session s1 is stopping on node n1")
	f.setState("s1", api.SessionExited)
	stop.exits(0).prints("s1 exited\n")
	equal(t, screen.remains(), "")
}

func TestProgressCountsConfirmations(t *testing.T) {
	f := newFakeFleet(t)
	pause := f.command("pool pause acme/web --reason cut-off").with("TERM=xterm")
	screen := pause.watched(120)
	pause.start()
	screen.await(t, "1 of 2 have confirmed the pause; deadline 2020-01-02T03:04:18Z")
	f.update(func() { f.receipt = &pb.Receipt{Id: "r1", Action: api.ActionPause, Confirmed: true} })
	contains(t, pause.exits(0).stdout.String(), "Confirmed")
	equal(t, strings.Contains(screen.remains(), "have confirmed"), false)
}

func TestProgressIsOnlyForAPersonAtATerminal(t *testing.T) {
	f := newFakeFleet(t)
	f.setState("s1", api.SessionStopping, onNode)
	piped := f.command("session wait s1").with("TERM=xterm").start()
	waits := []*invocation{
		f.command("session wait s1 --json").with("TERM=xterm"), f.command("session wait s1").with("TERM=dumb"), f.command("session wait s1").with("TERM=xterm"),
	}
	var screens []*screen
	for _, wait := range waits {
		screens = append(screens, wait.watched(80))
		wait.start()
	}
	// By the time that the last has waited a second, the others would have drawn something too.
	screens[2].await(t, " 1s session s1 is stopping")
	f.setState("s1", api.SessionExited)
	equal(t, piped.exits(0).stderr.String(), "")
	for i, wait := range waits[:2] {
		wait.exits(0)
		equal(t, screens[i].all(), "")
	}
}

func TestColourChangesNothingElse(t *testing.T) {
	f := newFakeFleet(t)
	f.setState("s1", api.SessionRunning)
	f.setState("s2", api.SessionLost, func(s *pb.Session) { s.Reason = "\x1b[32mfine" })
	shown := func(line string, variables ...string) string {
		list, screen := f.command(line).with(variables...), newScreen(t, 80)
		list.Stdout = screen.tty
		list.exits(0)
		return screen.all()
	}
	piped := f.command("session list").with("TERM=xterm").exits(0).stdout.String()
	coloured := shown("session list", "TERM=xterm", "NO_COLOR=")
	equal(t, coloured, strings.NewReplacer("running", "\x1b[32mrunning\x1b[0m", "lost", "\x1b[31mlost\x1b[0m").Replace(piped))
	equal(t, shown("session list", "TERM=xterm", "NO_COLOR=1"), piped)
	equal(t, shown("session list", "TERM=dumb"), piped)
	equal(t, strings.Contains(piped+shown("session list --json", "TERM=xterm"), "\x1b"), false)
}
