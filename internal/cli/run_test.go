package cli

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const mainProcess = api.MainProcess

func fleetWithRunningSession(t *testing.T) *fakeFleet {
	f := newFakeFleet(t)
	f.setState("s1", api.SessionRunning)
	return f
}

func createdSpec(f *fakeFleet) *pb.SessionSpec {
	return awaitRequest[*pb.CreateSessionsRequest](f).Sessions[0]
}

func TestRunPassesOnOutputAndExitCode(t *testing.T) {
	f := fleetWithRunningSession(t)
	f.say(mainProcess, "out\x00\x1b\n", "err\n")
	f.exit(mainProcess, 3)
	must(t, os.Chmod(f.write("task.sh", "echo"), 0o750))

	run := f.command(`run --pool acme/web --group g --user ana --node n1 --param q=a,b=c --label l="x -e E= --file task.sh:/a:b --entrypoint= ls -t --json`).exits(3)
	run.prints("out\x00\x1b\n")
	equal(t, run.stderr.String(), "err\n")
	equal(t, createdSpec(f), &pb.SessionSpec{
		Pool: "acme/web", Group: "g", User: "ana", Node: "n1", Command: []string{"ls", "-t", "--json"}, Entrypoint: []string{""},
		Params: map[string]string{"q": "a,b=c"}, Labels: map[string]string{"l": `"x`}, Env: map[string]string{"E": ""},
		Files: []*pb.File{{Path: "/a:b", Content: []byte("echo"), Mode: 0o750}},
	}, protocmp.Transform())

	f.command("run --pool acme/web --json").exits(3).prints(`{"output":{"offset":"0","stderr":false,"data":"b3V0ABsK"}}
{"output":{"offset":"6","stderr":true,"data":"ZXJyCg=="}}
{"exit_code":3}
`)
}

func TestRunDetached(t *testing.T) {
	f := newFakeFleet(t)
	f.command("run --pool acme/web -d --count 3 --idempotency-key k").input("unread").exits(0).prints("s1\ns2\ns3\n")
	equal(t, awaitRequest[*pb.CreateSessionsRequest](f).IdempotencyKey, "k")
	equal(t, createdSpec(f).Stdin, false)

	lines := f.command("run --pool acme/web -d --count 2 --json").exits(0).stdout.String()
	contains(t, lines, `{"id":"s1","state":"pending",`, "}\n"+`{"id":"s2"`)
}

func TestRunFailsWith125(t *testing.T) {
	f := fleetWithRunningSession(t)
	refused := f.command("run --pool acme/held").exits(125)
	equal(t, refused.stderr.String(), "bulkhead: tenant acme is paused; to lift the hold, run `bulkhead tenant resume acme`\n")

	f.setState("s1", api.SessionRevoked)
	f.command("run --pool acme/web").exits(125, "bulkhead: session s1 is revoked\n")
}

func TestRunNarratesWaitsPausesAndRestarts(t *testing.T) {
	f := newFakeFleet(t)
	f.update(func() { f.explanation = "no core is free" })
	run := f.command("run --pool acme/web").start()
	run.stderr.await(t, "session s1 is waiting: no core is free\n")
	f.server.CloseClientConnections()
	f.update(func() { f.explanation = "the quota is used up" })
	run.stderr.await(t, "the quota is used up\n")

	f.setState("s1", api.SessionRunning)
	f.say(mainProcess, "one ", "")
	run.stdout.await(t, "one ")
	f.server.CloseClientConnections()
	f.announce(api.SessionPaused)
	run.stderr.await(t, "session s1 is paused")
	f.announce(api.SessionRunning)
	f.update(func() { f.process(mainProcess).outputBytes += 5 })
	f.say(mainProcess, "two", "")
	f.exit(mainProcess, 0)
	run.exits(125, "lost contact with session s1", "session s1 is resumed", "5 bytes of output dropped", "exited with 0").prints("one two")
	equal(t, strings.Count(run.stderr.String(), "is waiting"), 2)
}

func TestRunForwardsAPipeToItsEnd(t *testing.T) {
	f := fleetWithRunningSession(t)
	run := f.command("run --pool acme/web").input("hello").start()
	f.awaitStdin(mainProcess, "hello", true)
	f.exit(mainProcess, 0)
	run.exits(0)
}

func TestRunChoosesWhetherToReadStdin(t *testing.T) {
	f := fleetWithRunningSession(t)
	f.exit(mainProcess, 0)
	silentPipe, writer, err := os.Pipe()
	must(t, err)
	defer silentPipe.Close()
	defer writer.Close()
	for _, test := range []struct {
		stdin, flags string
		want         bool
	}{
		{"pipe", "", true}, {"pipe", "-n", false}, {"null", "", false}, {"terminal", "", false}, {"terminal", "-i", true}, {"null", "-t", true},
	} {
		run := f.command("run --pool acme/web " + test.flags)
		switch test.stdin {
		case "pipe":
			run.Stdin = silentPipe
		case "terminal":
			run.onTerminal()
		}
		run.exits(0)
		if got := createdSpec(f).Stdin; got != test.want {
			t.Errorf("%+v: stdin is open: %v", test, got)
		}
	}
	equal(t, createdSpec(f).Terminal, &pb.TerminalSize{Rows: 24, Columns: 80}, protocmp.Transform())
}

