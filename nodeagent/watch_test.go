package nodeagent

import (
	"slices"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestACoreLeavesTheOfferThreadByThreadAndComesBackWhole(t *testing.T) {
	full := &wire.Capacity{Cpus: []*wire.CPU{{Id: 0, Core: 0}, {Id: 1, Core: 0}, {Id: 2, Core: 2}, {Id: 3, Core: 2}}}
	offered := full
	for _, step := range []struct{ online, want []int }{
		{[]int{0, 1, 2}, []int{0, 1, 2}},
		{[]int{0, 1}, []int{0, 1}},
		{[]int{0, 1, 3}, []int{0, 1}},
		{[]int{0, 1, 2, 3}, []int{0, 1, 2, 3}},
	} {
		offered = onlinePart(full, offered, step.online)
		var got []int
		for _, cpu := range offered.GetCpus() {
			got = append(got, int(cpu.GetId()))
		}
		if !slices.Equal(got, step.want) {
			t.Errorf("with CPUs %v online the node offers %v, want %v", step.online, got, step.want)
		}
	}
}
