package cluster

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
)

func TestTheLogVersionIsTheOldestMembers(t *testing.T) {
	members := []raftstore.Member{{ID: "a", Voter: true}, {ID: "b", Voter: true}, {ID: "joining"}}
	for name, c := range map[string]struct {
		versions map[string]uint32
		want     uint32
	}{
		"all upgraded":               {map[string]uint32{"a": 2, "b": 2, "joining": 3}, 2},
		"one is not":                 {map[string]uint32{"a": 2, "b": 1, "joining": 2}, 1},
		"one without a vote is not":  {map[string]uint32{"a": 2, "b": 2, "joining": 1}, 1},
		"one is silent":              {map[string]uint32{"b": 2, "joining": 2}, 0},
		"a stranger does not matter": {map[string]uint32{"a": 2, "b": 2, "joining": 2, "removed": 1}, 2},
	} {
		statuses := map[string]*wire.StatusResponse{}
		for id, version := range c.versions {
			statuses[id] = &wire.StatusResponse{LogVersion: version}
		}
		if got := commonVersion(members, statuses); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestAServerGetsItsVoteOnlyOnceCaughtUp(t *testing.T) {
	leader := &wire.StatusResponse{Epoch: 1, AppliedIndex: 1000}
	for name, c := range map[string]struct {
		status *wire.StatusResponse
		want   raftstore.Member
	}{
		"silent":               {nil, raftstore.Member{}},
		"far behind":           {&wire.StatusResponse{Address: "x:1", Epoch: 1, AppliedIndex: 500}, raftstore.Member{}},
		"with no state":        {&wire.StatusResponse{Address: "x:1", AppliedIndex: 1000}, raftstore.Member{}},
		"caught up":            {&wire.StatusResponse{Address: "x:1", Epoch: 1, AppliedIndex: 990}, raftstore.Member{ID: "new", Address: "x:1", Voter: true}},
		"behind and has moved": {&wire.StatusResponse{Address: "y:1", Epoch: 1}, raftstore.Member{}},
	} {
		got, _ := amendment([]raftstore.Member{{ID: "new", Address: "x:1"}}, map[string]*wire.StatusResponse{"new": c.status}, leader)
		if got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}
