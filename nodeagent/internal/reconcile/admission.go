package reconcile

import (
	"fmt"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// admission is the node's own check of the servers' placements. Whatever they say, it runs no session
// outside its partition, and none on a core that an unrelated one has.
type admission struct {
	mu      sync.Mutex
	node    placement.Node
	cluster *placement.Cluster
	records records
}

func newAdmission(node placement.Node, records records) (a *admission, err error) {
	if node.ClaimedBy, err = records.loadClaim(); err != nil {
		return nil, err
	}
	a = &admission{node: node, cluster: placement.NewCluster(), records: records}
	return a, a.cluster.SetNode(node)
}

// admit takes the session's cores. It leaves free memory to the servers, so that a node that is full,
// or has shrunk, still adopts what it was running.
func (a *admission) admit(request placement.Request, place placement.Placement) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.cluster.Restore(request, place); err != nil {
		return fmt.Errorf("its node refused the placement: %w", err)
	}
	if a.node.Partition.Tenancy == placement.Claimable && a.node.ClaimedBy == "" {
		if err := a.records.saveClaim(request.Tenant); err != nil {
			return err
		}
		a.node.ClaimedBy = request.Tenant
	}
	return nil
}

func (a *admission) release(session string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.cluster.Release(session)
}
