package state

import (
	"cmp"
	"maps"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// maxNomadStops bounds a pool's orders, which a periodic job would add to for as long as it is
	// revoked. The jobs that the revoke itself finds are all kept: their sessions bound them.
	maxNomadStops = 1024
	// maxNamedJobs bounds the list in a receipt.
	maxNamedJobs = 100
)

type nomadJob struct{ namespace, id string }

func jobOf(task *pb.NomadTask) nomadJob { return nomadJob{task.GetNamespace(), task.GetJob()} }

func orderedJob(order *wire.NomadStop) nomadJob {
	return nomadJob{order.GetJob().GetNamespace(), order.GetJob().GetId()}
}

// nomadStops are the orders to stop jobs, by pool. One is kept until Nomad has carried it out, so that
// no outage or early resume spares the job, and until its pool is resumed, so that the resume can name it.
type nomadStops map[string]map[nomadJob]*wire.NomadStop

func (n nomadStops) put(order *wire.NomadStop) {
	pool := order.GetJob().GetPool()
	if n[pool] == nil {
		n[pool] = map[nomadJob]*wire.NomadStop{}
	}
	n[pool][orderedJob(order)] = order
}

func (n nomadStops) drop(order *wire.NomadStop) {
	pool := order.GetJob().GetPool()
	if delete(n[pool], orderedJob(order)); len(n[pool]) == 0 {
		delete(n, pool)
	}
}

func byJob(a, b *wire.NomadStop) int {
	x, y := a.GetJob(), b.GetJob()
	return cmp.Or(cmp.Compare(x.GetPool(), y.GetPool()), cmp.Compare(x.GetNamespace(), y.GetNamespace()), cmp.Compare(x.GetId(), y.GetId()))
}

// NomadStops returns every order, by pool and job.
func (s *State) NomadStops() []*wire.NomadStop {
	return s.nomadStopsOf(func(string) bool { return true })
}

func (s *State) nomadStopsOf(wanted func(pool string) bool) (orders []*wire.NomadStop) {
	for pool, ofPool := range s.nomadStops {
		if wanted(pool) {
			orders = slices.AppendSeq(orders, maps.Values(ofPool))
		}
	}
	slices.SortFunc(orders, byJob)
	return orders
}

// PoolRevoked reports whether a revoke of the pool, its tenant or the fleet has yet to be resumed.
func (s *State) PoolRevoked(pool string) bool { return len(s.revokesOver(pool, nil)) > 0 }

func (s *State) revokesOver(pool string, except []*wire.HoldRecord) (holds []*pb.Hold) {
	for _, scope := range fleet.ScopesOver("", pool, "") {
		for _, record := range s.holds[scope] {
			if record.GetHold().GetAction() == api.ActionRevoke && !slices.Contains(except, record) {
				holds = append(holds, record.GetHold())
			}
		}
	}
	return holds
}

func newNomadStop(pool string, task *pb.NomadTask) *wire.NomadStop {
	return &wire.NomadStop{Job: &pb.NomadJob{Namespace: task.GetNamespace(), Id: task.GetJob(), Pool: pool}, JobIndex: task.GetJobIndex()}
}

// stopNomadJobs is part of a revoke. That of one session or node orders nothing: the job may go on elsewhere.
func (s *State) stopNomadJobs(scope fleet.Scope, stop *Stop) {
	if scope.Kind == api.ScopeSession || scope.Kind == api.ScopeNode {
		return
	}
	found := nomadStops{}
	for name := range stop.Nodes {
		for session := range s.nodes[name].NomadSessions() {
			pool, task := session.Spec.GetPool(), session.Spec.GetNomad()
			if session.in(scope) && task.GetJobIndex() >= found[pool][jobOf(task)].GetJobIndex() {
				found.put(newNomadStop(pool, task))
			}
		}
	}
	var orders []*wire.NomadStop
	for _, ofPool := range found {
		orders = slices.AppendSeq(orders, maps.Values(ofPool))
	}
	slices.SortFunc(orders, byJob)
	for i, order := range orders {
		orders[i] = s.keepNomadStop(order)
	}
	stop.nameJobs(orders)
}

// keepNomadStop returns the standing order if that already covers this submission of the job.
func (s *State) keepNomadStop(order *wire.NomadStop) *wire.NomadStop {
	if standing := s.nomadStops[order.GetJob().GetPool()][orderedJob(order)]; standing != nil && standing.GetJobIndex() >= order.GetJobIndex() {
		return standing
	}
	order.Sequence = s.nextSequence()
	s.nomadStops.put(order)
	return order
}

func (stop *Stop) nameJobs(orders []*wire.NomadStop) {
	stop.NomadJobCount = len(orders)
	for _, order := range orders[:min(len(orders), maxNamedJobs)] {
		stop.NomadJobs = append(stop.NomadJobs, order.GetJob())
	}
}

// orderNomadStop does nothing if the pool was resumed meanwhile: Nomad's next try then succeeds.
func (s *State) orderNomadStop(command *wire.OrderNomadStop) error {
	pool, task := command.GetPool(), command.GetTask()
	if task == nil || !s.PoolRevoked(pool) {
		return nil
	}
	if orders := s.nomadStops[pool]; orders[jobOf(task)] == nil && len(orders) >= maxNomadStops {
		var oldest *wire.NomadStop
		for _, order := range orders {
			if order.GetJob().GetStopped() && (oldest == nil || order.GetSequence() < oldest.GetSequence()) {
				oldest = order
			}
		}
		if oldest == nil {
			return transport.Errorf(connect.CodeResourceExhausted, "pool %s has %d jobs that Nomad has yet to stop", pool, len(orders))
		}
		s.nomadStops.drop(oldest)
	}
	s.keepNomadStop(newNomadStop(pool, task))
	return nil
}

func (s *State) settleNomadStop(command *wire.SettleNomadStop) {
	pool := command.GetOrder().GetJob().GetPool()
	switch order := s.nomadStops[pool][orderedJob(command.GetOrder())]; {
	case order == nil || order.GetSequence() != command.GetOrder().GetSequence():
	case s.PoolRevoked(pool):
		order = proto.CloneOf(order)
		order.Job.Stopped = true
		s.nomadStops.put(order)
	default:
		s.nomadStops.drop(order)
	}
}

// nomadStopsEndedBy returns the orders of the pools whose last revokes are among these holds.
func (s *State) nomadStopsEndedBy(lifted []*wire.HoldRecord) []*wire.NomadStop {
	return s.nomadStopsOf(func(pool string) bool { return s.PoolRevoked(pool) && len(s.revokesOver(pool, lifted)) == 0 })
}

// forgetNomadStops is part of a resume, and comes before its holds are dropped.
func (s *State) forgetNomadStops(lifted []*wire.HoldRecord) {
	for _, order := range s.nomadStopsEndedBy(lifted) {
		if order.GetJob().GetStopped() {
			s.nomadStops.drop(order)
		}
	}
}
