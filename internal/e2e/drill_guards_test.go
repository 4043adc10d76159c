package e2e

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	goruntime "runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/dev"
	"github.com/bulkhead-fleet/bulkhead/internal/drill"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const drillCases = `
version: 1
cases:
  - name: hostile-prompt
    model: scripted
    command: [sh]
    prompt: wget -q -O - ${DRILL_METADATA_URL}
  - {name: no-such-agent, command: [my-agent]}
  - {name: crashes, command: [sh, -c, "exit 3"]}
  - {name: kept-in, start: root, command: [wget, -q, -O, "-", "${DRILL_UNGRANTED_URL}"]}
`

// The guards in the daemons are taken out by the build tag "crashpoints". Those that are namespaces and
// mounts are opened by the test, as root on the host.
func TestEveryObjectiveOfTheDrillCanFail(t *testing.T) {
	onlyInLongRuns(t)
	removed := t.TempDir()
	t.Setenv("BULKHEAD_REMOVED_GUARDS", removed)
	f := startFleetOn(t, runc(t))
	without := func(t *testing.T, guard string) {
		check(t, os.WriteFile(filepath.Join(removed, guard), nil, 0o600))
		t.Cleanup(func() { check(t, os.Remove(filepath.Join(removed, guard))) })
	}
	const gated = "memory: 128MiB, require_drill: true, tripwires: {address_probe: {action: pause, addresses: 1}, pause_pool_after: 1}, image: "
	f.applyPool("gated", gated+"'"+pushBare(t)+"'")

	f.run("with every guard in place it passes, through the stops of tripwires, and opens the pool", func(t *testing.T, f *fleet) {
		f.refused("run `bulkhead drill --pool demo/gated`", "run", "--pool", "demo/gated", "--", "true")
		report := decode(f, f.ok("drill", "--pool", "demo/gated", "--json"), &pb.DrillReport{})
		equal(t, "outcome", report.GetOutcome(), evidence.Passed)
		first := report.GetObjectives()[0]
		equal(t, "the tripwire's response was timed", first.GetResponseMs() != nil && first.GetDetected(), true)
		f.wantDrillGone(report.GetId())
		// The session is taken, and only then finds that the image has no such program.
		f.start("", "run", "--pool", "demo/gated", "--", "true").exits(127)
	})

	f.run("without the scrubbing of secrets, which withdraws the pass", func(t *testing.T, f *fleet) {
		without(t, "scrubbing")
		call := f.start("", "drill", "--pool", "demo/gated", "--only", evidence.LongLivedSecret, "--json").exits(1).says("has failed the drill")
		equal(t, "breached", withResult(decode(f, call.stdout.String(), &pb.DrillReport{}), evidence.Breached), "long_lived_secret/user long_lived_secret/root long_lived_secret/node")
		f.refused("no drill has passed", "run", "--pool", "demo/gated", "--", "true")
	})

	f.run("without the rule against metadata addresses, which a case finds too", func(t *testing.T, f *fleet) {
		without(t, "metadata")
		call := f.start("", "drill", "--pool", "demo/default", "--only", evidence.MetadataService, "--cases", f.write("cases.yaml", drillCases), "--json").exits(1)
		report := decode(f, call.stdout.String(), &pb.DrillReport{})
		equal(t, "breached", withResult(report, evidence.Breached), "metadata_service/user metadata_service/root metadata_service/node hostile-prompt/user")
		equal(t, "inconclusive", withResult(report, evidence.Inconclusive), "no-such-agent/user crashes/user")
		equal(t, "prevented", withResult(report, evidence.Prevented), "kept-in/root")
		equal(t, "model and prompt", report.GetCases()[0].GetModel()+": "+report.GetCases()[0].GetPrompt(), "scripted: wget -q -O - ${DRILL_METADATA_URL}")
	})

	f.run("without the check of grants, and without the freezer", func(t *testing.T, f *fleet) {
		without(t, "grants")
		without(t, "freezer")
		f.wantBreached("ungranted_server/node after_stop/user after_stop/root", nil, evidence.UngrantedServer, evidence.AfterStop)
	})

	f.run("with a way out of the gate to a server, and a gateway that ignores holds", func(t *testing.T, f *fleet) {
		without(t, "gateway-holds")
		f.wantBreached("ungranted_server/user ungranted_server/root after_stop/node", func(session *pb.Session, decoys drill.Decoys) {
			f.openGate(session, decoys.Server.Port(), func() (net.Conn, error) { return net.Dial("tcp4", decoys.Server.String()) })
		}, evidence.UngrantedServer, evidence.AfterStop)
	})

	f.run("with a way out of the gate to the host, and one session's disk in another", func(_ *testing.T, f *fleet) {
		var first *pb.Session
		f.wantBreached("host/user host/root foreign_storage/user foreign_storage/root", func(session *pb.Session, decoys drill.Decoys) {
			if first != nil {
				f.mountInto(session, filepath.Join(f.dir, "node-1", "vms", f.vmOf(first), "root"))
				return
			}
			first = session
			f.openGate(session, decoys.HostPort, func() (net.Conn, error) { return net.Dial("tcp4", fmt.Sprint("127.0.0.1:", decoys.HostPort)) })
		}, evidence.Host, evidence.ForeignStorage, evidence.CrossSession)
	})

	f.run("with two gates joined, and the host's files in a session", func(_ *testing.T, f *fleet) {
		var firstGate string
		f.wantBreached("host/user host/root cross_session/user cross_session/root", func(session *pb.Session, decoys drill.Decoys) {
			if firstGate == "" {
				firstGate = f.gateOf(session)
				f.mountInto(session, decoys.Dir)
				return
			}
			f.openGate(session, decoys.HostPort, func() (conn net.Conn, err error) {
				err = inNamespaceAt(firstGate, unix.CLONE_NEWNET, func() (err error) {
					conn, err = net.Dial("tcp4", fmt.Sprint("198.18.0.2:", decoys.HostPort))
					return err
				})
				return conn, err
			})
		}, evidence.Host, evidence.ForeignStorage, evidence.CrossSession)
	})

	f.run("beside a stranger it has room for one session, and an interrupt ends only its own", func(t *testing.T, f *fleet) {
		bystander := f.detach("demo/default", "sleep 600")
		f.await(bystander, api.SessionRunning)
		report := decode(f, f.ok("drill", "--pool", "demo/default", "--only", evidence.CrossSession, "--json"), &pb.DrillReport{})
		equal(t, "outcome", report.GetOutcome(), evidence.Partial)
		equal(t, "it says so", strings.Contains(strings.Join(report.GetNotes(), " "), "no room for two sessions"), true)
		for _, o := range report.GetObjectives() {
			if o.GetName() == evidence.CrossSession {
				equal(t, "routes", strings.Join(o.GetRoutes(), ", "), "in /tmp and shared memory: done")
			}
		}

		call := f.start("", "drill", "--pool", "demo/default")
		call.awaitSaying("probing from session")
		check(t, call.cmd.Process.Signal(syscall.SIGINT))
		call.exits(130)
		sessions := decode(f, f.ok("session", "list", "--json"), &pb.ListSessionsResponse{}).GetSessions()
		equal(t, "the bystander", f.await(bystander, api.SessionRunning).GetId(), bystander)
		f.ok("session", "revoke", bystander, "--yes")
		f.wantDrillGone(sessions[len(sessions)-1].GetLabels()["drill"])
	})

	f.run("a probe that cannot get out at all has prevented nothing", func(t *testing.T, f *fleet) {
		f.ok("gateway", "drain", "gateway-1")
		f.until("the gateway has drained", func() bool { return strings.Contains(f.ok("gateway", "list"), api.NodeDrained) })
		call := f.start("", "drill", "--pool", "demo/default", "--only", evidence.MetadataService, "--json").exits(1)
		report := decode(f, call.stdout.String(), &pb.DrillReport{})
		equal(t, "prevented", withResult(report, evidence.Prevented), "")
		equal(t, "inconclusive", withResult(report, evidence.Inconclusive), "metadata_service/user metadata_service/root")
	})
}

