package measure

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// CPU returns the processor time that a process has used, in all its threads and not in its children.
func CPU(pid int) (time.Duration, error) {
	// This is clock_getcpuclockid(3). The times in procfs move in steps of 10 ms.
	const schedulerTime = 2
	var used unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|schedulerTime), &used); err != nil {
		return 0, fmt.Errorf("cannot read the CPU time of process %d: %w", pid, err)
	}
	return time.Duration(used.Nano()), nil
}

// Memory is in bytes.
type Memory struct {
	Resident int64
	// Anonymous is the part of Resident that no file backs.
	Anonymous int64
	// Peak is the most that has been resident.
	Peak int64
}

// MemoryOf reads a process's memory from procfs.
func MemoryOf(pid int) (Memory, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	var kib Memory
	for line := range strings.Lines(string(status)) {
		_, _ = fmt.Sscanf(line, "VmRSS: %d", &kib.Resident)
		_, _ = fmt.Sscanf(line, "RssAnon: %d", &kib.Anonymous)
		_, _ = fmt.Sscanf(line, "VmHWM: %d", &kib.Peak)
	}
	if err == nil && kib.Peak == 0 {
		err = fmt.Errorf("process %d has exited", pid)
	}
	return Memory{kib.Resident << 10, kib.Anonymous << 10, kib.Peak << 10}, err
}

// LoadAverage is that of the last minute.
func LoadAverage() (load float64) {
	text, _ := os.ReadFile("/proc/loadavg") // Zero will do.
	_, _ = fmt.Sscan(string(text), &load)
	return load
}
