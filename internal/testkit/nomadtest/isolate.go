package nomadtest

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// isolatedEnv names the test that this process was started, in new namespaces, to run.
const isolatedEnv = "BULKHEAD_TEST_NOMAD"

// Isolate runs a top-level test again, in a process whose network namespace has only loopback and
// whose mounts are its own. It returns true in that process, and false in the first, which has then
// passed on the outcome and must return. The new process gets env as well as this one's environment.
func Isolate(t *testing.T, env ...string) bool {
	t.Helper()
	if os.Getenv(isolatedEnv) == t.Name() {
		checkIsolated(t)
		check(t, raiseLoopback())
		// Cut off from the host's mounts already, and now shared anew, as containerd's shims need.
		check(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""))
		return true
	}
	testkit.NeedRoot(t)
	testkit.NeedCommand(t, "nomad")
	self, err := os.Executable()
	check(t, err)
	args := []string{"-test.v", "-test.run=^" + regexp.QuoteMeta(t.Name()) + "$"}
	if deadline, ok := t.Deadline(); ok {
		args = append(args, fmt.Sprint("-test.timeout=", time.Until(deadline)*19/20))
	}
	cmd := exec.Command(self, args...)
	cmd.Env = slices.Concat(os.Environ(), env, []string{isolatedEnv + "=" + t.Name()})
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	cmd.WaitDelay = time.Second
	runtime.LockOSThread() // Pdeathsig follows the thread.
	defer runtime.UnlockOSThread()
	output, err := cmd.CombinedOutput()
	t.Logf("in its namespaces:\n%s", output)
	switch {
	case err != nil:
		t.Fatalf("the test failed in its namespaces: %v", err)
	case bytes.Contains(output, []byte("--- SKIP: "+t.Name()+" ")):
		t.SkipNow()
	case !bytes.Contains(output, []byte("--- PASS: "+t.Name()+" ")):
		t.Fatal("the test did not run in its namespaces; call Isolate from a top-level test")
	}
	return false
}

// checkIsolated asks the kernel too, since anyone can set a variable.
func checkIsolated(t testing.TB) {
	t.Helper()
	test, _, _ := strings.Cut(t.Name(), "/")
	if os.Getenv(isolatedEnv) != test {
		t.Fatal("Nomad runs only in namespaces of its own; begin the test with nomadtest.Isolate")
	}
	check(t, OnlyLoopback())
}

// OnlyLoopback fails if Nomad could reach anything from this process's network namespace.
func OnlyLoopback() error {
	interfaces, err := net.Interfaces()
	if slices.ContainsFunc(interfaces, func(i net.Interface) bool { return i.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp }) {
		return errors.New("cannot run Nomad where there is any network but loopback")
	}
	return err
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket) //nolint:errcheck // nothing was written to it
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
