package state_test

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// books is the naive account: at every entry it looks at every session, and works its cores out from its CPUs.
type books struct {
	t    tester
	seen map[string]int
	now  time.Time
	// bills are by session.
	bills map[string]*bill
	// records are those that a cursor has read, by id.
	records map[string]*pb.UsageRecord
	cursor  string
	reports []*wire.Command
}

type bill struct {
	pool                       string
	placedMS, heldMS, parkedMS uint64
	coreUS                     float64
	// bytes are by destination and direction.
	bytes map[string]uint64

	// These hold until the next entry.
	live, held, parked bool
	cores              float64
}

func (b *books) pass(until time.Time) {
	if !until.After(b.now) {
		return
	}
	elapsed := uint64(until.Sub(b.now).Milliseconds())
	b.now = until
	for _, one := range b.bills {
		if !one.live {
			continue
		}
		one.placedMS, one.coreUS = one.placedMS+elapsed, one.coreUS+one.cores*1000*float64(elapsed)
		if one.held {
			one.heldMS += elapsed
		}
		if one.parked {
			one.parkedMS += elapsed
		}
		b.seen[fmt.Sprintf("held %t, parked %t", one.held, one.parked)]++
	}
}

func (b *books) look(s *state.State) {
	for session := range s.Sessions(0) {
		if session.Pool == nil {
			continue
		}
		if b.bills[session.ID] == nil {
			b.bills[session.ID] = &bill{pool: session.Spec.GetPool(), bytes: map[string]uint64{}}
		}
		one := b.bills[session.ID]
		one.live, one.held, one.parked, one.cores = !session.Ended(), s.Held(session), session.Parked(), 0
		if one.live && !one.parked {
			one.cores = b.coresOf(s, session)
		}
		if holds := s.HoldsOver(session); len(holds) == 1 {
			b.seen["held only by "+map[bool]string{true: "a ramp", false: holds[0].GetScope().GetKind()}[holds[0].GetKind() == api.HoldRamp]]++
		}
	}
}

func (b *books) coresOf(s *state.State, session *state.Session) float64 {
	terms := func(of *state.Session) string {
		return fmt.Sprint(of.Placement.Node, of.Pool.Name, of.Spec.GetGroup(), of.Pool.Isolation, of.Pool.Overcommit, of.Pool.Parks(of.Spec))
	}
	var cpus []int
	vcpus := 0
	for other := range s.Sessions(0) {
		onNode := other.Pool != nil && (!other.Ended() || other.Termination != nil)
		if other == session || onNode && !other.Parked() && session.Spec.GetGroup() != "" && terms(other) == terms(session) {
			cpus, vcpus = append(cpus, other.Placement.CPUs...), vcpus+other.Pool.VCPUs
		}
	}
	node, _ := s.Node(session.Placement.Node)
	capacity, kept := node.Offer.GetCapacity(), map[uint32]bool{}
	for _, used := range capacity.GetCpus() {
		for _, cpu := range capacity.GetCpus() {
			same := map[placement.Isolation]bool{placement.IsolateCore: cpu.Core == used.Core, placement.IsolateCache: cpu.Cache == used.Cache, placement.IsolateNode: true}
			if slices.Contains(cpus, int(used.Id)) && same[session.Pool.Isolation] {
				kept[cpu.Core] = true
			}
		}
	}
	for _, cpu := range capacity.GetCpus() {
		if slices.Contains(capacity.GetReserved(), cpu.Id) {
			delete(kept, cpu.Core)
		}
	}
	b.seen["cores by "+string(session.Pool.Isolation)]++
	if vcpus > session.Pool.VCPUs {
		b.seen["cores shared"]++
	}
	return float64(len(kept)*session.Pool.VCPUs) / float64(vcpus)
}

// read goes on by cursor, and skips the gap that a recovery makes. No record is lost by one here.
func (b *books) read(s *state.State) {
	records, cursor, _ := readLedger(s, "", b.cursor, true)
	for _, record := range records {
		if b.records[record.Id] != nil {
			b.t.Fatalf("the cursor has read %v twice", record)
		}
		b.records[record.Id] = record
		b.seen[record.Kind+" "+record.State]++
	}
	b.cursor = cursor
}

func (b *books) compare(s *state.State) {
	all := slices.Collect(maps.Values(b.records))
	for session := range s.Sessions(0) {
		if record := s.LiveUsage(session, time.Time{}); record != nil {
			all = append(all, record)
		}
	}
	bySession := map[string][]*pb.UsageRecord{}
	for _, record := range all {
		bySession[record.Session] = append(bySession[record.Session], record)
	}
	if len(bySession) != len(b.bills) {
		b.t.Fatalf("%d sessions have usage, and %d were placed", len(bySession), len(b.bills))
	}
	for id, want := range b.bills {
		bytes, timed := map[string]uint64{}, 0
		for _, got := range bySession[id] {
			for _, used := range got.Destinations {
				bytes[used.Destination+" sent"] += used.BytesSent
				bytes[used.Destination+" received"] += used.BytesReceived
			}
			if got.Kind == api.UsageTraffic {
				continue
			}
			// A share is whole thousandths of a core.
			if timed++; got.PlacedMs != want.placedMS || got.HeldMs != want.heldMS || got.ParkedMs != want.parkedMS || math.Abs(float64(got.CoreUs)-want.coreUS) > float64(want.placedMS) ||
				got.MemoryMibMs != want.placedMS*uint64(got.MemoryMib) || got.Pool != want.pool || (got.Kind == api.UsageLive) != want.live {
				b.t.Fatalf("got %v, want %+v", got, *want)
			}
		}
		if timed != 1 || !maps.Equal(bytes, want.bytes) {
			b.t.Fatalf("session %s has %v, want %+v", id, bySession[id], *want)
		}
	}
}

