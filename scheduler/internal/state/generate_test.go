package state_test

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Few names, so that commands collide.
var (
	poolNames = []string{"a/x", "a/y", "b/x", "c/x"}
	nodeNames = []string{"n1", "n2", "n3"}
)

// generator draws commands that are mostly sensible for the state before their batch.
type generator struct {
	*rig
	dice  *rand.Rand
	ids   int
	plans []*wire.Command
	stops []*wire.Command
}

// play draws a history and applies it. Each batch is shown to observe once it has been applied.
func play(t *rapid.T, batches int, observe func(*rig, *wire.Batch, []state.Result)) *rig {
	g := &generator{rig: newRig(t)}
	// Rapid draws one seed for each batch: its own ranges favour small values, which would skew the mix.
	reseed := func() { g.dice = rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), uint64(len(g.log)))) }
	reseed()
	do := func(commands ...*wire.Command) {
		results := g.do(commands...)
		observe(g.rig, g.log[len(g.log)-1], results)
	}
	do(pause("fleet"), bootstrap(&wire.Limits{
		Pending: g.between(8, 16), PendingPerTenant: g.between(4, 9), PendingBytesPerTenant: uint64(g.between(150, 400)),
		EndedSessions: g.between(0, 4), HoldsPerScope: g.between(1, 2), Receipts: g.between(1, 5), ReceiptLines: g.between(2, 12),
	}), g.fleet())
	for _, name := range nodeNames {
		do(g.enrol(name)...)
	}
	do(g.create(), g.create(), g.create())
	for range batches {
		reseed()
		g.now = g.now.Add(pick(g, time.Second, time.Second, time.Minute, -time.Hour, 2*time.Hour))
		var batch []*wire.Command
		for size := int(g.between(1, 4)); len(batch) < size && (batch == nil || !endsBatch(batch[len(batch)-1])); {
			batch = append(batch, g.commands()...)
		}
		do(batch...)
	}
	return g.rig
}

func (g *generator) below(n int) int              { return g.dice.IntN(n) }
func (g *generator) between(low, high int) uint32 { return uint32(low + g.below(high-low+1)) }
func (g *generator) oneIn(n int) bool             { return g.below(n) == n-1 }
func pick[T any](g *generator, options ...T) T    { return options[g.below(len(options))] }

func (g *generator) commands() []*wire.Command {
	if commands := g.deadline(); commands != nil && g.oneIn(2) {
		return commands
	}
	if g.oneIn(18) {
		return g.supervision()
	}
	if command := g.review(); command != nil {
		return []*wire.Command{command}
	}
	var command *wire.Command
	switch roll := g.below(164); {
	case roll >= 132:
		return g.idleness()
	case roll >= 130:
		return g.recovery()
	case roll >= 116:
		return g.aftermath()
	case roll >= 100:
		return g.retirement()
	case roll < 22:
		if command = g.placements(); g.oneIn(5) {
			return []*wire.Command{g.fleet(), command} // Quotas and sizes change under the plan.
		}
	case roll < 42:
		command = g.create()
	case roll < 58:
		command = g.report()
	case roll < 62:
		command = stop(g.session().GetId(), pick(g, 0, time.Second, time.Minute))
	case roll < 67:
		command = g.asked(pause(g.scope()))
	case roll < 70:
		command = g.asked(revoke(g.scope()))
	case roll < 86:
		command = g.asked(resume(g.heldScope()))
	case roll < 90:
		command = g.fleet()
	case roll < 94:
		command = register(pick(g, nodeNames...), g.hostileCapacity())
	case roll < 96:
		command = removeNode(pick(g, nodeNames...))
	case roll < 98:
		name := pick(g, nodeNames...)
		return append([]*wire.Command{removeNode(name)}, g.enrol(name)...)
	default:
		command = pick(g, bootstrap(roomy()), setLease(time.Minute), g.anchor(), g.anchor(), join("t1", "n2"), join("t2", ""), pick(g, emptyCommands()...))
	}
	return []*wire.Command{command}
}

