package boot

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"
)

// sysmonSlack is one tick of the kernel's clock. A system call that blocks holds up the service for about two.
const sysmonSlack = 4 * time.Millisecond

// calmSysmon lets the kernel delay the timers of the Go runtime's monitor, which is the first thread that it starts.
// The monitor wakes every 20 µs while the program is busy, and hands the work to another thread if a system
// call has taken longer. Under emulation all of them do, and that doubled the cost of starting a command.
//
// Threads that the monitor starts inherit the slack, so the service resets it for its children.
func calmSysmon() {
	entries, _ := os.ReadDir("/proc/self/task")
	var threads []int
	for _, entry := range entries {
		if id, err := strconv.Atoi(entry.Name()); err == nil && id != os.Getpid() {
			threads = append(threads, id)
		}
	}
	if len(threads) > 0 {
		_ = os.WriteFile(fmt.Sprintf("/proc/%d/timerslack_ns", slices.Min(threads)), fmt.Append(nil, sysmonSlack.Nanoseconds()), 0)
	}
}
