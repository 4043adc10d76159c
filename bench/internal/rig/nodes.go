package rig

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

// JoinNodes adds shared nodes with room for so many sessions each, one to a core, and spreads them over the
// servers. It returns once each has a lease. They run until ctx ends, and tell observe, if any, what they do.
func (f *Fleet) JoinNodes(ctx context.Context, count, cores int, observe func(simnode.Event)) error {
	token, err := f.Client.Nodes.CreateJoinToken(ctx, &pb.CreateJoinTokenRequest{
		Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "shared"}, Nodes: uint32(count),
	})
	if err != nil {
		return err
	}
	addresses, had := f.Addresses(), len(f.Nodes)
	joined := make([]*simnode.Node, count)
	var leased atomic.Int64
	var joins errgroup.Group
	joins.SetLimit(16)
	for i := range joined {
		first, countLease := i%len(addresses), sync.OnceValue(func() int64 { return leased.Add(1) })
		joins.Go(func() (err error) {
			joined[i], err = simnode.Join(ctx, simnode.Config{
				Name: nodeName(had + i), Servers: slices.Concat(addresses[first:], addresses[:first]), Root: f.root, JoinToken: token.GetToken(),
				Topology: simnode.Topology{Cores: cores, ThreadsPerCore: 2, MemoryMiB: cores * 4096},
				Observe: func(event simnode.Event) {
					if observe != nil {
						observe(event)
					}
					if event.Kind == simnode.Leased {
						countLease()
					}
				},
			})
			if err == nil {
				f.background.Go(func() error { return joined[i].Run(ctx) })
			}
			return err
		})
	}
	if err := joins.Wait(); err != nil {
		return err
	}
	for i, node := range joined {
		f.Nodes[nodeName(had+i)] = node
	}
	return Until(ctx, func() error {
		if have := int(leased.Load()); have < count {
			return fmt.Errorf("%d of %d nodes have a lease", have, count)
		}
		return nil
	})
}

func nodeName(i int) string { return fmt.Sprintf("node-%04d", i) }

// Count returns how many sessions run on the nodes, and how many more are frozen.
func (f *Fleet) Count() (running, frozen int) {
	for _, node := range f.Nodes {
		r, f := node.Count()
		running, frozen = running+r, frozen+f
	}
	return running, frozen
}

// NodesHave says if the nodes do not have just so many sessions running and frozen.
func (f *Fleet) NodesHave(wantRunning, wantFrozen int) error {
	if running, frozen := f.Count(); running != wantRunning || frozen != wantFrozen {
		return fmt.Errorf("%d sessions run and %d are frozen, not %d and %d", running, frozen, wantRunning, wantFrozen)
	}
	return nil
}

// AwaitRunning returns once the nodes and the leader agree that so many sessions run, and every node is ready.
func (f *Fleet) AwaitRunning(ctx context.Context, sessions int) error {
	if err := SlowlyUntil(ctx, func() error { return f.NodesHave(sessions, 0) }); err != nil {
		return err
	}
	return f.AwaitMetrics(ctx, scrape.Values{
		`bulkhead_fleet_sessions{state="running"}`: float64(sessions), `bulkhead_fleet_nodes{state="ready"}`: float64(len(f.Nodes)),
	})
}
