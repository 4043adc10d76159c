package containerd_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm/vmtest"
)

// One VM goes through everything, since Kata takes a minute to boot in the lab.
func TestLifecycle(t *testing.T) {
	onEachShim(t, func(t *testing.T, n *node) {
		check(t, n.runtime.Check(t.Context()))
		spec := n.spec()
		v := n.boot(spec)
		if v.Isolation() != n.runtime.Isolation() {
			t.Errorf("the host sees %s isolation", v.Isolation())
		}
		checkSize(t, n, v, spec)
		checkRoot(t, v)
		checkClock(t, n, v)
		checkPlacement(t, n, spec)
		wantOutput(t, v, "ip -o link | wc -l; ip route | grep -c '^default via 198.18.0.1'; nc 198.18.0.1 80 2>&1 | grep -c refused", "2\n1\n1")

		const findSleeper = "until pidof sleep; do :; done"
		vmtest.Start(t, v, "exec sleep 100000")
		sleeper := sh(t, v, findSleeper)
		check(t, v.Freeze(t.Context()))
		checkOnlyShimIsAwake(t, n, spec.ID)

		// The node agent and containerd both restart during the pause.
		n.daemon.Stop()
		n.restart()
		v, err := n.Adopt(spec)
		check(t, err)
		n.daemon.Restart()
		if tasks := n.daemon.List("tasks"); !slices.Equal(tasks, []string{spec.ID}) {
			t.Errorf("after its restart containerd has the tasks %v", tasks)
		}
		if frozen, err := v.Frozen(); !frozen || v.Isolation() != n.runtime.Isolation() {
			t.Errorf("after adoption, frozen is %v (%v) and isolation %s", frozen, err, v.Isolation())
		}
		check(t, v.Thaw())
		wantOutput(t, v, findSleeper, sleeper)

		check(t, v.Freeze(t.Context()))
		processes := n.members(spec.ID)
		check(t, v.Destroy(t.Context()))
		n.checkGone(spec.ID, processes)
	})
}

// Kata's own default is one vCPU, so only another number shows that ours is heeded.
func TestTwoVCPUs(t *testing.T) {
	cpus, err := host.AllowedCPUs()
	if len(cpus) < 2 {
		testkit.Missing(t, "two CPUs (%v)", err)
	}
	onEachShim(t, func(t *testing.T, n *node) {
		spec := n.spec()
		spec.VCPUs, spec.CPUs = 2, cpus[len(cpus)-2:]
		checkSize(t, n, n.boot(spec), spec)
		checkPlacement(t, n, spec)
	})
}

func checkSize(t *testing.T, n *node, v *vm.VM, spec vm.Spec) {
	t.Helper()
	wantOutput(t, v, "nproc", strconv.Itoa(spec.VCPUs))
	if !n.isKata() {
		return
	}
	wantOutput(t, v, "grep -c ^processor /proc/cpuinfo", strconv.Itoa(spec.VCPUs))
	// The firmware's map has all the memory but for the holes below 1 MiB and a few tables.
	const lastByte = `cd /sys/firmware/memmap; for e in *; do [ "$(cat $e/type)" != "System RAM" ] || echo $(($(cat $e/end))); done | sort -n | tail -1`
	wantOutput(t, v, fmt.Sprintf("echo $(( $(%s) / 1048576 + 1 ))", lastByte), strconv.Itoa(spec.MemoryMiB))
	if sh(t, v, "cat /proc/sys/kernel/random/boot_id") == strings.TrimSpace(proc(1, "root/proc/sys/kernel/random/boot_id")) {
		t.Error("the guest runs on the host's kernel")
	}
	if status := proc(n.vmm(spec.ID), "status"); !strings.Contains(status, "Seccomp:\t2") {
		t.Error("QEMU has no seccomp filter")
	}
}

