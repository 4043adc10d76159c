package placer

import (
	"encoding/csv"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
)

// tracePath is from the top of the checkout.
const tracePath = "../shared/data/traces/openb_pod_list_default.csv"

// A pod is one line of the trace. Its times are seconds.
type pod struct {
	name                 string
	milliCPUs, memoryMiB int
	created, deleted     int
}

func (p pod) vcpus() int { return max(1, (p.milliCPUs+999)/1000) }

func readTrace() ([]pod, error) {
	file, err := os.Open(tracePath)
	if err != nil {
		return nil, fmt.Errorf("cannot read the trace: %w; put that file from Alibaba's cluster-trace-gpu-v2023 there, or name the other suites with -only", err)
	}
	defer file.Close()
	rows, err := csv.NewReader(file).ReadAll()
	if err != nil || len(rows) < 2 {
		return nil, errors.Join(fmt.Errorf("%s lists no pods", tracePath), err)
	}
	var pods []pod
	for _, row := range rows[1:] {
		p := pod{name: row[0]}
		for column, field := range map[string]*int{"cpu_milli": &p.milliCPUs, "memory_mib": &p.memoryMiB, "creation_time": &p.created, "deletion_time": &p.deleted} {
			at := slices.Index(rows[0], column)
			if at < 0 {
				return nil, fmt.Errorf("%s has no column %s", tracePath, column)
			}
			if *field, err = strconv.Atoi(row[at]); err != nil {
				return nil, fmt.Errorf("%s: the %s of %s: %w", tracePath, column, p.name, err)
			}
		}
		pods = append(pods, p)
	}
	return pods, nil
}
