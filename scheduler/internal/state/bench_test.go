package state_test

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// encodedLog returns the entries that set up a fleet, and those that then create, place and start sessions on it.
func encodedLog(b *testing.B, sessions, perRequest int) (setUp, work [][]byte) {
	r, limits := newRig(b), roomy()
	limits.Pending, limits.PendingPerTenant = uint32(sessions), uint32(sessions)
	r.must(bootstrap(limits), setFleet(0, "a/x"))
	for i := range sessions/grantedCPUs + 1 {
		name := fmt.Sprint("node-", i)
		r.must(grant(name, "internal", "shared", r.now.Add(time.Hour)), join(name, name), register(name, machine(grantedCPUs, 1, 1, grantedMiB)))
	}
	entries := len(r.log)
	for serial := 0; serial < sessions; {
		command := &wire.CreateSessions{Key: fmt.Sprint("key-", serial)}
		for range perRequest {
			command.Ids = append(command.Ids, fmt.Sprintf("s-%012d", serial))
			command.Specs = append(command.Specs, &pb.SessionSpec{Pool: "a/x", Command: []string{"/bin/agent", "--task", fmt.Sprint("task-", serial)}})
			serial++
		}
		r.must(&wire.Command{Kind: &wire.Command_CreateSessions{CreateSessions: command}})
		for ids := range slices.Chunk(command.Ids, 100) {
			plan := r.plan()
			if placed := r.must(plan).Sessions; !slices.Equal(placed, ids) {
				b.Fatalf("placed %v, want %v", placed, ids)
			}
			var reports []*wire.Command
			for _, placed := range plan.GetPlaceSessions().GetSessions() {
				reports = append(reports, report(placed.GetPlacement().GetNode(), started(placed.GetSession())))
			}
			r.must(reports...)
		}
	}
	var log [][]byte
	for _, batch := range r.log {
		encoded, err := proto.Marshal(batch)
		if err != nil {
			b.Fatal(err)
		}
		log = append(log, encoded)
	}
	return log[:entries], log[entries:]
}

func replay(b *testing.B, store *state.Store, firstIndex int, log [][]byte) {
	for i, entry := range log {
		batch := &wire.Batch{}
		err := proto.Unmarshal(entry, batch)
		if err == nil {
			_, err = store.Apply(uint64(firstIndex+i), batch)
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func BenchmarkCreatePlaceAndStart10000(b *testing.B) {
	const sessions = 10_000
	setUp, work := encodedLog(b, sessions, sessions)
	b.ReportAllocs()
	var kept float64
	for b.Loop() {
		b.StopTimer()
		store := state.NewStore()
		replay(b, store, 1, setUp)
		store.Witness(audit.RecorderFunc(audit.Clean))
		before := liveHeap()
		b.StartTimer()
		replay(b, store, 1+len(setUp), work)
		b.StopTimer()
		kept = liveHeap() - before
		runtime.KeepAlive(store)
		b.StartTimer()
	}
	b.ReportMetric(kept/sessions, "live-B/session")
}

// Nothing is applied during the copy.
func BenchmarkSnapshotOf100000(b *testing.B) {
	store := state.NewStore()
	setUp, work := encodedLog(b, 100_000, 1)
	replay(b, store, 1, slices.Concat(setUp, work))
	b.Run("copy", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			store.Snapshot().Release()
		}
	})
	b.Run("encode", func(b *testing.B) {
		b.ReportAllocs()
		for snapshot := store.Snapshot(); b.Loop(); {
			if err := snapshot.Encode(io.Discard); err != nil {
				b.Fatal(err)
			}
		}
	})
}