func TestRunOnATerminal(t *testing.T) {
	f := fleetWithRunningSession(t)
	run := f.command("run --pool acme/web -t")
	keyboard, tty := run.onTerminal()
	must(t, pty.Setsize(keyboard, &pty.Winsize{Rows: 30, Cols: 100}))
	run.start()
	awaitRaw(t, tty, true)
	equal(t, createdSpec(f).Terminal, &pb.TerminalSize{Rows: 30, Columns: 100}, protocmp.Transform())

	_, err := keyboard.WriteString("a\x03")
	must(t, err)
	f.awaitStdin(mainProcess, "a\x03", false)

	must(t, pty.Setsize(keyboard, &pty.Winsize{Rows: 40, Cols: 120}))
	must(t, run.Process.Signal(syscall.SIGWINCH))
	equal(t, awaitRequest[*pb.ResizeTerminalRequest](f).Terminal, &pb.TerminalSize{Rows: 40, Columns: 120}, protocmp.Transform())

	f.announce(api.SessionPaused)
	awaitRaw(t, tty, false)
	f.announce(api.SessionRunning)
	awaitRaw(t, tty, true)

	f.setState("s1", api.SessionRevoked)
	run.exits(125)
	awaitRaw(t, tty, false)
}

func TestInterruptStopsTheSession(t *testing.T) {
	f := fleetWithRunningSession(t)
	run := f.command("run --pool acme/web").start()
	createdSpec(f)
	must(t, run.Process.Signal(syscall.SIGTERM))
	equal(t, awaitRequest[*pb.StopSessionRequest](f).Id, "s1")
	f.say(mainProcess, "goodbye", "")
	f.exit(mainProcess, 9)
	run.exits(9, "stopping session s1").prints("goodbye")
}

func TestInterruptEndsAWait(t *testing.T) {
	f := newFakeFleet(t)
	run := f.command("run --pool acme/web").start()
	createdSpec(f)
	must(t, run.Process.Signal(syscall.SIGINT))
	run.exits(130)
	equal(t, awaitRequest[*pb.StopSessionRequest](f).Id, "s1")
}

func TestSecondInterruptLeavesAndRestoresTheTerminal(t *testing.T) {
	f := fleetWithRunningSession(t)
	run := f.command("run --pool acme/web -t")
	_, tty := run.onTerminal()
	run.start()
	awaitRaw(t, tty, true)
	must(t, run.Process.Signal(syscall.SIGINT))
	run.stderr.await(t, "interrupt again to leave without waiting\r\n")
	must(t, run.Process.Signal(syscall.SIGINT))
	run.exits(130)
	awaitRaw(t, tty, false)
}

func (c *invocation) withClosedStdout() *invocation {
	reader, writer, err := os.Pipe()
	must(c.t, err)
	must(c.t, reader.Close())
	c.t.Cleanup(func() { _ = writer.Close() })
	c.Stdout = writer
	return c
}

func TestClosedStdoutStopsTheSession(t *testing.T) {
	f := fleetWithRunningSession(t)
	f.say(mainProcess, "y\n", "")
	equal(t, f.command("run --pool acme/web").withClosedStdout().exits(141).stderr.String(), "")
	equal(t, len(requestsOf[*pb.StopSessionRequest](f)), 1)
}

func TestExecWaitsForTheStartAndForwardsSignals(t *testing.T) {
	f := newFakeFleet(t)
	f.update(func() { f.explanation = "no core is free" })
	f.setState("s1", api.SessionPending)
	exec := f.command("session exec s1 -e A=1,2 --workdir /w --unix-user app grep -i x").input("text").start()
	exec.stderr.await(t, "no core is free")
	f.setState("s1", api.SessionRunning)

	start := awaitRequest[*pb.StartProcessRequest](f)
	equal(t, start, &pb.StartProcessRequest{
		Session: "s1", Process: start.Process, Command: []string{"grep", "-i", "x"},
		Env: map[string]string{"A": "1,2"}, Workdir: "/w", UnixUser: "app", Stdin: true,
	}, protocmp.Transform())
	f.awaitStdin(start.Process, "text", true)

	must(t, exec.Process.Signal(syscall.SIGINT))
	equal(t, awaitRequest[*pb.SignalProcessRequest](f), &pb.SignalProcessRequest{Session: "s1", Process: start.Process, Signal: 2}, protocmp.Transform())
	f.say(start.Process, "caught", "")
	f.exit(start.Process, 4)
	exec.exits(4).prints("caught")
	equal(t, len(requestsOf[*pb.StopSessionRequest](f)), 0)
}

func TestExecInAPausedSession(t *testing.T) {
	f := fleetWithRunningSession(t)
	earlier := f.command("session exec s1 -- sleep 9").start()
	f.say(awaitRequest[*pb.StartProcessRequest](f).Process, "asleep", "")
	earlier.stdout.await(t, "asleep")
	f.setState("s1", api.SessionPaused)

	f.command("session exec s1 -- true").exits(125, "session s1 is paused")
	must(t, earlier.Process.Signal(syscall.SIGINT))
	earlier.exits(130, "may still be running")
}

func TestExecPassesOnAClosedStdout(t *testing.T) {
	f := fleetWithRunningSession(t)
	exec := f.command("session exec s1 -- yes").withClosedStdout().start()
	f.say(awaitRequest[*pb.StartProcessRequest](f).Process, "y\n", "")
	exec.exits(141)
	equal(t, awaitRequest[*pb.SignalProcessRequest](f).Signal, uint32(syscall.SIGPIPE))
}

func TestLogs(t *testing.T) {
	f := fleetWithRunningSession(t)
	f.say(mainProcess, "one", "warning")
	f.command("session logs s1").exits(0, "warning").prints("one")

	follow := f.command("session logs s1 -f").start()
	follow.stdout.await(t, "one")
	f.say(mainProcess, " two", "")
	f.setState("s1", api.SessionRevoked)
	follow.exits(0, "session s1 is revoked").prints("one two")
}
