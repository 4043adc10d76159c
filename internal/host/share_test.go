package host_test

import (
	"slices"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

func TestShareTakesWholeCores(t *testing.T) {
	topology := host.Topology{CPUs: []host.CPU{{ID: 0}, {ID: 1, Core: 1}, {ID: 2}, {ID: 3, Core: 1}}}
	share, err := topology.Share([]int{3, 1, 3})
	must(t, err)
	if want := []host.CPU{{ID: 1, Core: 1}, {ID: 3, Core: 1}}; !slices.Equal(share, want) {
		t.Errorf("got %v, want %v", share, want)
	}
	for text, ids := range map[string][]int{
		"CPU 1 without CPU 3":     {0, 1, 2},
		"CPU 7: it is not online": {0, 2, 7},
		"no whole core":           {},
	} {
		_, err := topology.Share(ids)
		wantError(t, err, text)
	}
}

func TestTheDefaultShareLeavesOutACoreThatIsPartlyAllowed(t *testing.T) {
	allowed, err := host.AllowedCPUs()
	must(t, err)
	own := host.CPU{ID: allowed[0], Core: allowed[0]}
	beyond := slices.Max(allowed) + 1
	share, err := host.Topology{CPUs: []host.CPU{own, {ID: beyond, Core: beyond}}}.Share(nil)
	if err != nil || !slices.Equal(share, []host.CPU{own}) {
		t.Errorf("got %v, %v, want only %v", share, err, own)
	}
	_, err = host.Topology{CPUs: []host.CPU{own, {ID: beyond, Core: own.Core}}}.Share(nil)
	wantError(t, err, "no whole core")
}

func TestShareMemory(t *testing.T) {
	uneven := []host.Memory{{NUMA: 0, MiB: 6000}, {NUMA: 1}, {NUMA: 2, MiB: 3000}}
	for _, c := range []struct {
		name   string
		memory []host.Memory
		total  int
		want   []host.Memory
	}{
		{"in proportion, with nothing lost to rounding", uneven, 1000, []host.Memory{{NUMA: 0, MiB: 666}, {NUMA: 2, MiB: 334}}},
		{"everything", uneven, 9000, []host.Memory{uneven[0], uneven[2]}},
		{"all but a tenth", uneven, 0, []host.Memory{{NUMA: 0, MiB: 5400}, {NUMA: 2, MiB: 2700}}},
		{"all but 512 MiB", []host.Memory{{MiB: 2048}}, 0, []host.Memory{{MiB: 1536}}},
	} {
		if got, err := host.ShareMemory(c.memory, c.total); err != nil || !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, %v, want %v", c.name, got, err, c.want)
		}
	}
	for _, total := range []int{-1, 9001} {
		_, err := host.ShareMemory(uneven, total)
		wantError(t, err, "this host's 9000 MiB")
	}
	_, err := host.ShareMemory([]host.Memory{{MiB: 512}}, 0)
	wantError(t, err, "--memory")
}
