package state

import (
	"iter"
	"slices"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// WhoNomad stands for Nomad where a token's name would. No token's has a capital letter.
const WhoNomad = "Nomad"

// nomadKey is an idempotency key that no caller can have: theirs begin with their names.
func nomadKey(node, taskID string) string { return "\n" + node + "\n" + taskID }

// NomadSession returns the session that a node was given for a Nomad task id, or nil.
func (s *State) NomadSession(node, taskID string) *Session {
	if key := s.createKeys[nomadKey(node, taskID)]; key != nil {
		return s.sessions[key.record.GetSessions()[0]]
	}
	return nil
}

// NomadSessions yields, in no order, the node's sessions that run Nomad tasks and have not ended.
func (n *Node) NomadSessions() iter.Seq[*Session] {
	return func(yield func(*Session) bool) {
		for _, session := range n.sessions {
			if session.Spec.GetNomad() != nil && !session.Ended() && !yield(session) {
				return
			}
		}
	}
}

// RunsOf returns, oldest first, the node's sessions for any run of this task that have not ended.
func (n *Node) RunsOf(task *pb.NomadTask) []*Session {
	return slices.DeleteFunc(slices.SortedFunc(n.NomadSessions(), bySequence), func(session *Session) bool {
		other := session.Spec.GetNomad()
		return other.GetAllocation() != task.GetAllocation() || other.GetTask() != task.GetTask()
	})
}

// Drives reports whether the session runs a Nomad task on this node, and not on an earlier one of its name.
func (n *Node) Drives(session *Session) bool {
	return session.Spec.GetNomad() != nil && session.Placement.Node == n.Name && (!session.Ended() || session.created >= n.Joined)
}

// CheckNomadTask refuses a Nomad task's session for any reason but a lack of room.
func (s *State) CheckNomadTask(spec *pb.SessionSpec) error {
	task, pool := spec.GetNomad(), spec.GetPool()
	if _, _, err := fleet.SplitPool(pool); err != nil {
		return transport.Errorf(connect.CodeInvalidArgument, "%w", err)
	}
	// Before the pool is looked up, so that the answer is the same for another's pool and for none.
	switch tenant := s.fleet.NomadTenant(task.GetNamespace()); {
	case tenant == "":
		return transport.Errorf(connect.CodePermissionDenied,
			"Nomad namespace %q belongs to no tenant; an operator can add it to a tenant's nomad_namespaces", task.GetNamespace())
	case tenant != fleet.TenantOf(pool):
		return transport.Errorf(connect.CodePermissionDenied,
			"jobs of Nomad namespace %q run as tenant %s, and cannot use pool %s; name a pool of %[2]s", task.GetNamespace(), tenant, pool)
	case s.fleet.Pools[pool] == nil:
		return transport.Errorf(connect.CodeInvalidArgument, "there is no pool %q; `bulkhead pool list` shows the pools", pool)
	}
	if holds := s.revokesOver(pool, nil); len(holds) > 0 {
		return transport.Refuse(connect.CodePermissionDenied, &pb.Refusal{Reason: api.RefusalHeld, Holds: holds},
			"cannot create a session in pool %s: %s is held, %s, so this job is being stopped; run it again after a resume",
			pool, fleet.ScopeOf(holds[0].GetScope()), Account(holds[0]))
	}
	if order := s.nomadStops[pool][jobOf(task)]; order != nil && task.GetJobIndex() <= order.GetJobIndex() {
		return transport.Errorf(connect.CodePermissionDenied,
			"pool %s was revoked while this job used it, so the job is being stopped; run it again once it has", pool)
	}
	return s.admitOne(spec)
}

// IsRevocation reports whether an error is CheckNomadTask's for a pool that is revoked.
func IsRevocation(err error) bool {
	return connect.CodeOf(err) == connect.CodePermissionDenied && api.RefusalOf(err).GetReason() == api.RefusalHeld
}

// admitNomadTask trusts nothing in the plan, and queues nothing: Nomad has chosen the node, and only
// a refusal lets it choose another. The code Aborted means that the plan was stale.
func (s *State) admitNomadTask(command *wire.AdmitNomadTask) ([]string, error) {
	id, spec, place := command.GetSession(), command.GetSpec(), command.GetPlacement().Decode()
	task := spec.GetNomad()
	if first := s.NomadSession(spec.GetNode(), task.GetTaskId()); first != nil {
		return []string{first.ID}, nil
	}
	if err := s.CheckNomadTask(spec); err != nil {
		return nil, err
	}
	node, err := s.Node(spec.GetNode())
	if err != nil {
		return nil, err
	}
	// One task is one session, however many ids its node makes up.
	if slices.ContainsFunc(node.RunsOf(task), func(run *Session) bool { return run.Termination == nil }) {
		return nil, refuse(api.RefusalInUse, "another run of task %s still has a session; try again", task.GetTask())
	}
	s.placer.Trial(func(trial *placement.Trial) { err = trial.Assign(s.Request(&Session{ID: id, Spec: spec}), place) })
	if err != nil || !s.takesWork(node) {
		return nil, transport.Errorf(connect.CodeAborted, "node %s changed while the session was being placed; try again", node.Name)
	}
	create := &wire.CreateSessions{Key: nomadKey(node.Name, task.GetTaskId()), Ids: []string{id}, Specs: []*pb.SessionSpec{spec}}
	if _, err := s.createSessions(create); err != nil {
		return nil, err
	}
	return s.placeSessions(&wire.PlaceSessions{Sessions: []*wire.PlacedSession{{Session: id, Placement: command.GetPlacement()}}}), nil
}

// followNomadDrain sets no deadline. Nomad's own ends its tasks, and a Nomad client, which says for
// itself which node it is, must not be able to stop that node's other sessions.
func (s *State) followNomadDrain(command *wire.FollowNomadDrain) error {
	name := command.GetNode()
	if err := s.checkDrainable(name); err != nil {
		return err
	}
	switch drain := s.drains[name]; {
	case command.GetDraining() && drain == nil:
		s.drains[name] = &wire.DrainRecord{Node: name, Sequence: s.nextSequence(), Who: WhoNomad, StartedUnixNano: s.now, ByNomad: true}
		s.retireIn(s.nodes[name].scope(), "its node is being drained")
	case !command.GetDraining() && drain.GetByNomad():
		delete(s.drains, name)
	}
	return nil
}
