package chaos

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"

	"github.com/anishathalye/porcupine"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

// conclude ends the load on a healed fleet, and demands that it converge.
func (w *workload) conclude() {
	w.finish()
	w.awaitServers()
	for _, n := range w.nodes {
		n.signal(calmSignal)
		w.awaitNode(n.name)
	}
	w.poll(w.compareWithNodes)
	w.readEveryReplica()
	w.runOnEveryNode()
}

// compareWithNodes demands that the nodes do just what the servers say that they do.
func (w *workload) compareWithNodes(ctx context.Context) error {
	page, err := w.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{PageSize: 1000, Filter: &pb.SessionFilter{
		States: []string{api.SessionStarting, api.SessionRunning, api.SessionParked, api.SessionPaused, api.SessionStopping},
	}})
	if err != nil {
		return err
	}
	said, seen := map[string]string{}, map[string]string{}
	for _, session := range page.GetSessions() {
		if session.GetState() != api.SessionPaused || session.GetStartedAt() != nil {
			said[session.GetId()] = session.GetState() + " on " + session.GetNode()
		}
	}
	warm := map[string]bool{}
	for _, event := range w.events.all() {
		if warm[event.Session] = warm[event.Session] || event.Kind == simnode.Booted; warm[event.Session] {
			continue
		}
		switch event.Kind {
		case simnode.Parked:
			// A node has nothing to do for a hold on a parked session.
			if seen[event.Session] = api.SessionParked + " on " + event.Node; said[event.Session] == api.SessionPaused+" on "+event.Node {
				seen[event.Session] = said[event.Session]
			}
		case simnode.Started, simnode.Thawed, simnode.Woken:
			seen[event.Session] = api.SessionRunning + " on " + event.Node
		case simnode.Frozen:
			seen[event.Session] = api.SessionPaused + " on " + event.Node
		case simnode.Ended:
			delete(seen, event.Session)
		}
	}
	if !maps.Equal(said, seen) {
		return fmt.Errorf("the servers say %v, and the nodes have %v", said, seen)
	}
	return nil
}

// readEveryReplica lets each server lead in turn, since only the leader answers from its own state.
func (w *workload) readEveryReplica() {
	k, written := w.newWorker(0, workers+len(lanes)), byPool(w.history)
	for _, s := range w.servers {
		w.makeLeader(s)
		for _, p := range w.pools {
			final := k.record(p.listSessions(), true).saw
			final.holds = k.record(p.listHolds(), true).saw.holds
			if err := checkNothingLost(written[p.name], final); err != nil {
				w.t.Errorf("on %s: %v", s, err)
			}
		}
	}
}

// runOnEveryNode shows that no core has leaked: once all else is revoked, every one is free and usable.
func (w *workload) runOnEveryNode() {
	k := w.newWorker(0, workers+len(lanes))
	for i := range lanes {
		k.record(w.current[i].Load().hold(revoke, lastNumber, 0), true)
	}
	for _, n := range w.nodes {
		var node *pb.Node
		w.poll(func(ctx context.Context) (err error) {
			// A create and a resume that were in doubt may have landed after a pool's revoke.
			page, err := w.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{Filter: &pb.SessionFilter{
				Node: n.name, States: []string{api.SessionRunning, api.SessionParked, api.SessionPaused},
			}})
			for _, session := range page.GetSessions() {
				_, _ = w.Sessions.StopSession(ctx, &pb.StopSessionRequest{Id: session.GetId()}) // The next poll tries again.
			}
			if err == nil {
				node, err = w.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: n.name})
			}
			if err == nil && int(node.GetFreeCores()) != n.spec.Topology.Cores {
				err = fmt.Errorf("not all cores are free: %v", node)
			}
			return err
		})
		for _, l := range lanes {
			if owner := node.GetClaimedBy(); l.sensitivity == n.spec.Sensitivity && (l.tenant == owner || l.tenant == n.spec.Tenancy || n.spec.Tenancy == "shared") {
				w.awaitSession(w.create(&pb.SessionSpec{Pool: k.openPool(l).name, Node: n.name}), api.SessionRunning)
				break
			}
		}
	}
}

// judge runs last in a test, even in one that has failed early: the history may say why.
func (w *workload) judge() {
	w.finish()
	events := w.events.all()
	stops, stopsErr := checkStopsHold(w.history, events)
	claims, claimsErr := checkClaims(events)
	err := errors.Join(stopsErr, claimsErr, checkRunsOnce(events), checkPartitions(events, laneNodes, sensitivityOf), checkCores(events, laneNodes),
		checkLinearizable(w.history, func(search porcupine.LinearizationInfo) {
			check(w.t, porcupine.VisualizePath(poolModel, search, filepath.Join(os.Getenv(logDirEnv), "history.html")))
		}))
	if err != nil {
		w.t.Error(err)
	}

	outcomes, kinds := map[outcome]int{}, map[simnode.Kind]int{}
	for _, op := range w.history {
		outcomes[op.outcome]++
	}
	for _, event := range events {
		kinds[event.Kind]++
	}
	w.t.Logf("judged the calls %v in %d pools, %d lasting stops, %d claims, and the simulated nodes' events %v", outcomes, len(w.pools), stops, claims, kinds)
	if !w.t.Failed() && (stops == 0 || kinds[simnode.Started] == 0 || kinds[simnode.Frozen] == 0 || !w.strict && (claims == 0 || kinds[simnode.Woken] == 0)) {
		w.t.Error("too little happened for the checks to mean anything")
	}
}
