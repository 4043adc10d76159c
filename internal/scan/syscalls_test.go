package scan

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func TestNoThreadCanOpenASocketOrAFile(t *testing.T) {
	const child = "BULKHEAD_TEST_RESTRICTED"
	if os.Getenv(child) == "" { // The filter cannot be taken off again.
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = []string{child + "=1", "GORACE=atexit_sleep_ms=0"}
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%v:\n%s", err, output)
		}
		return
	}
	restricted := make(chan error)
	runtime.LockOSThread()
	go func() { restricted <- restrictSyscalls() }() // On another thread, since this one is taken.
	if err := <-restricted; err != nil {
		t.Fatal(err)
	}
	if _, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0); !errors.Is(err, unix.ENOSYS) {
		t.Errorf("making a socket gave %v", err)
	}
	if _, err := os.Open(os.Args[0]); !errors.Is(err, unix.ENOSYS) {
		t.Errorf("opening a file gave %v", err)
	}
}
