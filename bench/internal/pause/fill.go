package pause

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

const (
	// tenant is the one that is paused.
	tenant = "lab"
	pools  = 20
	// nodesPerRequest keeps a request under a thousand sessions.
	nodesPerRequest = 10
)

func poolName(i int) string { return fmt.Sprintf("%s/pool-%02d", tenant, i%pools) }

func isPaused(pool string) bool { return strings.HasPrefix(pool, tenant+"/") }

func (f *fleet) sessions() int { return f.perNode * f.nodes }

// fill names each session's node. Left to itself, placement would put a few sessions on a few nodes.
func (f *fleet) fill(ctx context.Context, perNode int) error {
	if perNode == f.perNode {
		return nil
	}
	began, spec := time.Now(), &pb.Fleet{Tenants: []*pb.Tenant{{Name: tenant}}}
	for i := range pools {
		spec.Pools = append(spec.Pools, rig.Pool(poolName(i)))
	}
	if _, err := f.Client.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: spec}); err != nil {
		return err
	}
	for nodes := range slices.Chunk(slices.Sorted(maps.Keys(f.Nodes)), nodesPerRequest) {
		request := &pb.CreateSessionsRequest{}
		for _, node := range nodes {
			for i := f.perNode; i < perNode; i++ {
				session := rig.SessionSpec(poolName(i))
				session.Node, request.Sessions = node, append(request.Sessions, session)
			}
		}
		if err := f.Submit(ctx, request); err != nil {
			return err
		}
	}
	f.perNode = perNode
	if err := f.AwaitRunning(ctx, f.sessions()); err != nil {
		return err
	}
	f.bench.Logf("%d sessions run, after %.1f s", f.sessions(), time.Since(began).Seconds())
	return nil
}
