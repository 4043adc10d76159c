package chaos

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
)

const (
	realNodeName = "real-node"
	// counter prints 1, 2, 3 and so on.
	counter = `while :; do echo $((n += 1)); sleep 0.1; done`
	burner  = `while :; do :; done & ` + counter
)

// vm is a session in a real VM, under emulation, that uses all the CPU that it is given.
type vm struct {
	session, pool string
	// vmm is its QEMU process.
	vmm int
}

func (v vm) cpuTime() time.Duration { return hosttest.CPUTime(v.vmm) }

func (v vm) awaitRunning(t *testing.T) {
	t.Helper()
	before := v.cpuTime()
	until(t, "the VM of "+v.pool+" gains CPU time", func() bool { return v.cpuTime() > before+100*time.Millisecond })
}

func needVMs(t *testing.T) {
	testkit.NeedCommand(t, "qemu-system-x86_64")
	if _, err := os.Stat(testkit.RepoPath(t, "lib", "bulkhead", "kernel")); err != nil {
		testkit.Missing(t, "the guest kernel; run `make setup`")
	}
	cpus := must(must(host.ReadTopology("/")).Share(nil))
	if !slices.ContainsFunc(cpus, func(cpu host.CPU) bool { return cpu.Core != cpus[0].Core }) {
		testkit.Missing(t, "two physical cores")
	}
}

// addRealNode starts a watchdog and a node agent, and returns the agent.
func (f *fleet) addRealNode() *daemon {
	m, dir := f.addMachine(realNodeName), filepath.Join(f.dir, realNodeName)
	newDaemon(f.t, m, "watchdog", bulkheadBinary(), "node", "watchdog", "--data-dir", dir).start()
	agent := newDaemon(f.t, m, m.name, bulkheadBinary(), "node", "run", "--data-dir", dir, "--name", m.name, "--listen", m.addr(),
		"--addr", strings.Join(addrsOf(f.servers), ","), "--runtime", "microvm", "--accel", "tcg", "--reserved-cpus", "none", "--memory", "2GiB")
	agent.command = append(agent.command, f.joinFlags(m.name, f.joinToken(&pb.Partition{Sensitivity: "internal", Tenancy: "acme"}))...)
	agent.start()
	f.awaitNode(m.name)
	return agent
}

func (f *fleet) boot(pools ...string) (vms []vm) {
	for _, pool := range pools {
		f.addPool(newPool(pool, "internal", 1))
		vms = append(vms, vm{session: f.create(&pb.SessionSpec{Pool: pool, Command: []string{"sh", "-c", burner}}), pool: pool})
	}
	for i := range vms {
		vms[i].vmm = f.vmmOn(int(f.awaitSession(vms[i].session, api.SessionRunning).GetCpus()[0]))
	}
	return vms
}

// vmms finds the real node's QEMU processes.
func (f *fleet) vmms() (pids []int) {
	tree := "/" + hosttest.TreeOf(filepath.Join(f.dir, realNodeName)) + "/"
	for _, entry := range must(os.ReadDir("/proc")) {
		pid, err := strconv.Atoi(entry.Name())
		if err == nil && strings.HasPrefix(procFile(pid, "comm"), "qemu") && strings.Contains(procFile(pid, "cgroup"), tree) && (vm{vmm: pid}).exists() {
			pids = append(pids, pid)
		}
	}
	return pids
}

// vmmOn finds the one that is pinned to a CPU.
func (f *fleet) vmmOn(cpu int) int {
	for _, pid := range f.vmms() {
		if slices.Contains(must(host.ThreadCPUs(pid)), cpu) {
			return pid
		}
	}
	f.t.Fatalf("no VMM runs on CPU %d", cpu)
	return 0
}

// The steps share two VMs, since booting is slow under emulation.
func TestRealVMsThroughFaults(t *testing.T) {
	needVMs(t)
	isolated(t, func() {
		const lease = 3 * time.Second
		f := startFleet(t, 3, "--lease", lease.String(), "--min-isolation", api.IsolationEmulated)
		agent := f.addRealNode()
		vms := f.boot("acme/held", "acme/other")
		held, other := vms[0], vms[1]
		heal := func() {
			f.reconnect()
			agent.revive()
		}

		t.Log("exec and logs work through every server, and carry on when the leader dies")
		f.streamThroughFailover(other)

		for _, c := range []struct {
			name   string
			inject func()
		}{
			{"the node is cut off", func() { f.cutOff(agent.machine) }},
			{"its agent is killed", agent.kill},
			{"its agent gets SIGSTOP", func() { agent.signal(syscall.SIGSTOP) }},
		} {
			t.Logf("%s, and a pool is paused", c.name)
			held.awaitRunning(t)
			c.inject()
			receipt := f.stopUnheard(f.Stops.Pause, held.pool)
			if left := deadlineOf(receipt) - host.Uptime(); left > lease+2*time.Second {
				t.Errorf("the deadline is %s away, which is more than a lease and its margin", left)
			}
			time.Sleep(deadlineOf(receipt) - host.Uptime())
			heldTime, otherTime := held.cpuTime(), other.cpuTime()
			time.Sleep(500 * time.Millisecond) // A VM that could run would do so in this time.
			if gained := held.cpuTime() - heldTime + other.cpuTime() - otherTime; gained != 0 || heldTime == 0 {
				t.Fatalf("the VMs gained %s of CPU time after the deadline", gained)
			}

			heal()
			other.awaitRunning(t)
			f.awaitConfirmation(receipt)
			if gained := held.cpuTime() - heldTime; gained != 0 {
				t.Fatalf("the held VM gained %s of CPU time when its node came back", gained)
			}
			get(f.Stops.Resume(t.Context(), &pb.StopRequest{Scope: poolScope(held.pool)}))(t)
		}

		t.Log("a node that missed a revoke and the resume after it still destroys the VM")
		held.awaitRunning(t)
		f.cutOff(agent.machine)
		receipt := f.stopUnheard(f.Stops.Revoke, held.pool)
		f.stopUnheard(f.Stops.Resume, held.pool)
		heal()
		f.awaitConfirmation(receipt)
		if f.awaitSession(held.session, api.SessionRevoked); held.exists() {
			t.Error("the revoke is confirmed, and the VMM is still there")
		}
		other.awaitRunning(t)

		t.Log("warm VMs are claimed, and sessions park and wake, across a leader's death, a hold and an agent's restart")
		f.takeTurnsThroughFaults(agent, other)

		t.Log("a node that stays away has its sessions lost, and destroys them when it returns")
		f.cutOff(agent.machine)
		for _, s := range f.servers {
			s.kill()
			s.command = append(s.command, "--lost-after", (3 * lease).String())
			s.start()
		}
		if f.awaitSession(other.session, api.SessionLost); !other.exists() {
			t.Error("the VMM went while its node could know nothing")
		}
		heal()
		until(t, "the VMM is gone", func() bool { return !other.exists() })
		f.awaitNode(realNodeName)
		f.awaitSession(other.session, api.SessionLost)
	})
}

