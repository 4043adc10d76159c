package state

import (
	"testing"

	"k8s.io/utils/cpuset"
	"pgregory.net/rapid"
)

func TestCPUsAreListedAsTheKernelDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cpus := rapid.SliceOfDistinct(rapid.IntRange(0, 20), rapid.ID).Draw(t, "cpus")
		if got, want := cpuList(cpus), cpuset.New(cpus...).String(); got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	})
}
