package nodeagent

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// threeCores is a sysroot with one socket, no NUMA, and cores {0,3}, {1,4} and {2,5}.
func threeCores(t *testing.T) string {
	root, files := t.TempDir(), map[string]string{"proc/meminfo": "MemTotal: 8388608 kB\n"}
	for id := range 6 {
		dir := fmt.Sprintf("sys/devices/system/cpu/cpu%d/topology/", id)
		files[dir+"thread_siblings_list"], files[dir+"core_siblings_list"] = fmt.Sprintf("%d,%d\n", id%3, id%3+3), "0-5\n"
	}
	for name, text := range files {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func TestCapacityIsWholeCoresThatThePlacerAccepts(t *testing.T) {
	sysroot, all := threeCores(t), []int{0, 1, 2, 3, 4, 5}
	for _, c := range []struct {
		name             string
		config           Config
		reserved         []uint32
		cores, memoryMiB int
	}{
		{"the first core is reserved by default", Config{CPUs: all}, []uint32{0, 3}, 2, 7373},
		{"one reserved thread withholds its core", Config{CPUs: all, ReservedCPUs: []int{4}}, []uint32{1, 4}, 2, 7373},
		{"none is reserved", Config{CPUs: all, ReservedCPUs: []int{}}, nil, 3, 7373},
		{"a share without CPU 0", Config{CPUs: []int{1, 2, 4, 5}, MemoryMiB: 1024}, []uint32{1, 4}, 1, 1024},
	} {
		t.Run(c.name, func(t *testing.T) {
			capacity, err := readCapacity(sysroot, c.config)
			if err != nil {
				t.Fatal(err)
			}
			if !slices.Equal(capacity.GetReserved(), c.reserved) {
				t.Errorf("reserved %v, want %v", capacity.GetReserved(), c.reserved)
			}
			cluster := placement.NewCluster()
			if err := cluster.SetNode(capacity.Decode("n", &pb.Partition{Sensitivity: "internal", Tenancy: "shared"}, "")); err != nil {
				t.Fatal(err)
			}
			if got, _ := cluster.Capacity("n"); got.Cores != c.cores || got.MemoryMiB != c.memoryMiB {
				t.Errorf("the placer sees %+v, want %d cores and %d MiB", got, c.cores, c.memoryMiB)
			}
		})
	}
}

func TestAnImpossibleCapacityIsRefused(t *testing.T) {
	sysroot := threeCores(t)
	for want, config := range map[string]Config{
		"give both or neither":   {CPUs: []int{0, 1, 3}},
		"cannot reserve CPU 2":   {CPUs: []int{0, 3}, ReservedCPUs: []int{2}},
		"every core is reserved": {CPUs: []int{0, 3}},
		"cannot offer 9000 MiB":  {CPUs: []int{0, 3}, ReservedCPUs: []int{}, MemoryMiB: 9000},
	} {
		if _, err := readCapacity(sysroot, config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
