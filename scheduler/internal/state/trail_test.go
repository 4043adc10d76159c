package state_test

import (
	"fmt"
	"testing"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func anchor(producer string, sequence, expired uint32, hash string, forget ...string) *wire.Command {
	anchors := []*pb.AuditAnchor{{Producer: producer, Sequence: uint64(sequence), Expired: uint64(expired), Hash: hash}}
	return &wire.Command{Kind: &wire.Command_AnchorTrail{AnchorTrail: &wire.AnchorTrail{Anchors: anchors, Forget: forget}}}
}

func (g *generator) anchor() *wire.Command {
	return anchor(pick(g, nodeNames...), g.between(0, 5), g.between(0, 5), pick(g, "a", "b"), pick(g, nodeNames...))
}

func TestAnAnchorOnlyMovesOn(t *testing.T) {
	r := newFleet(t, roomy())
	for _, step := range []struct {
		command *wire.Command
		want    string
	}{
		{anchor("c", 5, 0, "five"), "5 five 0"},
		{anchor("c", 5, 2, "another five"), "5 five 2"},
		{anchor("c", 3, 1, "three", "c"), "5 five 2"},
		{anchor("c", 6, 9, "six"), "6 six 6"},
		{anchor("c", 0, 0, "", "c"), "0  0"},
	} {
		r.must(step.command)
		restored(t, encode(t, r.store.Snapshot())).Read(func(s *state.State) {
			a := s.AuditAnchor("c")
			if got := fmt.Sprintf("%d %s %d", a.GetSequence(), a.GetHash(), a.GetExpired()); got != step.want {
				t.Errorf("after %v the anchor is %q, want %q", step.command, got, step.want)
			}
		})
	}
}

func TestANodeMayNotRecordForAnEarlierHostOfItsName(t *testing.T) {
	r := newFleet(t, roomy())
	r.addNode("n1", "a")
	r.run("s1", "a/x")
	r.must(report("n1", exited("s1")))
	may := func() (may bool) {
		r.store.Read(func(s *state.State) {
			may = s.NodeMayRecord("n1", &pb.AuditEvent{Kind: audit.KindDNS, Session: "s1", Pool: "a/x"})
		})
		return may
	}
	if !may() {
		t.Error("a node may not record for its own session, once that has ended")
	}
	r.now = r.now.Add(time.Second)
	r.must(removeNode("n1"))
	r.must(grant("again", "internal", "b", r.now.Add(time.Hour)), join("again", "n1"))
	if may() {
		t.Error("the next host of that name may too")
	}
}
