package host

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"
)

// Memory is the total memory of one NUMA node. A node may have none.
type Memory struct {
	NUMA int
	MiB  int
}

// ReadMemory returns the memory of each NUMA node under sysroot, in ascending order of node. Where
// sysfs does not tell, all of proc/meminfo counts as node 0.
func ReadMemory(sysroot string) ([]Memory, error) {
	nodes, err := readNodeMemory(filepath.Join(sysroot, nodeDir))
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(nodes) == 0 {
		nodes = []Memory{{NUMA: 0}}
		nodes[0].MiB, err = readTotalMiB(filepath.Join(sysroot, "proc/meminfo"))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the size of memory: %w", err)
	}
	return nodes, nil
}

func readNodeMemory(dir string) ([]Memory, error) {
	nodes, err := numbered(dir, "node")
	if err != nil {
		return nil, err
	}
	var memory []Memory
	for _, node := range nodes {
		mib, err := readTotalMiB(filepath.Join(numberedDir(dir, "node", node), "meminfo"))
		if err != nil {
			return nil, err
		}
		memory = append(memory, Memory{NUMA: node, MiB: mib})
	}
	return memory, nil
}

func readTotalMiB(meminfo string) (int, error) {
	text, err := readText(meminfo)
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(text, "MemTotal:")
	if fields := strings.Fields(rest); len(fields) >= 2 && fields[1] == "kB" {
		if kib, err := strconv.ParseUint(fields[0], 10, 63); err == nil {
			return int(kib / 1024), nil
		}
	}
	return 0, fmt.Errorf("%s has no MemTotal in kB", meminfo)
}