func checkRoot(t *testing.T, v *vm.VM) {
	t.Helper()
	wantOutput(t, v, "stat -c %a / /tmp; cat /etc/resolv.conf", "755\n1777\nnameserver 198.18.0.1")
	wantOutput(t, v, "mv /etc /etc2 && mv /etc2 /etc && echo renamed", "renamed")
	wantOutput(t, v, "dd if=/dev/zero of=/big bs=1M count=20 2>&1 | grep -c 'No space left'; rm /big", "1")
	wantOutput(t, v, "chmod 755 /dev/bulkhead-guest 2>&1 | grep -c Read-only", "1")
}

func checkClock(t *testing.T, n *node, v *vm.VM) {
	t.Helper()
	if !n.isKata() {
		// The capability is checked first, so that this test cannot be what sets the host's clock.
		const capSysTime = 25
		bounding, err := strconv.ParseUint(sh(t, v, "awk '/^CapBnd/ {print $2}' /proc/1/status"), 16, 64)
		if err != nil || bounding>>capSysTime&1 == 1 {
			t.Fatalf("the container's capabilities are %x (%v), which lets it set the host's clock", bounding, err)
		}
		check(t, v.Guest().SetClock(t.Context(), time.Now()))
		return
	}
	check(t, v.Guest().SetClock(t.Context(), time.Date(2100, 6, 1, 0, 0, 0, 0, time.UTC)))
	wantOutput(t, v, "date +%Y; hostname", "2100\ns-1")
}

// checkPlacement looks for the VM's processes by what they are, not by where they should be.
func checkPlacement(t *testing.T, n *node, spec vm.Spec) {
	t.Helper()
	members, vmm := n.members(spec.ID), n.vmm(spec.ID)
	t.Logf("the cgroup holds %v", members)
	n.member(spec.ID, "containerd-shim")
	if n.isKata() {
		n.member(spec.ID, "virtiofsd")
	}
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		name := strings.TrimSpace(proc(pid, "comm"))
		named := slices.Contains([]string{"vhost-", "kvm-pit/", "kvm-nx-lpage-recovery-"}, strings.TrimSuffix(name, strconv.Itoa(vmm)))
		if members[pid] == "" && !named && !strings.Contains(proc(pid, "cmdline"), spec.ID) {
			continue
		}
		threads, _ := os.ReadDir(dir + "/task")
		for _, thread := range threads {
			tid, _ := strconv.Atoi(thread.Name())
			if cpus, err := host.ThreadCPUs(tid); err == nil && !slices.Equal(cpus, spec.CPUs) {
				t.Errorf("thread %d of %s may run on CPUs %v, want %v", tid, name, cpus, spec.CPUs)
			}
		}
	}
}

func checkOnlyShimIsAwake(t *testing.T, n *node, id string) {
	t.Helper()
	for pid, name := range n.members(id) {
		inFreezer := strings.Contains(proc(pid, "cgroup"), "/"+id+"/vm/") && !strings.Contains(proc(pid, "cgroup"), "/"+id+"/awake")
		if inFreezer == (name == "containerd-shim") {
			t.Errorf("%s is in the cgroups\n%s", name, proc(pid, "cgroup"))
		}
	}
}

func TestKilledVMMEndsTheVMWhileContainerdIsDown(t *testing.T) {
	onEachShim(t, func(t *testing.T, n *node) {
		spec := n.spec()
		v := n.boot(spec)
		processes := n.members(spec.ID)
		n.daemon.Stop()
		wantError(t, n.runtime.Check(t.Context()), "systemctl start containerd")
		wantOutput(t, v, "echo still here", "still here")

		vmm, err := os.FindProcess(n.vmm(spec.ID))
		check(t, err)
		check(t, vmm.Kill())
		<-v.Done()
		wantError(t, v.Err(), "the VMM exited or was killed")
		check(t, v.Destroy(t.Context()))
		n.checkGone(spec.ID, processes)

		n.daemon.Restart()
		if left := n.daemon.List("containers"); !slices.Equal(left, []string{spec.ID}) {
			t.Errorf("containerd has the containers %v, want the one that it was down for", left)
		}
		n.restart()
		check(t, n.runtime.Check(t.Context()))
		n.checkGone(spec.ID, nil)
		if entries, err := os.ReadDir(filepath.Join(n.config.StateDir, "containerd")); len(entries) > 0 || err != nil {
			t.Errorf("the runtime's directory still has %v (%v)", entries, err)
		}
	})
}

