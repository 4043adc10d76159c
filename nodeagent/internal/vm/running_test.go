package vm_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm/vmtest"
)

// Boots are slow, so these checks share two VMs. The last ones end them.
func TestRunningVMs(t *testing.T) {
	inherited, err := unix.MemfdCreate("inherited", 0)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Close(inherited)) })
	// A number this high is not overwritten by the VMM's own descriptors.
	leaky, err := unix.FcntlInt(uintptr(inherited), unix.F_DUPFD, 200)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Close(leaky)) })

	n := newNode(t)
	spec, otherSpec := n.spec(), n.spec()
	otherSpec.VCPUs, otherSpec.DiskMiB, otherSpec.CPUs = 2, 1024, hostCPUs(t)
	rootDisk := filepath.Join(n.config.StateDir, "vms", spec.ID, "image", "root.ext4")
	v, other := n.boot(spec), n.boot(otherSpec)
	pid, otherPID := n.pid(spec.ID), n.pid(otherSpec.ID)
	pristine := read(t, rootDisk)

	t.Run("runs commands in a usable machine", func(t *testing.T) {
		if output, code := vmtest.Run(t, v, "echo hello; exit 7"); output != "hello" || code != 7 {
			t.Errorf("got %q and status %d, want hello and 7", output, code)
		}
		if got := v.Isolation(); got != vm.Emulated {
			t.Errorf("Isolation = %q, want emulated", got)
		}
		wantOutput(t, other, "nproc", "2")
		wantOutput(t, v, "stat -c %a / /tmp /dev/shm /dev/null", "755\n1777\n1777\n666")
		wantOutput(t, v, "test -c /dev/pts/ptmx && test -d /sys/block && echo piped | cat /dev/stdin", "piped")
		wantOutput(t, v, "cat /etc/resolv.conf; grep -c localhost /etc/hosts", "nameserver "+guestproto.GateAddr.String()+"\n2")
		wantOutput(t, v, "ip route | grep default | cut -d' ' -f3", guestproto.GateAddr.String())
		wantOutput(t, v, "head -c 32 /dev/random | wc -c", "32")
	})

	t.Run("every VMM thread is held to the session's cores", func(t *testing.T) {
		for _, thread := range threads(t, pid) {
			if got, want := thread["Cpus_allowed_list"], strconv.Itoa(spec.CPUs[0]); got != want {
				t.Errorf("thread %s may run on CPUs %s, want %s", thread["Pid"], got, want)
			}
		}
		if repaired, err := v.Confine(); repaired || err != nil {
			t.Errorf("Confine = %v, %v with no drift", repaired, err)
		}
	})

	t.Run("the VMM is unprivileged", func(t *testing.T) {
		const none = "0000000000000000"
		ids := threads(t, pid)[0]["Uid"]
		if uid := strings.Fields(ids)[0]; uid == "0" || ids != strings.Join([]string{uid, uid, uid, uid}, " ") {
			t.Errorf("the VMM's uids are %s", ids)
		}
		if ids == threads(t, otherPID)[0]["Uid"] {
			t.Errorf("two VMMs share the uids %s", ids)
		}
		for _, thread := range threads(t, pid) {
			for field, want := range map[string]string{
				"Uid": ids, "Gid": ids, "Groups": "", "NoNewPrivs": "1", "Seccomp": "2",
				"CapInh": none, "CapPrm": none, "CapEff": none, "CapBnd": none, "CapAmb": none,
			} {
				if thread[field] != want {
					t.Errorf("thread %s has %s %q, want %q", thread["Pid"], field, thread[field], want)
				}
			}
		}
		if links := read(t, fmt.Sprintf("/proc/%d/net/dev", pid)); strings.Contains(links, "eth") || strings.Contains(links, "tap") {
			t.Errorf("the VMM's network namespace has links:\n%s", links)
		}
		if target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", pid, leaky)); target != "" {
			t.Errorf("the VMM inherited a descriptor for %s", target)
		}
		if session, err := unix.Getsid(pid); session != pid {
			t.Errorf("the VMM is in session %d (%v), want its own", session, err)
		}
	})

	t.Run("the guest reaches only what listens in its gate", func(t *testing.T) {
		listener := listenInGate(t, filepath.Join(n.config.RunDir, "vms", spec.ID, "netns"))
		port := listener.Addr().(*net.TCPAddr).Port
		go func() {
			if conn, err := listener.Accept(); err == nil {
				fmt.Fprintln(conn, "reached")
				_ = conn.Close()
			}
		}()
		wantOutput(t, v, fmt.Sprintf("nc -w 30 %s %d", guestproto.GateAddr, port), "reached")
		check(t, listener.Close())
		for _, address := range []string{guestproto.GateAddr.String(), "198.19.0.7"} {
			if output, code := vmtest.Run(t, v, fmt.Sprintf("nc -w 30 %s %d", address, port)); code == 0 || !strings.Contains(output, "refused") {
				t.Errorf("with nothing listening at %s: %q, status %d", address, output, code)
			}
		}
	})

	t.Run("the scratch disk is bounded and the image unchanged", func(t *testing.T) {
		wantOutput(t, v, "echo changed >/etc/passwd && rm /bin/yes && mv /usr /moved && cat /etc/passwd", "changed")
		if output, code := vmtest.Run(t, v, "dd if=/dev/zero of=/big bs=1M count=64; sync"); !strings.Contains(output, "No space left") {
			t.Errorf("writing 64 MiB to a 32 MiB disk gave %q, status %d", output, code)
		}
		scratch, err := os.Stat(filepath.Join(n.config.StateDir, "vms", spec.ID, "scratch.ext4"))
		check(t, err)
		if scratch.Size() != int64(spec.DiskMiB)<<20 {
			t.Errorf("the scratch disk has %d bytes, want %d MiB", scratch.Size(), spec.DiskMiB)
		}
		wantOutput(t, v, "rm /big; { echo x | dd of=$(awk '/root/ {print FILENAME}' /sys/block/*/serial | sed 's,/sys/block,/dev,;s,/serial,,') conv=fsync; } 2>&1 | grep -c 'not permitted\\|Read-only'", "1")
		if read(t, rootDisk) != pristine {
			t.Error("the root image changed")
		}
		wantOutput(t, other, "ls -d /bin/yes /usr; grep -c ^root /etc/passwd", "/bin/yes\n/usr\n1")
	})

	t.Run("writing more than the memory limit does not kill the VMM", func(t *testing.T) {
		wantOutput(t, other, "dd if=/dev/zero of=/big bs=1M count=320 conv=fsync 2>/dev/null && stat -c %s /big", strconv.Itoa(320<<20))
	})

	t.Run("a frozen VMM gains no CPU time", func(t *testing.T) {
		vmtest.Start(t, v, "while :; do :; done")
		vmtest.Start(t, other, "while :; do :; done")
		check(t, v.Freeze(t.Context()))
		if frozen, err := v.Frozen(); !frozen {
			t.Fatalf("Frozen = false, %v", err)
		}
		before := cpuTicks(t, pid)
		awaitProgress(t, otherPID)
		if after := cpuTicks(t, pid); after != before {
			t.Errorf("a frozen VMM went from %d to %d ticks", before, after)
		}
		check(t, v.Thaw())
		awaitProgress(t, pid)
		wantOutput(t, v, "echo awake", "awake")
	})

	t.Run("destroying a frozen VM leaves nothing", func(t *testing.T) {
		check(t, v.Freeze(t.Context()))
		check(t, v.Destroy(t.Context()))
		n.checkGone(spec.ID, pid)
		wantError(t, ended(t, v), "destroyed")
		check(t, v.Destroy(t.Context()))
	})

	t.Run("killing the VMM ends the VM with a reason", func(t *testing.T) {
		sleeper := vmtest.Start(t, other, "sleep 1000")
		waited := make(chan error)
		go func() {
			_, err := other.Guest().Wait(t.Context(), sleeper)
			waited <- err
		}()
		check(t, unix.Kill(otherPID, unix.SIGKILL))
		wantError(t, ended(t, other), "killed by SIGKILL")
		if <-waited == nil {
			t.Error("a call to a dead guest succeeded")
		}
		check(t, other.Destroy(t.Context()))
		n.checkGone(otherSpec.ID, otherPID)
	})
}

