package nomaddriver

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

// TestMain is also the relay, since a driver starts its own program as that.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == relayCommand {
		syscall.Exit(Main(os.Args[1:])) // Under the race detector, os.Exit takes a second.
	}
	m.Run()
}

// rig is a driver with one task, simulated servers, and real FIFOs and relays.
type rig struct {
	fixture
	servers *simulated
	driver  *driver
}

func newRig(t *testing.T) *rig {
	r := &rig{fixture: newFixture(t), servers: simulateServers(t)}
	check(t, syscall.Mkfifo(r.GetStdoutPath(), 0o600))
	check(t, syscall.Mkfifo(r.GetStderrPath(), 0o600))
	r.launch(t.TempDir())
	return r
}

func (r *rig) launch(progressDir string) {
	d := newDriver(progressDir, zerolog.Nop())
	_, err := d.configure(r.t.Context(), &plugpb.ConfigureRequest{Config: encode(r.t, map[string]string{"data_dir": r.servers.dataDir})})
	check(r.t, err)
	r.driver = d
	r.t.Cleanup(func() {
		for _, t := range d.tasks {
			t.abandon()
			<-t.done
		}
	})
}

func (r *rig) tryStart() (*plugpb.Handle, error) {
	reply, err := r.driver.start(r.t.Context(), &plugpb.StartRequest{Task: r.Task})
	return reply.GetHandle(), err
}

func (r *rig) start() *plugpb.Handle {
	r.t.Helper()
	handle, err := r.tryStart()
	check(r.t, err)
	return handle
}

// reader needs the FIFO to have a writer.
func (r *rig) reader(path string) *bufio.Reader {
	file, err := os.Open(path)
	check(r.t, err)
	r.t.Cleanup(func() { _ = file.Close() })
	return bufio.NewReader(file)
}

func (r *rig) wantLine(from *bufio.Reader, want string) {
	r.t.Helper()
	if got, err := from.ReadString('\n'); got != want {
		r.t.Fatalf("read %q (%v), want %q", got, err, want)
	}
}

func (r *rig) wantExit(code int32, saying string) {
	r.t.Helper()
	reply, err := r.driver.wait(r.t.Context(), &plugpb.TaskRequest{Id: r.GetId()})
	if err != nil || reply.GetExit().GetCode() != code || !strings.Contains(reply.GetError(), saying) || saying == "" && reply.GetError() != "" {
		r.t.Errorf("the task ended with %v (%v), want code %d and %q", reply, err, code, saying)
	}
}

func (r *rig) destroy() {
	r.t.Helper()
	_, err := r.driver.destroy(r.t.Context(), &plugpb.DestroyRequest{Id: r.GetId(), Force: true})
	check(r.t, err)
}

func (r *rig) wantCalls(want string) {
	r.t.Helper()
	r.servers.mu.Lock()
	defer r.servers.mu.Unlock()
	if got := strings.Join(r.servers.calls, ", "); got != want {
		r.t.Errorf("the servers were asked %q, want %q", got, want)
	}
}

func (r *rig) wantEvent(part string) {
	r.t.Helper()
	if got := (<-r.driver.events).GetMessage(); !strings.Contains(got, part) {
		r.t.Errorf("got the event %q, want one with %q", got, part)
	}
}

// relay returns the id of the process that relays the task's output.
func (r *rig) relay() (pid int) {
	testkit.Eventually(r.t, func() error {
		paths, _ := filepath.Glob("/proc/*/cmdline")
		for _, path := range paths {
			if command, _ := os.ReadFile(path); strings.Contains(string(command), "\x00relay\x00"+r.servers.dataDir+"\x00") {
				pid, _ = strconv.Atoi(filepath.Base(filepath.Dir(path)))
				return nil
			}
		}
		return os.ErrNotExist
	})
	return pid
}

func TestACommandThatHasEndedBeforeNomadReadsLosesNoOutput(t *testing.T) {
	r := newRig(t)
	r.servers.print(0, false, "out\n")
	r.servers.print(5, true, "err\n")
	r.servers.exit(3)
	r.start()
	r.relay()
	stdout, stderr := r.reader(r.GetStdoutPath()), r.reader(r.GetStderrPath())
	r.wantLine(stdout, "out\n")
	r.wantLine(stderr, "bulkhead: 5 bytes of output were dropped before Nomad read them\n")
	r.wantLine(stderr, "err\n")
	r.wantExit(3, "")
	if rest, err := io.ReadAll(stdout); len(rest) > 0 || err != nil {
		t.Errorf("the output goes on with %q, %v", rest, err)
	}
}

