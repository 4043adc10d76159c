package state

import (
	"cmp"
	"maps"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	maxTenantArtifacts = 10_000
	maxFleetArtifacts  = 50_000
)

// artifactShelf keeps the latest records, by count, so that a step of the clock removes none. Room
// is made at the cost of whoever has the most, so a busy tenant cannot push out a quiet one's.
type artifactShelf struct {
	perTenant, perFleet int

	records  []*wire.ArtifactRecord // by sequence
	byID     map[string]*wire.ArtifactRecord
	byTenant map[string][]uint64 // sequences, oldest first
}

func newArtifactShelf() artifactShelf {
	return artifactShelf{
		perTenant: maxTenantArtifacts, perFleet: maxFleetArtifacts,
		byID: map[string]*wire.ArtifactRecord{}, byTenant: map[string][]uint64{},
	}
}

// position is that of the first record whose sequence is at least this.
func (h *artifactShelf) position(sequence uint64) int {
	at, _ := slices.BinarySearchFunc(h.records, sequence, func(r *wire.ArtifactRecord, sequence uint64) int { return cmp.Compare(r.GetSequence(), sequence) })
	return at
}

// add takes records in the order of their sequences. An id keeps the content that it first named.
func (h *artifactShelf) add(record *wire.ArtifactRecord) {
	id, tenant := record.GetArtifact().GetId(), fleet.TenantOf(record.GetArtifact().GetPool())
	if h.byID[id] != nil {
		return
	}
	h.records, h.byID[id] = append(h.records, record), record
	h.byTenant[tenant] = append(h.byTenant[tenant], record.GetSequence())
	if len(h.byTenant[tenant]) > h.perTenant || len(h.records) > h.perFleet {
		h.dropOldest(h.fullest())
	}
}

func (h *artifactShelf) replace(record *wire.ArtifactRecord) {
	h.records[h.position(record.GetSequence())], h.byID[record.GetArtifact().GetId()] = record, record
}

func (h *artifactShelf) fullest() (fullest string) {
	for tenant, sequences := range h.byTenant {
		if cmp.Or(cmp.Compare(len(sequences), len(h.byTenant[fullest])), cmp.Compare(tenant, fullest)) > 0 {
			fullest = tenant
		}
	}
	return fullest
}

func (h *artifactShelf) dropOldest(tenant string) {
	at := h.position(h.byTenant[tenant][0])
	delete(h.byID, h.records[at].GetArtifact().GetId())
	h.records = slices.Delete(h.records, at, at+1)
	if h.byTenant[tenant] = h.byTenant[tenant][1:]; len(h.byTenant[tenant]) == 0 {
		delete(h.byTenant, tenant)
	}
}

// keepOnly stops whoever takes a deleted tenant's name from inheriting its artifacts.
func (h *artifactShelf) keepOnly(tenants map[string]*fleet.Tenant) {
	before := len(h.byTenant)
	if maps.DeleteFunc(h.byTenant, func(tenant string, _ []uint64) bool { return tenants[tenant] == nil }); len(h.byTenant) == before {
		return
	}
	orphaned := func(r *wire.ArtifactRecord) bool { return tenants[fleet.TenantOf(r.GetArtifact().GetPool())] == nil }
	h.records = slices.DeleteFunc(h.records, orphaned)
	maps.DeleteFunc(h.byID, func(_ string, r *wire.ArtifactRecord) bool { return orphaned(r) })
}
