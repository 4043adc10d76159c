package vms

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// A process is what procfs says of one. It is zero for one that has gone.
type process struct {
	name, state string
	parent      int
}

func processOf(pid int) (p process) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	for line := range strings.Lines(string(status)) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), ":\t"); key {
		case "Name":
			p.name = value
		case "State":
			p.state = value[:1]
		case "PPid":
			p.parent, _ = strconv.Atoi(value)
		}
	}
	return p
}

// A freezer is the file in which the kernel says whether a cgroup is frozen.
type freezer string

func (f freezer) frozen() (bool, error) {
	state, err := os.ReadFile(string(f))
	return string(state) == "FROZEN\n" || strings.Contains(string(state), "frozen 1\n"), err
}

// freezersOfVMMs goes by the agent's children, and not by anything that it says.
func freezersOfVMMs(agent int) (freezers []freezer, _ error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		pid, _ := strconv.Atoi(entry.Name())
		if p := processOf(pid); p.parent != agent || !strings.HasPrefix(p.name, "qemu") {
			continue
		}
		found, err := freezerOf(pid)
		if err != nil {
			return nil, err
		}
		freezers = append(freezers, found)
	}
	return freezers, nil
}

func freezerOf(pid int) (unified freezer, _ error) {
	cgroups, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	for line := range strings.FieldsSeq(string(cgroups)) {
		if _, path, v1 := strings.Cut(line, ":freezer:"); v1 {
			return freezer(filepath.Join("/sys/fs/cgroup/freezer", path, "freezer.state")), nil
		}
		if path, v2 := strings.CutPrefix(line, "0::"); v2 {
			unified = freezer(filepath.Join("/sys/fs/cgroup", path, "cgroup.events"))
		}
	}
	return unified, err
}
