package host_test

import (
	"archive/tar"
	"compress/gzip"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestRealMachines(t *testing.T) {
	dir := testkit.RepoPath(t, "..", "shared", "data", "topologies")
	dumps, _ := filepath.Glob(filepath.Join(dir, "*.tar.gz"))
	if len(dumps) == 0 {
		testkit.Missing(t, "sysfs dumps in %s", dir)
	}
	for _, dump := range dumps {
		machine := strings.TrimSuffix(dump, ".tar.gz")
		t.Run(filepath.Base(machine), func(t *testing.T) {
			got, err := host.ReadTopology(unpack(t, dump))
			must(t, err)
			if diff := cmp.Diff(readAnswers(t, machine+".csv"), got.CPUs); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func unpack(t *testing.T, path string) string {
	file, err := os.Open(path)
	must(t, err)
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	must(t, err)
	contents := files{}
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return writeRoot(t, "", contents)
		}
		must(t, err)
		data, err := io.ReadAll(archive)
		must(t, err)
		contents[header.Name] = string(data)
	}
}

// readAnswers turns rows of "cpu,core,socket,node,l3", in order of CPU, into CPUs whose sets are
// named by their lowest member.
func readAnswers(t *testing.T, path string) []host.CPU {
	file, err := os.Open(path)
	must(t, err)
	defer file.Close()
	rows, err := csv.NewReader(file).ReadAll()
	must(t, err)
	number := func(text string) int {
		if text == "" {
			return host.None
		}
		n, err := strconv.Atoi(text)
		must(t, err)
		return n
	}
	lowest := map[string]int{"l3 ": host.None}
	var cpus []host.CPU
	for _, row := range rows[1:] {
		id := number(row[0])
		name := func(set string) int {
			if _, seen := lowest[set]; !seen {
				lowest[set] = id
			}
			return lowest[set]
		}
		cpus = append(cpus, host.CPU{
			ID: id, Core: name("core " + row[1]), Socket: name("socket " + row[2]), NUMA: number(row[3]), L3: name("l3 " + row[4]),
		})
	}
	return cpus
}

type files map[string]string

const (
	system = "sys/devices/system/"
	absent = "(absent)" // as contents, removes the files whose names start with the key
)

func writeRoot(t *testing.T, prefix string, contents files) string {
	root := t.TempDir()
	for name, text := range contents {
		if !filepath.IsLocal(name) {
			t.Fatalf("%s lies outside the root", name)
		}
		path := filepath.Join(root, prefix, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must(t, os.WriteFile(path, []byte(text), 0o644))
	}
	return root
}

// twoSockets has one two-thread core in each socket, both with core_id 0, and one NUMA node.
func twoSockets(t *testing.T, changes files) string {
	machine := files{"node/node0/cpulist": "0-3\n", "cpu/cpufreq/boost": "1\n"}
	for id, siblings := range []string{"0,2\n", "1,3\n", "0,2\n", "1,3\n"} {
		for name, text := range (files{
			"topology/core_id":              "0\n",
			"topology/thread_siblings_list": siblings,
			"topology/core_siblings_list":   siblings,
			"cache/index0/level":            "1\n",
			"cache/index1/level":            "3\n",
			"cache/index1/shared_cpu_list":  siblings,
		}) {
			machine[fmt.Sprintf("cpu/cpu%d/%s", id, name)] = text
		}
	}
	maps.Copy(machine, changes)
	for prefix, text := range changes {
		maps.DeleteFunc(machine, func(name, _ string) bool { return text == absent && strings.HasPrefix(name, prefix) })
	}
	return writeRoot(t, system, machine)
}

func TestReadTopology(t *testing.T) {
	cpu := func(id, set int) host.CPU { return host.CPU{ID: id, Core: set, Socket: set, L3: set} }
	all := []host.CPU{cpu(0, 0), cpu(1, 1), cpu(2, 0), cpu(3, 1)}
	for name, c := range map[string]struct {
		changes files
		want    []host.CPU
	}{
		"cores are sibling sets, and no online file means online": {nil, all},
		"masks instead of lists": {files{
			"cpu/cpu1/topology/thread_siblings_list": absent,
			"cpu/cpu1/topology/thread_siblings":      "00000000,0000000a\n\x00",
		}, all},
		"offline CPUs have no topology": {files{
			"cpu/cpu2/online": "0\n", "cpu/cpu2/topology": absent,
			"cpu/cpu3/online": "0\n", "cpu/cpu3/topology": absent,
		}, all[:2]},
		"only the summary says offline": {files{"cpu/online": "0-2\n"}, all[:3]},
		"a set is named by its lowest online CPU": {
			files{"cpu/cpu0/online": "0\n"},
			[]host.CPU{cpu(1, 1), cpu(2, 2), cpu(3, 1)},
		},
		"no L3 and no NUMA": {
			files{"cpu/online": "1\n", "cpu/cpu1/cache": absent, "node": absent},
			[]host.CPU{{ID: 1, Core: 1, Socket: 1, L3: host.None, NUMA: host.None}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := host.ReadTopology(twoSockets(t, c.changes))
			must(t, err)
			if diff := cmp.Diff(c.want, got.CPUs); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestReadTopologyFailsClosed(t *testing.T) {
	siblings := func(id int) string { return fmt.Sprintf("cpu/cpu%d/topology/thread_siblings_list", id) }
	for name, c := range map[string]struct {
		changes files
		want    string
	}{
		"no CPUs":                  {files{"cpu": absent}, "no online CPUs"},
		"all offline":              {files{"cpu/online": "\n"}, "no online CPUs"},
		"online without topology":  {files{"cpu/cpu3/topology": absent}, siblings(3)},
		"online without directory": {files{"cpu/online": "0-4\n"}, siblings(4)},
		"the higher one denies":    {files{siblings(2): "2\n"}, "disagree"},
		"the lower one denies":     {files{siblings(0): "0\n"}, "disagree"},
		"overlapping sets":         {files{siblings(3): "1-3\n"}, "disagree"},
		"not its own sibling":      {files{siblings(0): "2\n"}, "missing from its own core"},
		"empty set":                {files{siblings(0): "\n"}, "missing from its own core"},
		"L3 on one side only":      {files{"cpu/cpu2/cache": absent}, "disagree"},
		"core across sockets": {
			files{siblings(0): "0-1", siblings(1): "0-1", siblings(2): "2-3", siblings(3): "2-3"},
			"share a core but not a socket",
		},
		"CPU in two nodes": {files{"node/node1/cpulist": "3\n"}, "both NUMA node 0 and node 1"},
		"garbage list":     {files{siblings(0): "zero\n"}, "not a CPU number"},
		"garbage mask":     {files{"node/node1/cpumap": "xyz\n"}, "not part of a CPU mask"},
		"enormous range":   {files{siblings(0): "0-4000000000\n"}, "not a CPU number"},
		"enormous file":    {files{siblings(0): strings.Repeat("0,", 1<<16)}, "larger than"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := host.ReadTopology(twoSockets(t, c.changes))
			wantError(t, err, c.want)
		})
	}
}

func TestCacheDomain(t *testing.T) {
	if got := (host.CPU{Socket: 8, L3: 12}).CacheDomain(); got != 12 {
		t.Errorf("with an L3: got %d, want 12", got)
	}
	if got := (host.CPU{Socket: 8, L3: host.None}).CacheDomain(); got != 8 {
		t.Errorf("without an L3: got %d, want 8", got)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}
