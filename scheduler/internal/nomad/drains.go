package nomad

import (
	"cmp"
	"context"

	nomadapi "github.com/hashicorp/nomad/api"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// followDrains leaves a node as it is while Nomad has no word on it, as when its host is off for repairs.
func (c Controller) followDrains(ctx context.Context) (failure error) {
	options, err := c.Nomad.query(ctx, "")
	if err != nil {
		return err
	}
	clients, _, err := c.Nomad.api.Nodes().List(options)
	if err != nil {
		return err
	}
	var changes []*wire.FollowNomadDrain
	drained := drainedNodes(clients)
	c.State.Read(func(s *state.State) {
		for name, draining := range drained {
			node, err := s.Node(name)
			if err != nil || node.Revoked {
				continue
			}
			if drain := s.DrainOf(node); draining && drain == nil || !draining && drain.GetByNomad() && !drain.GetReleasing() {
				changes = append(changes, &wire.FollowNomadDrain{Node: name, Draining: draining})
			}
		}
	})
	for _, change := range changes {
		_, err := c.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_FollowNomadDrain{FollowNomadDrain: change}})
		if failure = cmp.Or(failure, err); err != nil {
			continue
		}
		c.Log.Info().Str("node", change.GetNode()).Bool("draining", change.GetDraining()).Msg("following Nomad's drain")
		event := &pb.AuditEvent{Kind: audit.KindCall, Action: "CancelDrain", Who: state.WhoNomad, Node: change.GetNode(), Subject: change.GetNode()}
		if change.GetDraining() {
			event.Action = "DrainNode"
		}
		c.Audit.Record(event)
	}
	return failure
}

// drainedNodes says, for each node that a live Nomad client names, whether Nomad has drained it. If
// several name one node then some lie, and all must agree before it is drained.
func drainedNodes(clients []*nomadapi.NodeListStub) map[string]bool {
	drained := map[string]bool{}
	for _, client := range clients {
		if name := nodeOf(client.Drivers); name != "" && client.Status != nomadapi.NodeStatusDown {
			others, named := drained[name]
			drained[name] = isDrained(client) && (others || !named)
		}
	}
	return drained
}

// isDrained outlasts Nomad's own flag, which is cleared as soon as the last allocation has left.
func isDrained(client *nomadapi.NodeListStub) bool {
	return client.Drain || client.SchedulingEligibility == nomadapi.NodeSchedulingIneligible && valueOf(client.LastDrain).Status == nomadapi.DrainStatusComplete
}