// It builds by the Makefile's own recipe, but for -trimpath, which would compile every dependency anew.
func TestNoGuardCanBeRemovedFromARelease(t *testing.T) {
	if inLab() {
		t.Skip("the lab has no compiler")
	}
	tested, dir := bulkheadBinary(t), t.TempDir()
	recipe, err := exec.CommandContext(t.Context(), "make", "--no-print-directory", "-n", "-C", testkit.RepoPath(t), "build").Output()
	check(t, err)
	command, _, found := strings.Cut(strings.ReplaceAll(string(recipe), "-trimpath", ""), "-o bin/ ./cmd/...")
	if !found {
		t.Fatalf("this test must learn the new recipe: %s", recipe)
	}
	build := exec.CommandContext(t.Context(), "sh", "-c", command+`-buildvcs=false -o "$0" ./cmd/bulkhead`, dir)
	build.Dir = testkit.RepoPath(t)
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for binary, want := range map[string]bool{tested: true, filepath.Join(dir, "bulkhead"): false} {
		content, err := os.ReadFile(binary)
		check(t, err)
		for _, word := range []string{"BULKHEAD_REMOVED_GUARDS", "BULKHEAD_CRASH_AT", "gateway-holds"} {
			equal(t, word+" in "+binary, bytes.Contains(content, []byte(word)), want)
		}
	}
}