// exists does not count a zombie: the VM's first agent was killed, so another process must reap it.
func (v vm) exists() bool { return procFile(v.vmm, "cmdline") != "" }

// procFile is empty for a process that has gone.
func procFile(pid int, name string) string {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(content)
}

// stopUnheard makes a stop that the real node cannot hear of, and demands that the receipt say so.
func (f *fleet) stopUnheard(stop func(context.Context, *pb.StopRequest) (*pb.Receipt, error), pool string) *pb.Receipt {
	f.t.Helper()
	receipt := get(stop(f.t.Context(), &pb.StopRequest{Scope: poolScope(pool), Wait: durationpb.New(250 * time.Millisecond)}))(f.t)
	if parties := receipt.GetParties(); receipt.GetConfirmed() || receipt.GetDeadline() == nil || len(parties) != 1 || parties[0].GetName() != realNodeName || parties[0].GetConfirmed() {
		f.t.Fatalf("the receipt does not name %s as unconfirmed, with a deadline: %v", realNodeName, receipt)
	}
	return receipt
}

func (f *fleet) awaitConfirmation(first *pb.Receipt) {
	f.t.Helper()
	f.poll(func(ctx context.Context) error {
		receipt, err := f.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: first.GetId()})
		if err == nil && !receipt.GetDeadline().AsTime().Equal(first.GetDeadline().AsTime()) {
			f.t.Fatalf("the deadline has moved from %v to %v", first, receipt)
		}
		if err == nil && !receipt.GetConfirmed() {
			err = fmt.Errorf("the receipt is not confirmed: %v", receipt)
		}
		return err
	})
}

// streamThroughFailover follows the session's log and a process of its own through each server.
func (f *fleet) streamThroughFailover(v vm) {
	t := f.t
	ctx, cancel := context.WithCancel(t.Context())
	var following sync.WaitGroup
	defer following.Wait()
	defer cancel()
	var tallies []*tally
	for _, s := range f.servers {
		// A client that knows one server shows that this server relays. Only the leader's needs others.
		client := f.newClient(time.Minute, s)
		request := &pb.StartProcessRequest{Session: v.session, Process: s.name, Command: []string{"sh", "-c", counter}}
		get(client.Guest.StartProcess(ctx, request))(t)
		if s == f.awaitServers() {
			client = f.newClient(time.Minute, f.startingAt(s)...)
		}
		for _, process := range []string{api.MainProcess, s.name} {
			output := &tally{}
			tallies = append(tallies, output)
			following.Go(func() {
				if code, err := client.Attach(ctx, v.session, process, api.AttachOptions{Stdout: output}); ctx.Err() == nil {
					t.Errorf("following %s through %s ended with code %d: %v", process, s, code, err)
				}
			})
		}
	}
	awaitMore := func() {
		goals := make([]int, len(tallies))
		for i, output := range tallies {
			goals[i] = output.count() + 5
		}
		for i, output := range tallies {
			until(t, "output arrives", func() bool { return output.count() >= goals[i] })
		}
	}
	awaitMore()
	f.awaitServers().kill()
	get(f.Sessions.GetSession(ctx, &pb.GetSessionRequest{Id: v.session}))(t)
	awaitMore()
	f.heal()
	f.awaitServers()
}

// tally takes a counter's output, and refuses a number that is missing or repeated.
type tally struct {
	mu      sync.Mutex
	last    int
	partial string
}

func (c *tally) Write(data []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	lines := strings.Split(c.partial+string(data), "\n")
	c.partial = lines[len(lines)-1]
	for _, line := range lines[:len(lines)-1] {
		if c.last++; line != strconv.Itoa(c.last) {
			return 0, fmt.Errorf("line %d is %q", c.last, line)
		}
	}
	return len(data), nil
}

func (c *tally) count() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last
}
