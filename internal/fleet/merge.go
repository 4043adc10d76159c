package fleet

import (
	"errors"
	"fmt"
	"slices"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

var (
	// ErrNotFound means that the fleet has no such tenant or pool.
	ErrNotFound = errors.New("not found")
	// ErrInUse means that a tenant still owns pools or destinations.
	ErrInUse = errors.New("still in use")
)

// Merge returns the normalised fleet that results from applying applied over current, which is
// already normalised. Objects are replaced whole, by name; with prune the others are dropped.
// References are checked on the result, so applied may be partial. The error is Problems.
//
// Objects that are only kept are not validated again: one that an older release accepted
// must not block changes to the rest.
func Merge(current, applied *pb.Fleet, prune bool) (*pb.Fleet, error) {
	at := newSite()
	if prune && applied == nil {
		at.failf("cannot prune without a fleet; send everything that should remain")
		return nil, at.err()
	}
	f := clone(applied)
	if !checkCounts(at, f) {
		return nil, at.err()
	}
	normalizeObjects(at, f)
	if !prune {
		kept := clone(current)
		f.Tenants = appendMissing(f.Tenants, kept.Tenants, (*pb.Tenant).GetName)
		f.Destinations = appendMissing(f.Destinations, kept.Destinations, fullName)
		f.Pools = appendMissing(f.Pools, kept.Pools, fullName)
		checkCounts(at, f)
	}
	checkReferences(at, f)
	return finish(at, f)
}

func appendMissing[T any](applied, kept []T, name func(T) string) []T {
	replaced := byName(applied, name)
	for _, object := range kept {
		if _, ok := replaced[name(object)]; !ok {
			applied = append(applied, object)
		}
	}
	return applied
}

func byName[T any](objects []T, name func(T) string) map[string]T {
	index := make(map[string]T, len(objects))
	for _, object := range objects {
		index[name(object)] = object
	}
	return index
}

// WithoutPool returns a copy of f that lacks the pool "tenant/name". Its error wraps ErrNotFound.
func WithoutPool(f *pb.Fleet, pool string) (*pb.Fleet, error) {
	f = clone(f)
	if deleteWhere(&f.Pools, func(p *pb.Pool) bool { return fullName(p) == pool }) == 0 {
		return nil, fmt.Errorf("cannot delete pool %s: %w", spell.Quote(pool), ErrNotFound)
	}
	return f, nil
}

// WithoutTenant returns a copy of f that lacks the tenant and, with cascade, all that it owns.
// Its error wraps ErrNotFound or ErrInUse.
func WithoutTenant(f *pb.Fleet, tenant string, cascade bool) (*pb.Fleet, error) {
	f = clone(f)
	if deleteWhere(&f.Tenants, func(t *pb.Tenant) bool { return t.Name == tenant }) == 0 {
		return nil, fmt.Errorf("cannot delete tenant %s: %w", spell.Quote(tenant), ErrNotFound)
	}
	pools := deleteWhere(&f.Pools, func(p *pb.Pool) bool { return p.Tenant == tenant })
	destinations := deleteWhere(&f.Destinations, func(d *pb.Destination) bool { return d.Tenant == tenant })
	if pools+destinations > 0 && !cascade {
		return nil, fmt.Errorf("cannot delete tenant %q: %w (pools: %d, destinations: %d); pass --cascade to delete those too",
			tenant, ErrInUse, pools, destinations)
	}
	return f, nil
}

func deleteWhere[T any](list *[]T, match func(T) bool) (deleted int) {
	before := len(*list)
	*list = slices.DeleteFunc(*list, match)
	return before - len(*list)
}