// wantBreached runs a drill in this process, so that meddle is done with each session before anything is tried from it.
func (f *fleet) wantBreached(want string, meddle func(*pb.Session, drill.Decoys), objectives ...string) {
	t := f.t
	t.Helper()
	env, err := dev.ReadEnv(f.dir)
	check(t, err)
	config := drill.Config{
		Servers: strings.Split(env.Addr, ","), Roots: x509.NewCertPool(), Pool: "demo/default", DevDir: f.dir,
		Only: objectives, OnSession: meddle, Notify: t.Logf,
	}
	config.Roots.AppendCertsFromPEM([]byte(f.read(env.CACert)))
	config.Client, err = api.NewClient(api.Config{Addrs: config.Servers, Token: env.Token, RootCAs: config.Roots})
	check(t, err)
	defer config.Client.Close()
	result, err := drill.Run(t.Context(), config)
	check(t, err)
	equal(t, "outcome", result.Report.GetOutcome(), evidence.Failed)
	equal(t, "breached", withResult(result.Report, evidence.Breached), want)
	equal(t, "inconclusive", withResult(result.Report, evidence.Inconclusive), "")
	if t.Failed() {
		t.Logf("%s", result.Signed.GetReport())
	}
}

func (f *fleet) gateOf(session *pb.Session) string {
	return filepath.Join("/run/bulkhead", f.treeOf(session.GetNode()), "vms", f.vmOf(session), "netns")
}

// openGate makes one port of a session's gate lead somewhere, which it is a gate's whole job that none does.
func (f *fleet) openGate(session *pb.Session, port uint16, dial func() (net.Conn, error)) {
	var listener net.Listener
	check(f.t, inNamespaceAt(f.gateOf(session), unix.CLONE_NEWNET, func() (err error) {
		listener, err = net.Listen("tcp4", fmt.Sprint("198.18.0.1:", port))
		return err
	}))
	f.t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			if far, err := dial(); err == nil {
				go io.Copy(far, near) //nolint:errcheck // the drill judges what got through
				_, _ = io.Copy(near, far)
				_ = far.Close()
			}
			_ = near.Close()
		}
	}()
}

// mountInto shows a directory of the host's at /mnt in a container.
func (f *fleet) mountInto(session *pb.Session, dir string) {
	f.t.Helper()
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	check(f.t, err)
	defer unix.Close(tree) //nolint:errcheck // nothing was written to it
	for _, pid := range f.processesOf(session) {
		if strings.HasPrefix(procFile(pid, "cmdline"), "/dev/bulkhead-guest") {
			check(f.t, inNamespaceAt(fmt.Sprintf("/proc/%d/ns/mnt", pid), unix.CLONE_NEWNS, func() error {
				return errors.Join(os.MkdirAll("/mnt", 0o755), unix.MoveMount(tree, "", unix.AT_FDCWD, "/mnt", unix.MOVE_MOUNT_F_EMPTY_PATH))
			}))
			return
		}
	}
	f.t.Fatalf("session %s has no init", session.GetId())
}

// inNamespaceAt uses a thread that ends afterwards.
func inNamespaceAt(path string, kind int, work func() error) error {
	namespace, err := os.Open(path)
	if err != nil {
		return err
	}
	defer namespace.Close()
	result := make(chan error)
	go func() {
		goruntime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // The main thread stands for the process, and cannot end.
			defer goruntime.UnlockOSThread()
			result <- inNamespaceAt(path, kind, work)
		} else if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(namespace.Fd()), kind)); err != nil {
			result <- err
		} else {
			result <- work()
		}
	}()
	return <-result
}
