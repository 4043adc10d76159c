package host

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// BootID returns a value that changes whenever the host boots, and at no other time.
func BootID() (string, error) {
	id, err := readText("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", fmt.Errorf("cannot read the boot id: %w", err)
	}
	return id, nil
}

// Uptime returns the time since the host booted. Unlike Go's monotonic clock it counts time spent
// suspended and means the same in every process, so leases are measured on it.
func Uptime() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		// Every kernel that Go runs on has this clock, and no lease is safe without it.
		panic(fmt.Sprintf("cannot read CLOCK_BOOTTIME: %v", err))
	}
	return time.Duration(now.Nano())
}
