package rpc

import (
	"fmt"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
)

const (
	// maxTenantBytes keeps a tenant admin from using up the room that the whole fleet has.
	maxTenantBytes = 128 << 10
	hiddenValue    = "(hidden)"
)

// splitFleet parts what is one tenant's from the rest. Both share f's messages.
func splitFleet(f *pb.Fleet, tenant string) (own, rest *pb.Fleet) {
	own, rest = &pb.Fleet{}, &pb.Fleet{}
	own.Tenants, rest.Tenants = partition(f.GetTenants(), (*pb.Tenant).GetName, tenant)
	own.Destinations, rest.Destinations = partition(f.GetDestinations(), (*pb.Destination).GetTenant, tenant)
	own.Pools, rest.Pools = partition(f.GetPools(), (*pb.Pool).GetTenant, tenant)
	return own, rest
}

func partition[T any](objects []T, tenantOf func(T) string, tenant string) (own, rest []T) {
	for _, object := range objects {
		if tenantOf(object) == tenant {
			own = append(own, object)
		} else {
			rest = append(rest, object)
		}
	}
	return own, rest
}

func poolName(pool *pb.Pool) string { return pool.GetTenant() + "/" + pool.GetName() }

// fleetFor returns as much of a fleet as the caller may read.
func fleetFor(caller authz.Caller, f *pb.Fleet) *pb.Fleet {
	if caller.Confined() {
		f, _ = splitFleet(f, caller.Tenant)
	}
	if len(caller.Pools) > 0 {
		f.Pools = slices.DeleteFunc(f.Pools, func(pool *pb.Pool) bool { return !caller.OwnsPool(poolName(pool)) })
		f.Destinations = slices.DeleteFunc(f.Destinations, func(destination *pb.Destination) bool {
			return !slices.ContainsFunc(f.Pools, func(pool *pb.Pool) bool { return (&fleet.Pool{Spec: pool}).Grants(destination.GetName()) })
		})
	}
	// A pool's env is its sessions', which these roles have no other way to read.
	if caller.Role == authz.Auditor || caller.Role == authz.OnCall {
		f = proto.CloneOf(f)
		for _, pool := range f.GetPools() {
			for name := range pool.GetEnv() {
				pool.Env[name] = hiddenValue
			}
		}
	}
	return f
}

// mergeForTenant is fleet.Merge for a tenant admin. It judges the tenant's part alone, so that no
// error or suggestion can draw on another's names, and prunes only within it.
func mergeForTenant(caller authz.Caller, current, applied *pb.Fleet, prune bool) (*pb.Fleet, error) {
	own, rest := splitFleet(current, caller.Tenant)
	applied, err := withOwnTenant(caller, own, applied)
	if err != nil {
		return nil, err
	}
	next, err := fleet.Merge(own, applied, prune)
	if err != nil {
		return nil, err
	}
	if err := checkImages(next); err != nil {
		return nil, err
	}
	if err := checkReach(own, next); err != nil {
		return nil, err
	}
	if size := proto.Size(next); size > max(maxTenantBytes, proto.Size(own)) {
		return nil, transport.Errorf(connect.CodeResourceExhausted, "the tenant's pools and destinations would take %d bytes, and its admin may apply %d; remove some, or ask an operator", size, maxTenantBytes)
	}
	if prune {
		current = rest
	}
	if next, err = fleet.Merge(current, applied, false); err != nil {
		return nil, transport.Errorf(connect.CodeResourceExhausted, "the fleet has no room for this; remove some pools or destinations, or ask an operator")
	}
	return next, nil
}

// withOwnTenant declares the tenant as it stands. A file may name it, and repeat its quota and its Nomad
// namespaces or leave them out.
func withOwnTenant(caller authz.Caller, own, applied *pb.Fleet) (*pb.Fleet, error) {
	_, strays := splitFleet(applied, caller.Tenant)
	var named []string
	for _, tenant := range strays.GetTenants() {
		named = append(named, tenant.GetName())
	}
	for _, destination := range strays.GetDestinations() {
		named = append(named, destination.GetTenant())
	}
	for _, pool := range strays.GetPools() {
		named = append(named, pool.GetTenant())
	}
	if len(named) > 0 {
		return nil, caller.Outside(fmt.Sprintf("tenant %.64q", named[0]))
	}

	declared, err := fleet.Normalize(&pb.Fleet{Tenants: applied.GetTenants()})
	if err != nil {
		return nil, err
	}
	for _, tenant := range declared.GetTenants() {
		if tenant.GetQuota() != nil && !slices.ContainsFunc(own.GetTenants(), func(set *pb.Tenant) bool { return proto.Equal(set.GetQuota(), tenant.GetQuota()) }) {
			return nil, operatorOnly("change the quota of tenant " + caller.Tenant)
		}
		namespaces := tenant.GetNomadNamespaces()
		if namespaces != nil && !slices.ContainsFunc(own.GetTenants(), func(set *pb.Tenant) bool { return slices.Equal(set.GetNomadNamespaces(), namespaces) }) {
			return nil, operatorOnly("change the Nomad namespaces of tenant " + caller.Tenant)
		}
	}
	applied = proto.CloneOf(applied)
	applied.Tenants = own.GetTenants()
	return applied, nil
}