// traffic draws a gateway's next report, which may be of a new run, or repeats any earlier one.
func (b *books) traffic(g *generator) *wire.Command {
	if len(b.reports) > 0 && g.oneIn(3) {
		b.seen["report repeated"]++
		return pick(g, b.reports...)
	}
	var sessions []*wire.SessionTraffic
	for _, id := range slices.Sorted(maps.Keys(b.bills)) {
		if one := b.bills[id]; g.oneIn(4) && (one.live || b.records[id] != nil) {
			used := &pb.DestinationUsage{Destination: pick(g, "d", "e"), BytesSent: uint64(g.below(100)), BytesReceived: uint64(g.below(100))}
			one.bytes[used.Destination+" sent"] += used.BytesSent
			one.bytes[used.Destination+" received"] += used.BytesReceived
			sessions = append(sessions, &wire.SessionTraffic{Session: id, Pool: one.pool, Destinations: []*pb.DestinationUsage{used}})
		}
	}
	b.reports = append(b.reports, g.countTraffic(uint64(len(b.reports)/10), uint64(len(b.reports)%10+1), sessions...))
	return b.reports[len(b.reports)-1]
}

// comingAndGoing lets pools park, and parks, wakes and gradually resumes more than other histories do.
func (g *generator) comingAndGoing() (commands []*wire.Command) {
	wakes := &wire.PlaceSessions{}
	g.store.Read(func(s *state.State) {
		spec, revision := s.Fleet()
		parking := proto.CloneOf(spec.Spec)
		for _, pool := range parking.GetPools() {
			if pool.CpuIsolation == "core" {
				pool.ParkAfter = durationpb.New(time.Minute)
			}
		}
		commands = append(commands, &wire.Command{Kind: &wire.Command_SetFleet{SetFleet: &wire.SetFleet{Fleet: parking, BaseRevision: revision}}})
		for _, session := range s.Waking() {
			cpus, _ := s.Placer().PlaceWake(session.ID)
			wakes.Wakes = append(wakes.Wakes, &wire.PlacedSession{Session: session.ID, Placement: wire.NewPlacement(placement.Placement{Node: session.Placement.Node, CPUs: cpus})})
		}
	})
	session := g.session()
	word := started(session.GetId())
	word.Parked = &wire.Parked{Wakes: pick[uint64](g, 0, 0, 1), Wake: g.oneIn(2)}
	commands = append(commands, &wire.Command{Kind: &wire.Command_PlaceSessions{PlaceSessions: wakes}}, report(session.GetNode(), word), g.plan())
	if over := g.scope(); g.oneIn(6) {
		commands = append(commands, pause(over), gradually(resume(over), api.HoldOperator))
	}
	return append(commands, g.steps(g.between(0, 2))...)
}

func TestUsageOfRandomHistoriesMatchesANaiveAccount(t *testing.T) {
	t.Parallel()
	seen := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		b := &books{t: t, seen: seen, bills: map[string]*bill{}, records: map[string]*pb.UsageRecord{}}
		dice := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "usage"), 0))
		reused := false
		settle := func(r *rig, batch *wire.Batch, results []state.Result) {
			for i, command := range batch.Commands { // Real ids are random, but the generator's come again once they are pruned.
				reused = reused || command.GetCreateSessions() != nil && slices.ContainsFunc(results[i].Sessions, func(id string) bool {
					return b.records[id] != nil && slices.Contains(command.GetCreateSessions().GetIds(), id)
				})
			}
			if reused {
				return
			}
			b.pass(r.now)
			if dice.IntN(8) == 0 {
				r.reload()
			}
			r.store.Read(func(s *state.State) {
				b.look(s)
				b.read(s)
				b.compare(s)
			})
		}
		play(t, 10, func(r *rig, batch *wire.Batch, results []state.Result) {
			settle(r, batch, results)
			g := &generator{rig: r, dice: dice}
			if len(r.log) == 1 {
				r.must(r.admitGateway("g")...)
			}
			r.now = r.now.Add(time.Duration(g.below(2000)) * time.Millisecond)
			results = r.do(append(g.comingAndGoing(), b.traffic(g))...)
			settle(r, r.log[len(r.log)-1], results)
		})
	})
	t.Log(seen)
	for _, event := range []string{
		"held true, parked true", "held true, parked false", "held false, parked true", "cores shared", "cores by cache", "cores by node",
		"held only by a ramp", "held only by session", "held only by pool", "held only by tenant", "held only by node", "held only by fleet",
		"final exited", "final lost", "traffic lost", "traffic ", "report repeated",
	} {
		if seen[event] == 0 && !t.Failed() {
			t.Errorf("no history reached %q, so the generator has become too tame", event)
		}
	}
}
