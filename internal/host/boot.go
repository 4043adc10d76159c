package host

import (
	"fmt"
	"time"
	"unsafe"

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
	// A gateway reads this for each write, and unix.ClockGettime would wake the runtime's monitor thread.
	if _, _, err := unix.RawSyscall(unix.SYS_CLOCK_GETTIME, unix.CLOCK_BOOTTIME, uintptr(unsafe.Pointer(&now)), 0); err != 0 {
		// Every kernel that Go runs on has this clock, and no lease is safe without it.
		panic(fmt.Sprintf("cannot read CLOCK_BOOTTIME: %v", err))
	}
	return time.Duration(now.Nano())
}
