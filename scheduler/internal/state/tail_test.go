package state

import (
	"slices"
	"testing"
)

func TestATailListsExactlyWhatFollowedOrSaysThatItCannot(t *testing.T) {
	var changes tail[uint64]
	add := func(count int) {
		for range count {
			changes.add(changes.next)
		}
	}
	check := func(behind uint64, wantListed bool) {
		t.Helper()
		var want []uint64
		for number := changes.next - behind; wantListed && number < changes.next; number++ {
			want = append(want, number)
		}
		if got, listed := changes.since(changes.next - behind); listed != wantListed || !slices.Equal(got, want) {
			t.Fatalf("%d behind change %d: got %d changes, listed %t", behind, changes.next, len(got), listed)
		}
	}
	add(100)
	check(100, true)
	changes.skip()
	check(0, true)
	check(1, false)
	for _, count := range []int{recentChanges, recentChanges - 101, 1, 7} {
		add(count)
		for _, behind := range []uint64{0, 1, 5, 200, recentChanges, recentChanges + 1} {
			check(behind, behind <= recentChanges)
		}
	}
}
