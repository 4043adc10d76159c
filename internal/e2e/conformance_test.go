package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
)

const conformanceFleet = `
tenants: [{name: demo}]
pools:
  - {name: small, tenant: demo, sensitivity: internal, image: "builtin:busybox", memory: 256MiB, disk: 32MiB, artifacts: {paths: [/work/result]}}
`

// untilGo is an exec that lasts until a file appears in the guest.
const untilGo = "echo waiting >&2; until rm /tmp/go 2>/dev/null; do sleep 0.5; done; echo done"

// TestConformance is what every runtime must do. A boot is slow in the lab, so few VMs serve all steps.
func TestConformance(t *testing.T) {
	t.Parallel()
	needScanner(t)
	onEachRuntime(t, func(_ *testing.T, f *fleet) {
		f.ok("apply", "-f", f.write("fleet.yaml", conformanceFleet))
		f.run("a warm VM is claimed once, parks, and wakes on other cores", func(t *testing.T, f *fleet) { f.checkDensity(t) })
		var subject, stranger *pb.Session
		f.run("two strangers start", func(_ *testing.T, f *fleet) { subject, stranger = f.startPair() })
		f.run("isolation and size", func(t *testing.T, f *fleet) { f.checkMachine(t, subject) })
		f.run("every host thread is inside the session's own whole core", func(t *testing.T, f *fleet) { f.checkCores(t, subject, stranger) })
		f.workInGuest(subject.GetId())
		f.run("it reaches what is granted, and nothing else", func(t *testing.T, f *fleet) { f.checkEgress(t, subject.GetId()) })
		f.run("a pause keeps the processes, and the clock is right after it", func(t *testing.T, f *fleet) { f.checkPause(t, subject, stranger) })
		f.run("a restart of the agent keeps sessions, cores, holds and clients", func(t *testing.T, f *fleet) { f.checkRestart(t, subject, stranger) })
		f.run("a cpuset that is changed from outside is restored", func(t *testing.T, f *fleet) { f.checkDrift(t, subject, stranger) })

		f.run("a revoke during a pause lets nothing run, and leaves nothing", func(t *testing.T, f *fleet) {
			f.stopScope("session", "pause", subject.GetId())
			f.wantFrozen(subject)
			vm, processes, counted := f.vmOf(subject), f.processesOf(subject), f.count(subject.GetId())
			f.stopScope("session", "revoke", subject.GetId())
			if left := f.traces("node-1", vm); len(left) > 0 || slices.ContainsFunc(processes, alive) {
				t.Errorf("the revoke is confirmed, and the host still has %v, or one of the processes %v", left, processes)
			}
			equal(t, "count", f.count(subject.GetId()), counted)
		})

		f.run("when the VMM dies the session fails, and loses its identity and its cores", func(t *testing.T, f *fleet) {
			f.ok("identity", "jwt", stranger.GetId(), "--dest", "tickets")
			processes := f.processesOf(stranger)
			check(t, syscall.Kill(f.vmm(stranger), syscall.SIGKILL))
			equal(t, "the reason names the VMM", strings.Contains(f.await(stranger.GetId(), api.SessionFailed).GetReason(), "VMM"), true)
			f.refused("failed", "identity", "jwt", stranger.GetId(), "--dest", "tickets")
			f.wantNoVMs("node-1")
			equal(t, "a helper process is left", slices.ContainsFunc(processes, alive), false)
			equal(t, "free cores", f.node("node-1").GetFreeCores(), 2)
		})

		f.run("run takes stdin, streams, and passes on the code and the artifact of a graceful stop", func(t *testing.T, f *fleet) {
			c := f.start("shout\n", "run", "--pool", "demo/small", "--", "sh", "-c",
				"trap 'echo bye | tee result; exit 9' TERM; tr a-z A-Z; seq 20000 >&2; while :; do sleep 1; done")
			c.awaitSaying("\n19999\n20000\n")
			check(t, c.cmd.Process.Signal(os.Interrupt))
			equal(t, "stdout", c.exits(9).stdout.String(), "SHOUT\nbye\n")
			equal(t, "free cores once run has returned", f.node("node-1").GetFreeCores(), 2)
			f.wantNoVMs("node-1")

			artifacts := decode(f, f.ok("artifact", "list", "--json"), &pb.ListArtifactsResponse{}).GetArtifacts()
			if len(artifacts) != 1 || artifacts[0].GetState() != api.ArtifactClean {
				t.Fatalf("the artifacts are %v, want a clean one, and none of the revoked session", artifacts)
			}
			equal(t, "the artifact", f.ok("artifact", "get", artifacts[0].GetId(), "-"), "bye\n")
		})
	})
}

// startPair fills the node with counters of two tenants.
func (f *fleet) startPair() (subject, stranger *pb.Session) {
	f.t.Helper()
	script := leaveMarkers
	if f.guestCachesWrites {
		script += "sync; "
	}
	first := f.detach("demo/small", script+counter, "-e", "GREETING=a,b=c", "--file", f.write("note", "from the host")+":/work/in/note")
	second := f.detach("acme/support", counter)
	return f.await(first, api.SessionRunning), f.await(second, api.SessionRunning)
}

