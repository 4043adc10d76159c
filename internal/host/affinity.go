package host

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	// maxCPUs is the most that Linux can be built for.
	maxCPUs = 8192
	// maxPinRounds bounds the chase after threads that start while others are being pinned.
	maxPinRounds = 100
)

// AllowedCPUs returns the CPUs that this process may run on, in ascending order.
func AllowedCPUs() ([]int, error) { return ThreadCPUs(os.Getpid()) }

// ThreadCPUs returns the CPUs that a thread may run on, in ascending order.
func ThreadCPUs(tid int) ([]int, error) {
	mask := unix.NewCPUSet(maxCPUs)
	if err := unix.SchedGetaffinityDynamic(tid, mask); err != nil {
		return nil, fmt.Errorf("cannot read the affinity of thread %d: %w", tid, err)
	}
	var cpus []int
	for cpu, count := 0, mask.Count(); len(cpus) < count; cpu++ {
		if mask.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

// PinThread keeps one thread on the given CPUs. The kernel leaves out those that it cannot have.
func PinThread(tid int, cpus []int) error {
	mask := unix.NewCPUSet(maxCPUs)
	for _, cpu := range cpus {
		if cpu < 0 || cpu >= maxCPUs {
			return fmt.Errorf("cannot pin thread %d: %d is not a CPU number", tid, cpu)
		}
		mask.Set(cpu)
	}
	err := unix.SchedSetaffinityDynamic(tid, mask)
	if errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("cannot pin thread %d to CPUs %v: none is online and in its cpuset: %w", tid, cpus, err)
	}
	if err != nil {
		return fmt.Errorf("cannot pin thread %d to CPUs %v: %w", tid, cpus, err)
	}
	return nil
}

// PinProcess keeps every thread of this process, present and future, on the given CPUs. Child
// processes inherit them. The kernel leaves out those that are offline or outside the cpuset.
func PinProcess(cpus []int) error {
	if err := PinThread(os.Getpid(), cpus); err != nil {
		return err
	}
	granted, err := AllowedCPUs()
	if err != nil {
		return err
	}
	// A new thread inherits from the one that started it, which may not have been pinned yet. So go
	// round until none is found to need pinning.
	for range maxPinRounds {
		if changed, err := pinThreads(granted); !changed || err != nil {
			return err
		}
	}
	return fmt.Errorf("cannot pin this process to CPUs %v: its threads keep leaving them", cpus)
}

func pinThreads(cpus []int) (changed bool, err error) {
	threads, err := os.ReadDir("/proc/self/task")
	if err != nil {
		return false, fmt.Errorf("cannot list this process's threads: %w", err)
	}
	for _, thread := range threads {
		tid, err := strconv.Atoi(thread.Name())
		if err != nil {
			return false, fmt.Errorf("cannot list this process's threads: %w", err)
		}
		current, err := ThreadCPUs(tid)
		if err == nil && !slices.Equal(current, cpus) {
			changed = true
			err = PinThread(tid, cpus)
		}
		if err != nil && !errors.Is(err, unix.ESRCH) {
			return false, err
		}
	}
	return changed, nil
}