func listenInGate(t *testing.T, path string) *net.TCPListener {
	t.Helper()
	namespace, err := netns.GetFromPath(path)
	check(t, err)
	defer namespace.Close()
	var listener *net.TCPListener
	failed := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := netns.Get()
		if err == nil {
			err = netns.Set(namespace)
		}
		if err == nil {
			listener, err = net.ListenTCP("tcp4", nil)
			err = errors.Join(err, netns.Set(home), home.Close())
		}
		failed <- err
	}()
	check(t, <-failed)
	t.Cleanup(func() { _ = listener.Close() }) // The test may have closed it.
	return listener
}

// cpuTicks is the user and system time of a process, in hundredths of a second.
func cpuTicks(t *testing.T, pid int) (ticks int) {
	t.Helper()
	_, stat, _ := strings.Cut(read(t, fmt.Sprintf("/proc/%d/stat", pid)), ") ")
	for _, field := range strings.Fields(stat)[11:13] {
		n, err := strconv.Atoi(field)
		check(t, err)
		ticks += n
	}
	return ticks
}

func awaitProgress(t *testing.T, pid int) {
	t.Helper()
	target := cpuTicks(t, pid) + 30
	testkit.Eventually(t, func() error {
		if cpuTicks(t, pid) < target {
			return fmt.Errorf("process %d is not running", pid)
		}
		return nil
	})
}
