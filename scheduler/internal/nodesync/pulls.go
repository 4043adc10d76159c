package nodesync

import (
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// maxPullNameBytes has room for a tenant's name and the longest reference that a pool may have.
const maxPullNameBytes = 2 << 10

// PullOf returns how far a node was with a tenant's image when it last renewed its lease. It is nil
// if the node was not pulling that, or has been silent since.
func (p *Presence) PullOf(node, tenant, image string) *wire.ImagePull {
	p.mu.RLock()
	defer p.mu.RUnlock()
	last := p.heard[node]
	for _, pull := range last.pulls {
		if pull.GetTenant() == tenant && pull.GetImage() == image && time.Since(last.at) < p.lease {
			return pull
		}
	}
	return nil
}

// boundPulls keeps no more of a node's report than an honest one holds.
func boundPulls(reported []*wire.ImagePull) (pulls []*wire.ImagePull) {
	for _, pull := range reported[:min(len(reported), wire.MaxPulls)] {
		if len(pull.GetTenant())+len(pull.GetImage()) <= maxPullNameBytes {
			pulls = append(pulls, &wire.ImagePull{
				Tenant: pull.GetTenant(), Image: pull.GetImage(), FetchedBytes: pull.GetFetchedBytes(), TotalBytes: pull.GetTotalBytes(),
			})
		}
	}
	return pulls
}