func TestFreezeAndDestroyInMidBoot(t *testing.T) {
	onEachShim(t, func(t *testing.T, n *node) {
		spec := n.spec()
		v := n.create(spec)
		booted := make(chan error, 1)
		go func() { booted <- v.Boot(t.Context()) }()
		testkit.Eventually(t, func() error {
			// Under Kata these are the shim, virtiofsd's two and QEMU.
			if members := n.members(spec.ID); len(members) == 0 || n.isKata() && len(members) < 4 {
				return fmt.Errorf("the cgroup holds only %v", members)
			}
			return nil
		})
		check(t, v.Freeze(t.Context()))
		processes := n.members(spec.ID)
		for pid, name := range processes {
			if cgroups := proc(pid, "cgroup"); name != "containerd-shim" && !strings.Contains(cgroups, spec.ID+"/vm/") {
				t.Errorf("%s is not frozen; its cgroups are\n%s", name, cgroups)
			}
		}
		check(t, v.Destroy(t.Context()))
		t.Log("Boot returned:", <-booted)
		n.checkGone(spec.ID, processes)
	})
}

// Each round gives the boot a little longer, until it finishes.
func TestWipeClearsEveryHalfMadeState(t *testing.T) {
	n := newNode(t, runc)
	growth := 1.5
	if os.Getenv("BULKHEAD_LAB") != "" {
		growth = 3 // A round takes seconds there.
	}
	for patience := time.Millisecond; ; patience = time.Duration(growth * float64(patience)) {
		spec := n.spec()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		err := n.create(spec).Boot(ctx)
		cancel()
		if err != nil && !errors.Is(err, context.DeadlineExceeded) {
			t.Fatal(err)
		}
		processes := n.members(spec.ID)
		n.wipe()
		n.checkGone(spec.ID, processes)
		if trees, _ := filepath.Glob("/sys/fs/cgroup/*/" + n.config.Name); len(trees) > 0 {
			t.Errorf("left behind: %v", trees)
		}
		if err == nil {
			return
		}
		n.restart()
	}
}

func TestNothingStartsUntilTheThaw(t *testing.T) {
	n := newNode(t, runc)
	spec := n.spec()
	v := n.create(spec)
	check(t, v.Freeze(t.Context()))
	booted := make(chan error, 1)
	go func() { booted <- v.Boot(t.Context()) }()
	testkit.Eventually(t, func() error {
		_, err := os.Stat(filepath.Join(n.config.StateDir, "vms", spec.ID, "init"))
		return err
	})
	if containers, members := n.daemon.List("containers"), n.members(spec.ID); len(containers)+len(members) > 0 {
		t.Errorf("a frozen VM has the containers %v and the processes %v", containers, members)
	}
	check(t, v.Thaw())
	check(t, <-booted)
}

func TestBootWithoutContainerdNamesTheFix(t *testing.T) {
	n := newNode(t, runc)
	n.daemon.Stop()
	n.restart()
	spec := n.spec()
	v := n.create(spec)
	wantError(t, v.Boot(t.Context()), "systemctl start containerd")
	check(t, v.Destroy(t.Context()))
	n.checkGone(spec.ID, nil)
}

// A boaster claims more isolation than it gives, as would a shim whose VMM fell back to emulation.
type boaster struct{ vm.Runtime }

func (boaster) Isolation() vm.Isolation { return vm.KVM }

// The servers place sessions by what a node's runtime claims, so no command may start on less.
func TestAVMWithLessIsolationThanClaimedDoesNotBoot(t *testing.T) {
	n := newNode(t, runc)
	check(t, n.Close())
	config := n.hostConfig()
	config.Runtime = boaster{n.runtime}
	var err error
	n.Host, err = vm.NewHost(config)
	check(t, err)

	spec := n.spec()
	v := n.create(spec)
	wantError(t, v.Boot(t.Context()), "the runtime claims kvm isolation, but the host sees")
	check(t, v.Destroy(t.Context()))
	n.checkGone(spec.ID, nil)
}
