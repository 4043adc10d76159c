package state_test

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// busyFleet has every kind of record. testdata/v1.snapshot is what format 1 made of it, so neither may change.
func busyFleet(t *testing.T) *rig {
	r := newFleet(t, roomy())
	r.run("done", "a/x")
	r.must(report("n1", exited("done")))
	r.run("held", "a/x")
	r.run("dying", "b/x")
	r.must(create("key", "a/y", "waiting"), byAna(pause("pool a/x"), "r1"), revoke("session dying"), grant("spare", "restricted", "claimable", r.now.Add(time.Hour)))
	r.addNode("gone", "b")
	r.must(create("", "b/x", "lost"))
	r.must(r.planFor(func(_ *state.State, session *state.Session) bool { return session.ID == "lost" }), lose("gone", "gone"))
	r.must(pause("tenant b"), gradually(resume("tenant b"), api.HoldOperator))
	r.must(r.admitGateway("g")...)
	r.now = r.now.Add(time.Second)
	r.must(r.countTraffic(1, 1, &wire.SessionTraffic{Session: "held", Destinations: []*pb.DestinationUsage{{Destination: "d", BytesSent: 1, BytesReceived: 2}}}))
	return r
}

func TestStoredVersion1SnapshotRestores(t *testing.T) {
	stored, err := os.ReadFile("testdata/v1.snapshot")
	if err != nil {
		t.Fatal(err)
	}
	r := busyFleet(t)
	replayed := encode(t, r.store.Snapshot())
	if r.store = restored(t, stored); !bytes.Equal(encode(t, r.store.Snapshot()), replayed) {
		t.Fatal("the stored snapshot differs from a replay of its log")
	}
	r.expect("done:exited held:paused dying:stopping waiting:pending lost:lost")
	r.must(report("n1", exited("dying")))
	r.must(r.plan())
	r.expect("done:exited held:paused dying:revoked waiting:starting lost:lost")
}

func TestDamagedSnapshotIsRefusedAndChangesNothing(t *testing.T) {
	whole, target := encode(t, busyFleet(t).store.Snapshot()), newFleet(t, roomy()).store
	before := encode(t, target.Snapshot())
	refuse := func(damage string, at int, snapshot []byte) {
		if target.Restore(bytes.NewReader(snapshot)) == nil {
			t.Fatalf("a snapshot %s at byte %d was accepted", damage, at)
		}
	}
	for at := range whole {
		refuse("cut", at, whole[:at])
		for _, mask := range []byte{1 << (at % 8), 0xff} {
			flipped := slices.Clone(whole)
			flipped[at] ^= mask
			refuse("flipped", at, flipped)
		}
	}
	refuse("extended", len(whole), append(whole, 0))
	if !bytes.Equal(encode(t, target.Snapshot()), before) {
		t.Fatal("a refused snapshot changed the state")
	}
}

func TestRestoreReplacesAndWakesEveryone(t *testing.T) {
	small := newRig(t)
	small.must(bootstrap(roomy()), setFleet(0, "c/x"), create("", "c/x", "only"))
	snapshot := encode(t, small.store.Snapshot())

	r := busyFleet(t)
	var cursor state.Cursor
	changed, nodeChanged := r.store.ReadSince(&cursor, func(*state.State, []string, bool) {}), r.store.NodeChanged("n1")
	if err := r.store.Restore(bytes.NewReader(snapshot)); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(encode(t, r.store.Snapshot()), snapshot) {
		t.Error("something of the old state is left")
	}
	r.store.ReadSince(&cursor, func(s *state.State, _ []string, all bool) {
		if !all || !closed(changed) || !closed(nodeChanged) {
			t.Error("a watcher or a node was not told to look again")
		}
		if _, ok := s.Placer().Capacity("n1"); ok {
			t.Error("the placer still has the old node")
		}
	})
}

func TestSnapshotOfANewerReleaseIsRefused(t *testing.T) {
	header := func(version uint32) *wire.SnapshotRecord {
		return &wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Header{Header: &wire.SnapshotHeader{Version: version}}}
	}
	unknown := &wire.SnapshotRecord{}
	unknown.ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, 99, protowire.BytesType), nil))
	for name, records := range map[string][]*wire.SnapshotRecord{"version": {header(2)}, "record": {header(1), unknown}} {
		var snapshot bytes.Buffer
		for _, record := range records {
			if _, err := protodelim.MarshalTo(&snapshot, record); err != nil {
				t.Fatal(err)
			}
		}
		if err := state.NewStore().Restore(&snapshot); !errors.Is(err, state.ErrOtherRelease) {
			t.Errorf("an unknown %s gave %v", name, err)
		}
	}
}

func TestEntryOfANewerReleaseIsNotAppliedInPart(t *testing.T) {
	r := busyFleet(t)
	before := encode(t, r.store.Snapshot())
	for name, batch := range map[string]*wire.Batch{
		"version": {Version: state.LogVersion + 1, Commands: []*wire.Command{resume("pool a/x")}},
		"command": {Version: state.LogVersion, Commands: []*wire.Command{resume("pool a/x"), {}}},
	} {
		if _, err := r.store.Apply(100, batch); !errors.Is(err, state.ErrOtherRelease) {
			t.Errorf("an unknown %s gave %v", name, err)
		}
		if !bytes.Equal(encode(t, r.store.Snapshot()), before) {
			t.Fatalf("an unknown %s changed the state", name)
		}
	}
}