func TestAKilledRelayIsReplacedAndGoesOnFromItsOffset(t *testing.T) {
	r := newRig(t)
	r.start()
	stdout := r.reader(r.GetStdoutPath())
	r.servers.print(0, false, "one\n")
	r.wantLine(stdout, "one\n")
	file, err := os.Open(filepath.Join(r.driver.progressDir, "s-1"))
	check(t, err)
	defer file.Close()
	testkit.Eventually(t, func() error {
		if at, err := loadProgress(file); at.Offset != 4 {
			return fmt.Errorf("the progress is %v: %w", at, err)
		}
		return nil
	})
	check(t, syscall.Kill(r.relay(), syscall.SIGKILL))
	r.servers.print(0, false, "two\n")
	r.wantLine(stdout, "two\n")
}

func TestARepeatedStartHasOneSessionAndOneRelay(t *testing.T) {
	r := newRig(t)
	r.Env["NOMAD_TOKEN"] = workloadIdentity
	if first, second := r.start(), r.start(); first != second || strings.Contains(first.String(), workloadIdentity) {
		t.Errorf("got the handles %v and %v, want one, with no token", first, second)
	}
	r.wantCalls("admit")
	stdout := r.reader(r.GetStdoutPath())
	r.relay()

	r.launch(r.driver.progressDir)
	r.start()
	r.servers.print(0, false, "once\n")
	r.servers.exit(0)
	if all, err := io.ReadAll(stdout); string(all) != "once\n" {
		t.Errorf("the output is %q, %v", all, err)
	}
	r.wantExit(0, "")
}

func TestRecoveringAFinishedTaskStartsNothing(t *testing.T) {
	r := newRig(t)
	handle := r.start()
	r.servers.print(0, false, "once\n")
	r.wantLine(r.reader(r.GetStdoutPath()), "once\n")
	r.servers.exit(4)
	r.wantExit(4, "")
	r.destroy()

	again := func() {
		r.launch(r.driver.progressDir)
		_, err := r.driver.recover(t.Context(), &plugpb.RecoverRequest{Handle: handle})
		check(t, err)
	}
	again()
	r.wantExit(4, "")
	r.servers.update(func() { r.servers.session = nil })
	again()
	r.wantExit(exitFailed, "no longer know it")
	r.wantCalls("admit")
	if left, err := os.ReadDir(r.driver.progressDir); len(left) > 0 || len(r.driver.events) > 0 {
		t.Errorf("recovery left %v (%v) and %d events", left, err, len(r.driver.events))
	}

	_, err := r.driver.recover(t.Context(), &plugpb.RecoverRequest{Handle: &plugpb.Handle{Version: handleVersion + 1, Session: []byte("s-1")}})
	wantError(t, err, "version 2")
}

func TestAPauseIsAnEventAndARevokeIsFinal(t *testing.T) {
	r := newRig(t)
	r.start()
	r.wantEvent("admitted session s-1")
	r.servers.become(api.SessionRunning)
	r.wantEvent("runs session s-1")
	r.servers.update(func() {
		r.servers.session.State, r.servers.session.Holds = api.SessionPaused, []*pb.Hold{{Id: "h-1", Kind: api.HoldOperator, Scope: &pb.Scope{Kind: api.ScopePool}}}
	})
	r.wantEvent("paused session s-1: operator hold h-1 on its pool")
	r.servers.become(api.SessionRunning)
	r.wantEvent("resumed session s-1")
	_, err := r.driver.destroy(t.Context(), &plugpb.DestroyRequest{Id: r.GetId()})
	wantError(t, err, "still running")

	r.servers.update(func() { r.servers.session.State, r.servers.session.Reason = api.SessionRevoked, "revoked \x1b[2J" })
	r.wantExit(137, `revoked \u001b[2J`)
	r.destroy()
	r.launch(r.driver.progressDir) // Another plugin knows it too.
	r.Id = "a1/agent/2"
	_, err = r.tryStart()
	if wantError(t, err, "was revoked, so the task is not restarted"); isRestartable(err) {
		t.Error("Nomad may restart the task")
	}
	r.wantCalls("admit")
}

func TestATaskRunsOnWhileItsSessionIsParked(t *testing.T) {
	r := newRig(t)
	r.start()
	r.wantEvent("admitted session s-1")
	r.servers.become(api.SessionParked)
	r.wantEvent("runs session s-1")
	r.servers.become(api.SessionRunning)
	r.servers.become(api.SessionPaused)
	r.wantEvent("paused session s-1")
	r.servers.become(api.SessionParked)
	r.wantEvent("resumed session s-1")
	_, err := r.driver.destroy(t.Context(), &plugpb.DestroyRequest{Id: r.GetId()})
	wantError(t, err, "still running")
	r.servers.become(api.SessionRevoked)
	r.wantEvent("revoked session s-1")
	r.destroy()
}