// deadline expires a drain that has sessions to stop, if there is one, often under a hold.
func (g *generator) deadline() (commands []*wire.Command) {
	g.store.Read(func(s *state.State) {
		for _, node := range s.Nodes() {
			if standing := s.DrainOf(node); standing.GetDeadline() != nil && !standing.GetExpired() && node.Sessions() > 0 {
				over, expiry := pick(g, "fleet", "tenant a", "node "+node.Name), expire(node.Name, standing.GetSequence())
				commands = pick(g, []*wire.Command{expiry}, []*wire.Command{g.asked(pause(over)), expiry},
					[]*wire.Command{g.asked(pause(over)), expiry, g.asked(resume(over))})
			}
		}
	})
	return commands
}

// retirement favours a node that has a drain, so that some come all the way to being erased.
func (g *generator) retirement() []*wire.Command {
	name, sequence := pick(g, nodeNames...), uint64(0)
	g.store.Read(func(s *state.State) {
		for _, node := range s.Nodes() {
			if standing := s.DrainOf(node); standing != nil && !g.oneIn(3) {
				name, sequence = node.Name, standing.GetSequence()
			}
		}
	})
	if sequence == 0 && !g.oneIn(4) {
		return []*wire.Command{drain(cmp.Or(g.session().GetNode(), name), pick(g, nil, new(time.Duration), new(time.Hour), new(time.Hour)))}
	}
	return pick(g,
		[]*wire.Command{drain(name, new(time.Minute))},
		[]*wire.Command{cancelDrain(name)},
		[]*wire.Command{expire(name, pick(g, sequence, sequence-1))},
		[]*wire.Command{release(name)},
		[]*wire.Command{release(name), pick(g, cancelDrain(name), drain(name, nil))},
		[]*wire.Command{release(name), erased(name, name)},
		[]*wire.Command{erased(name, pick(g, name, name, "another key"))},
	)
}

// emptyCommands returns one command of each kind in the schema, with nothing set.
func emptyCommands() (commands []*wire.Command) {
	fields := (&wire.Command{}).ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		command := &wire.Command{}
		command.ProtoReflect().Mutable(fields.Get(i))
		commands = append(commands, command)
	}
	return commands
}

func (g *generator) fleet() *wire.Command {
	var revision uint64
	g.store.Read(func(s *state.State) { _, revision = s.Fleet() })
	command := setFleet(revision, slices.DeleteFunc(slices.Clone(poolNames), func(string) bool { return g.oneIn(10) })...)
	limit := func(most int) *uint32 {
		if g.oneIn(5) {
			return new(g.between(0, most))
		}
		return nil
	}
	for _, tenant := range command.GetSetFleet().GetFleet().GetTenants() {
		tenant.Quota = &pb.Quota{Sessions: limit(4), Vcpus: limit(6), Cores: limit(4), ClaimedNodes: limit(1), Memory: pick(g, nil, nil, new("512MiB"))}
	}
	for _, pool := range command.GetSetFleet().GetFleet().GetPools() {
		pool.Vcpus, pool.Overcommit, pool.Memory = pick[uint32](g, 1, 1, 2, 3), g.between(1, 3), pick(g, "128MiB", "256MiB")
		pool.CpuIsolation = pick(g, "core", "core", "core", "core", "cache", "node")
		pool.Artifacts = exportPolicy()
		pool.WorkloadApi = g.oneIn(3)
		g.letIdle(pool)
		if g.oneIn(12) {
			pool.Sensitivity = "restricted"
		}
	}
	return command
}

func (g *generator) enrol(name string) []*wire.Command {
	token, sensitivity, tenancy := pick(g, "t1", "t2"), "internal", pick(g, "shared", "shared", "claimable", "a")
	if g.oneIn(6) {
		sensitivity = "restricted" // Not valid if it is also shared.
	}
	return []*wire.Command{grant(token, sensitivity, tenancy, g.now.Add(time.Hour)), join(token, name), register(name, g.capacity())}
}

func (g *generator) capacity() *wire.Capacity {
	capacity := machine(g.between(2, 6), g.between(1, 2), g.between(1, 2), pick[uint32](g, 512, 1024, 4096))
	capacity.Reserved, capacity.OverheadMib = pick(g, nil, nil, []uint32{1}), pick[uint32](g, 0, 32)
	capacity.ParkedPerCore = pick[uint32](g, 0, 0, 1)
	return capacity
}

