//go:build crashpoints

package crashpoint

import (
	"os"
	"syscall"
)

// Reach kills the process, as SIGKILL would, if $BULKHEAD_CRASH_AT names this step.
func Reach(step string) {
	if os.Getenv("BULKHEAD_CRASH_AT") == step {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}
