package state

import (
	"net/url"
	"slices"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// noRuntime is one that no node offers.
const noRuntime = "none"

// runtimeName is one word, whatever a node has called its runtime.
func runtimeName(runtime, isolation string) string {
	return url.PathEscape(runtime) + "/" + url.PathEscape(isolation)
}

func (n *Node) runtime() string { return runtimeName(n.Offer.GetRuntime(), n.Offer.GetIsolation()) }

// Pool returns the pool of this name, or an error for the caller.
func (s *State) Pool(name string) (*fleet.Pool, error) { return s.pool(name) }

// DrillPasses returns those that hold for a pool as it is now. The caller must not change them.
func (s *State) DrillPasses(pool string) []*pb.DrillPass { return s.drills[pool].GetPasses() }

// drilledRuntimes is a placement.Request's Runtimes.
func (s *State) drilledRuntimes(pool *fleet.Pool, spec *pb.SessionSpec) string {
	if !pool.Spec.GetRequireDrill() || spec.GetDrill() {
		return ""
	}
	names := noRuntime
	for _, pass := range s.DrillPasses(pool.Name) {
		names += " " + runtimeName(pass.GetRuntime(), pass.GetIsolation())
	}
	return names
}

// checkDrilled refuses a session that only a new drill could get placed.
func (s *State) checkDrilled(pool *fleet.Pool, spec *pb.SessionSpec) error {
	drilled := s.drilledRuntimes(pool, spec)
	if drilled == "" {
		return nil
	}
	lacking := "its present image and policy"
	if drilled != noRuntime {
		runtimes, others := strings.Fields(drilled), false
		nodes := s.nodes
		if named := nodes[spec.GetNode()]; named != nil {
			nodes = map[string]*Node{named.Name: named}
		}
		for _, node := range nodes { // The answer is the same in any order.
			if !s.couldRun(node, pool) {
				continue
			}
			if slices.Contains(runtimes, node.runtime()) {
				return nil
			}
			others = true
		}
		if !others { // It waits for a node, as any session would.
			return nil
		}
		lacking = "the runtime of any node that could run this one"
	}
	return refuse(api.RefusalDrillRequired, "pool %s has require_drill, and no drill has passed for %s; have an operator run `bulkhead drill --pool %[1]s`", pool.Name, lacking)
}

func (s *State) couldRun(node *Node, pool *fleet.Pool) bool {
	return node.Offer != nil && !node.Revoked &&
		node.Grant.GetPartition().GetSensitivity() == string(pool.Sensitivity) && (s.Serves(node.Name, pool.Tenant) || s.ownerOf(node) == placement.Claimable)
}

// beginDrill marks from which session on a pool's policy has stayed the same.
func (s *State) beginDrill(session *Session) {
	if pool := session.Spec.GetPool(); session.Spec.GetDrill() && s.drills[pool] == nil {
		s.drills[pool] = &wire.DrillRecord{Pool: pool, SinceSequence: session.Sequence}
	}
}

// PolicyOf returns what a drill of the pool vouches for, or nil if there is no such pool. It shares f's destinations.
func PolicyOf(f *fleet.Compiled, name string) *pb.Fleet {
	pool := f.Pools[name]
	if pool == nil {
		return nil
	}
	policy := &pb.Fleet{Pools: []*pb.Pool{proto.CloneOf(pool.Spec)}}
	// A pool may be drilled first, and made to require that afterwards.
	policy.Pools[0].RequireDrill = false
	for _, destination := range f.Spec.GetDestinations() {
		if destination.GetTenant() == pool.Tenant && pool.Grants(destination.GetName()) {
			policy.Destinations = append(policy.Destinations, destination)
		}
	}
	return policy
}

// dropStaleDrills compares policies and not their digests, since releases may encode a message differently.
func (s *State) dropStaleDrills(was *fleet.Compiled) {
	for pool := range s.drills {
		if !proto.Equal(PolicyOf(was, pool), PolicyOf(s.fleet, pool)) {
			delete(s.drills, pool)
		}
	}
}

// DrillNode returns the one node on which a drill's sessions have run. It is nil if none of them started.
func (s *State) DrillNode(pool string, ids []string) (node *Node, err error) {
	for _, id := range ids {
		session := s.sessions[id]
		if session == nil || !session.Spec.GetDrill() || session.Spec.GetPool() != pool {
			return nil, transport.Errorf(connect.CodeInvalidArgument, "%.64q is no drill session of pool %s; record a drill as soon as it has run", id, pool)
		}
		if !session.Started() {
			continue
		}
		ranOn := s.nodes[session.Placement.Node]
		if ranOn == nil || node != nil && ranOn != node || ranOn.Offer.GetIsolation() != session.Isolation {
			return nil, refuse(api.RefusalDrillStale, "the drill's sessions did not all run on one node as that is now; run it again")
		}
		node = ranOn
	}
	return node, nil
}

func (s *State) recordDrill(command *wire.RecordDrill) error {
	pool, err := s.pool(command.GetPool())
	if err != nil {
		return err
	}
	if command.GetPassed() {
		err = s.givePass(command)
	} else {
		// With the record goes its sequence, so no drill that began before this one failed can pass.
		delete(s.drills, pool.Name)
	}
	if err == nil {
		s.witnessDrill(command)
	}
	return err
}

func (s *State) givePass(command *wire.RecordDrill) error {
	pool := command.GetPool()
	node, err := s.DrillNode(pool, command.GetSessions())
	if err != nil {
		return err
	}
	if node == nil {
		return transport.Errorf(connect.CodeInvalidArgument, "a drill cannot pass unless one of its sessions has run")
	}
	record := s.drills[pool]
	if record == nil || slices.ContainsFunc(command.GetSessions(), func(id string) bool { return s.sessions[id].Sequence < record.GetSinceSequence() }) {
		return refuse(api.RefusalDrillStale, "pool %s has changed, or failed another drill, since this one began; run it again", pool)
	}
	pass := &pb.DrillPass{
		Id: command.GetId(), Runtime: node.Offer.GetRuntime(), Isolation: node.Offer.GetIsolation(),
		RecordedBy: command.GetWho(), RecordedAt: timestamp(s.now),
	}
	others := slices.DeleteFunc(slices.Clone(record.GetPasses()), func(old *pb.DrillPass) bool {
		return runtimeName(old.GetRuntime(), old.GetIsolation()) == node.runtime()
	})
	s.drills[pool] = &wire.DrillRecord{Pool: pool, SinceSequence: record.GetSinceSequence(), Passes: append(others, pass)}
	return nil
}

func (s *State) witnessDrill(command *wire.RecordDrill) {
	s.witness(func() *pb.AuditEvent {
		event := s.ScopeEvent(fleet.Scope{Kind: api.ScopePool, Name: command.GetPool()}, audit.KindDrill, "pass")
		event.Who, event.Details = command.GetWho(), map[string]string{"drill": command.GetId()}
		if !command.GetPassed() {
			event.Action, event.Outcome = "withdraw", audit.Failed
		}
		return event
	})
}

// GrantedDecoy returns the session's decoy destination of that name, or nil.
func (s *Session) GrantedDecoy(name string) *pb.Destination {
	at, ok := fleet.DecoyAddress(s.Spec.GetDecoy())
	for _, decoy := range fleet.Decoys {
		if ok && decoy.Name() == name && (decoy.Granted() || crashpoint.Removed("grants")) {
			return decoy.Destination(s.Tenant(), at)
		}
	}
	return nil
}

// withDecoys adds a session's own grants to its pool's.
func (s *Session) withDecoys(grants []*wire.Grant) []*wire.Grant {
	at, ok := fleet.DecoyAddress(s.Spec.GetDecoy())
	for _, decoy := range fleet.Decoys {
		if ok && decoy.Granted() {
			grants = append(slices.Clip(grants), newGrant(decoy.Destination(s.Tenant(), at)))
		}
	}
	return grants
}