func (f *fleet) checkMachine(t *testing.T, session *pb.Session) {
	equal(t, "isolation", session.GetIsolation(), f.isolation)
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", f.vmm(session)))
	holdsKVM := slices.ContainsFunc(descriptors, func(fd string) bool { target, _ := os.Readlink(fd); return target == "anon_inode:kvm-vm" })
	equal(t, "the VMM holds a KVM machine", holdsKVM, f.isolation == api.IsolationKVM)

	const bootID = "/proc/sys/kernel/random/boot_id"
	isVM := f.isolation != api.IsolationProcess
	equal(t, "it has a kernel of its own", f.exec(session.GetId(), "cat "+bootID) != f.read(bootID), isVM)
	if !isVM {
		return
	}
	var vcpus, memoryMiB int
	_, err := fmt.Sscan(f.exec(session.GetId(), `grep -c ^processor /proc/cpuinfo; awk '/^MemTotal/ { print int($2 / 1024) }' /proc/meminfo`), &vcpus, &memoryMiB)
	check(t, err)
	// The kernel keeps part of the memory for itself, and under Kata 64 MiB more for bounce buffers.
	if vcpus != 1 || memoryMiB > 256 || memoryMiB <= 128 {
		t.Errorf("the guest has %d vCPUs and %d MiB, want 1 and most of 256", vcpus, memoryMiB)
	}
}

func (f *fleet) checkCores(t *testing.T, subject, stranger *pb.Session) {
	f.wantApart(subject, stranger)
	core, err := f.topology.Share(cpusOf(subject).List())
	check(t, err) // It refuses half a core.
	if inLab() {
		equal(t, "threads of a session with one vCPU", len(core), 2)
	}
	f.wantHelpers(subject)
}

func (f *fleet) wantHelpers(session *pb.Session) {
	f.t.Helper()
	var names []string
	for _, pid := range f.processesOf(session) {
		names = append(names, procFile(pid, "comm"))
	}
	for _, helper := range f.helpers {
		if !slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, helper) }) {
			f.t.Errorf("%s is not among the processes that were checked: %v", helper, names)
		}
	}
}

func (f *fleet) checkPause(t *testing.T, subject, stranger *pb.Session) {
	id, vmm := subject.GetId(), f.vmm(subject)
	attached := f.start("", "session", "exec", id, "--", "sh", "-c", untilGo)
	attached.awaitSaying("waiting")
	f.wantRunning(subject)
	f.stopScope("pool", "pause", "demo/small")
	paused, used := time.Now(), hosttest.CPUTime(vmm)
	attached.awaitSaying("paused")
	f.wantFrozen(subject)
	f.awaitCounting(stranger.GetId())

	f.run("a capture has its disk and its memory, and does not let it run", func(t *testing.T, f *fleet) {
		digests := f.saveCapture("session", "capture", id)
		equal(t, "CPU time after the capture", hosttest.CPUTime(vmm), used)
		f.awaitCaptureEvents(id, "read ok sha256:"+digests["memory.raw"])
	})

	if f.containerd != nil {
		// A shim that was frozen with its VM would be dropped by the next containerd.
		f.containerd.Stop()
		f.awaitNode("node-1", api.NodeUnfit)
		f.containerd.Restart()
		f.awaitNode("node-1", api.NodeReady)
	}
	// The length of the pause is the very thing under test.
	time.Sleep(time.Until(paused.Add(f.longPause)))
	equal(t, "CPU time after the pause", hosttest.CPUTime(vmm), used)
	f.stopScope("pool", "resume", "demo/small")

	before := time.Now().Unix()
	now, err := strconv.ParseInt(strings.TrimSpace(f.exec(id, "date +%s; touch /tmp/go")), 10, 64)
	check(t, err)
	if now < before-int64(f.longPause/2/time.Second) || now > time.Now().Unix() {
		t.Errorf("after a pause of %s the guest's clock says %d, and the host's %d", f.longPause, now, before)
	}
	equal(t, "the exec that spanned the pause", attached.exits(0).stdout.String(), "done\n")
	f.awaitCounting(id)
	equal(t, "the VMM", f.vmm(subject), vmm)
}

func (f *fleet) checkRestart(t *testing.T, subject, stranger *pb.Session) {
	attached := f.start("", "session", "exec", subject.GetId(), "--", "sh", "-c", untilGo)
	attached.awaitSaying("waiting")
	f.stopScope("session", "pause", stranger.GetId())
	used := hosttest.CPUTime(f.vmm(stranger))
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		f.signal("node-1", signal)
		f.awaitDeath("node-1")
		f.restart("node-1")
		f.awaitCounting(subject.GetId())
		for _, was := range []*pb.Session{subject, stranger} {
			equal(t, "CPUs", cpusOf(f.session(was.GetId())).String(), cpusOf(was).String())
		}
		f.wantApart(subject, stranger)
	}
	equal(t, "CPU time of the held session", hosttest.CPUTime(f.vmm(stranger)), used)
	f.stopScope("session", "resume", stranger.GetId())
	f.awaitCounting(stranger.GetId())
	f.exec(subject.GetId(), "touch /tmp/go")
	equal(t, "the exec that spanned the restarts", attached.exits(0).stdout.String(), "done\n")
}

func (f *fleet) checkDrift(t *testing.T, subject, stranger *pb.Session) {
	groups := f.traces("node-1", f.vmOf(subject))["cgroup"]
	at := slices.IndexFunc(groups, func(dir string) bool { _, err := os.Stat(filepath.Join(dir, "cpuset.cpus")); return err == nil })
	file, log := filepath.Join(groups[at], "cpuset.cpus"), filepath.Join(f.dir, "node-1.log")
	repairs := strings.Count(f.read(log), "affinity_repaired")
	check(t, os.WriteFile(file, []byte(cpusOf(subject).Union(cpusOf(stranger)).String()), 0))
	f.until("the node has told of it", func() bool { return strings.Count(f.read(log), "affinity_repaired") > repairs })
	equal(t, "cpuset", strings.TrimSpace(f.read(file)), cpusOf(subject).String())
	f.wantApart(subject, stranger)
}