func (g *generator) hostileCapacity() *wire.Capacity {
	capacity := g.capacity()
	switch g.below(16) {
	case 0:
		return nil
	case 1:
		return machine(grantedCPUs, 2, 1, 1024)
	case 2:
		capacity.Memory = []*wire.Memory{{Mib: math.MaxUint32}, {Numa: 1, Mib: 1025}}
	case 3:
		capacity.Cpus[0].Numa = -1
	case 4:
		capacity.Cpus[1].Id = 0
	case 5:
		capacity.Cpus[1].Core, capacity.Cpus[1].Cache = 0, 0
	}
	return capacity
}

func (g *generator) create() *wire.Command {
	var ids []string
	for range g.between(1, 3) {
		if g.ids++; g.oneIn(20) {
			ids = append(ids, fmt.Sprint("s", g.below(g.ids)))
		} else {
			ids = append(ids, fmt.Sprint("s", g.ids))
		}
	}
	command := create(pick(g, "", "", "", "k1", "k2"), pick(g, poolNames...), ids...)
	for _, spec := range command.GetCreateSessions().GetSpecs() {
		spec.Group = pick(g, "", "g", "g", "h")
		if g.oneIn(12) {
			spec.Node = pick(g, nodeNames...)
		}
	}
	return command
}

func (g *generator) placements() *wire.Command {
	g.plans = append(g.plans, g.draft(g.oneIn(3)))
	command := g.plans[len(g.plans)-1]
	if g.oneIn(5) {
		command = pick(g, g.plans...)
	}
	command = proto.CloneOf(command)
	plan := command.GetPlaceSessions().GetSessions()
	for _, planned := range plan {
		switch other := g.session(); g.below(20) {
		case 15:
			// Not one that the plan has already: the model could not tell which entry was accepted.
			if !slices.ContainsFunc(plan, func(p *wire.PlacedSession) bool { return p.Session == other.GetId() }) {
				planned.Session = other.GetId()
			}
		case 16:
			planned.Placement.Node, planned.Placement.Cpus = other.GetNode(), other.GetCpus()
		case 17:
			planned.Placement.Node = pick(g, nodeNames...)
		case 18:
			planned.Placement.Cpus = pick(g, planned.Placement.Cpus[1:], append(planned.Placement.Cpus, g.between(0, 5)))
		case 19:
			planned.Placement.Memory = pick(g, nil, []*wire.Memory{{Mib: 1}}, []*wire.Memory{{Numa: -1, Mib: 128}})
		}
	}
	return command
}

// session returns any session, more often a placed one, and sometimes nil.
func (g *generator) session() *pb.Session {
	sessions := []*pb.Session{nil}
	g.store.Read(func(s *state.State) {
		for session := range s.Sessions(0) {
			described := &pb.Session{Id: session.ID, Node: session.Placement.Node, Cpus: wire.Convert[uint32](session.Placement.CPUs)}
			if sessions = append(sessions, described); !session.Pending() && !session.Ended() {
				sessions = append(sessions, described, described)
			}
		}
	})
	return pick(g, sessions...)
}

func (g *generator) report() *wire.Command {
	session := g.session()
	id, node := session.GetId(), session.GetNode()
	if node == "" || g.oneIn(6) {
		node = pick(g, nodeNames...)
	}
	failed := &wire.SessionStatus{Session: id, Outcome: &wire.Outcome{Failure: pick(g, "", "no image"), EvidenceKept: g.oneIn(2)}}
	return report(node, pick(g, started(id), exporting(id), failed), pick(g, nil, nil, started(id), exited(g.session().GetId())))
}

func (g *generator) scope() string {
	session, pool := "session "+g.session().GetId(), "pool "+pick(g, poolNames...)
	return pick(g, session, session, pool, pool, "tenant "+pick(g, "a", "b", "c"), "node "+pick(g, nodeNames...), "fleet", pick(g, "fleet x", "rack 1", "node"))
}

func (g *generator) heldScope() string {
	var holds []*wire.HoldRecord
	g.store.Read(func(s *state.State) { holds = s.Holds() })
	if len(holds) == 0 || g.oneIn(6) {
		return g.scope()
	}
	return scopeText(pick(g, holds...).GetHold().GetScope())
}