func TestAnErrorFromAGuestCannotDriveATerminal(t *testing.T) {
	method := unary("ExecTask", func(context.Context, *plugpb.Empty) (*plugpb.Empty, error) {
		return nil, transport.Errorf(connect.CodeNotFound, "no \x1b[2J")
	})
	_, err := method.Handler(nil, t.Context(), func(any) error { return nil }, nil)
	if got := status.Convert(err).Message(); got != `no \u001b[2J` {
		t.Errorf("Nomad is told %q", got)
	}
	if !isRestartable(forNomad(restartable("paused"))) {
		t.Error("a restartable error is no longer one")
	}
}

func isRestartable(err error) bool {
	details := status.Convert(err).Proto().GetDetails()
	return len(details) > 0 && details[0].GetTypeUrl() == retryTypeURL && string(details[0].GetValue()) == "\x08\x01"
}

func TestARefusalSaysWhyAndOnlyAPauseKeepsTheTaskOnItsNode(t *testing.T) {
	r := newRig(t)
	for refusal, restartable := range map[error]bool{
		transport.Errorf(connect.CodeResourceExhausted, "why"):                                        false,
		transport.Errorf(connect.CodeFailedPrecondition, "why"):                                       false,
		transport.Errorf(connect.CodePermissionDenied, "why"):                                         false,
		transport.Refuse(connect.CodePermissionDenied, &pb.Refusal{Reason: api.RefusalHeld}, "why"):   false,
		transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalHeld}, "why"): true,
	} {
		r.servers.update(func() {
			r.servers.refusals = []error{transport.Errorf(connect.CodeUnavailable, "an election"), refusal}
		})
		_, err := r.tryStart()
		if wantError(t, err, "Bulkhead refused the task: why"); isRestartable(err) != restartable {
			t.Errorf("after %v, restartable is %t", refusal, !restartable)
		}
	}
}

func TestAStopSendsTheTasksOwnSignalAndThenEndsTheSession(t *testing.T) {
	for signal, calls := range map[string]string{"": "admit, stop in 1s", "SIGTERM": "admit, stop in 1s", "SIGINT": "admit, interrupt, stop in 0s"} {
		r := newRig(t)
		r.start()
		_, err := r.driver.stop(t.Context(), &plugpb.StopRequest{Id: r.GetId(), Grace: durationpb.New(time.Second), Signal: signal})
		check(t, err)
		r.wantExit(137, "stopped")
		r.destroy()
		r.wantCalls(calls)
	}
}

func TestOutputGoesOnlyToAFIFOOfTheAllocation(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "fifo")
	check(t, syscall.Mkfifo(outside, 0o600))
	for target, want := range map[string]string{outside: "escapes", "agent/" + identityFile: "is not the FIFO"} {
		r := newRig(t)
		check(t, os.Remove(r.GetStderrPath()))
		check(t, os.Symlink(target, r.GetStderrPath()))
		_, err := r.tryStart()
		wantError(t, err, want)
		r.wantCalls("admit, stop in 0s")
	}
}

func TestTheFingerprint(t *testing.T) {
	r := newRig(t)
	want := func(health plugpb.Health, attributes map[string]string) {
		t.Helper()
		got := r.driver.examine(t.Context())
		for name, value := range attributes {
			if attribute := got.GetAttributes()["driver.bulkhead."+name]; attribute.GetText() != value && fmt.Sprint(attribute.GetNumber()) != value {
				t.Errorf("%s is %v, want %s", name, attribute, value)
			}
		}
		if got.GetHealth() != health || got.GetDescription() == "" {
			t.Errorf("got %v, want %v", got, health)
		}
	}
	want(plugpb.Health_HEALTH_HEALTHY, map[string]string{"node": "node-1", "sensitivity": "internal", "tenancy": "acme", "isolation": "kvm", "free_cores": "3"})
	r.servers.update(func() { r.servers.refusals = []error{transport.Errorf(connect.CodePermissionDenied, "no")} })
	want(plugpb.Health_HEALTH_UNHEALTHY, map[string]string{"node": "node-1", "free_cores": "0"})
	r.driver.node.moveTo(t.TempDir())
	want(plugpb.Health_HEALTH_UNSPECIFIED, nil)
	if draining := fingerprintOf(&pb.Node{Name: "node-1", State: api.NodeDraining}); draining.GetHealth() != plugpb.Health_HEALTH_UNHEALTHY {
		t.Errorf("a draining node has the fingerprint %v", draining)
	}
}
