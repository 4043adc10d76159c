package reconcile

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// admission is the node's own check of the servers' placements. Whatever they say, it runs no session
// outside its partition, and none on a core that an unrelated one has.
type admission struct {
	mu       sync.Mutex
	node     placement.Node
	cluster  *placement.Cluster
	admitted map[string]admitted
	records  records
	// claim is node.ClaimedBy, for those who cannot wait while admit writes to the disk.
	claim atomic.Pointer[string]
}

type admitted struct {
	request placement.Request
	place   placement.Placement
}

func newAdmission(node placement.Node, records records) (a *admission, err error) {
	if node.ClaimedBy, err = records.loadClaim(); err != nil {
		return nil, err
	}
	a = &admission{node: node, cluster: placement.NewCluster(), admitted: map[string]admitted{}, records: records}
	a.claim.Store(&node.ClaimedBy)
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
	a.admitted[request.Session] = admitted{request, place}
	if a.node.Partition.Tenancy == placement.Claimable && a.node.ClaimedBy == "" {
		if err := a.records.saveClaim(request.Tenant); err != nil {
			return err
		}
		a.node.ClaimedBy = request.Tenant
		a.claim.Store(&request.Tenant)
	}
	return nil
}

func (a *admission) claimedBy() string { return *a.claim.Load() }

func (a *admission) release(session string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.cluster.Release(session)
	delete(a.admitted, session)
}

// aside returns the CPUs for a parked VM that is on these: the reserved ones. A node that has none does
// its own work on the sessions' cores, and there the VM stays where it is, as far as that is online.
func (a *admission) aside(present []int) []int {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.node.Reserved) > 0 {
		return a.node.Reserved
	}
	var online []int
	for _, cpu := range a.node.CPUs {
		online = append(online, cpu.ID)
	}
	if left := slices.DeleteFunc(slices.Clone(present), func(id int) bool { return !slices.Contains(online, id) }); len(left) > 0 {
		return left
	}
	return online
}

// reshape takes the node's new CPUs, and returns the sessions whose placements no longer hold.
func (a *admission) reshape(node placement.Node) (misfits []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	node.ClaimedBy = a.node.ClaimedBy
	a.node, a.cluster = node, placement.NewCluster()
	_ = a.cluster.SetNode(node) // A node that is not valid any more fits nothing.
	for session, was := range a.admitted {
		if a.cluster.Restore(was.request, was.place) != nil {
			misfits = append(misfits, session)
		}
	}
	return misfits
}
