package rpc

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
)

const (
	// maxTenantBytes keeps a tenant admin from using up the room that the whole fleet has.
	maxTenantBytes = 128 << 10
	// ordinaryDiskMiB is the disk that a tenant admin may give a pool unasked. No quota counts disks.
	ordinaryDiskMiB = 1 << 10
	hiddenValue     = "(hidden)"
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

// checkReach lets a tenant admin use again what an operator has given its tenant, and add nothing to it.
func checkReach(own, next *pb.Fleet) error {
	given, wanted := privileges(own), privileges(next)
	for _, privilege := range slices.Sorted(maps.Keys(wanted)) {
		if !given[privilege] {
			return operatorOnly(privilege)
		}
	}
	largestDisk, sensitivities, drilled := ordinaryDiskMiB, map[string]string{}, map[string]bool{}
	for _, pool := range own.GetPools() {
		largestDisk, sensitivities[pool.GetName()] = max(largestDisk, diskMiB(pool)), pool.GetSensitivity()
		drilled[pool.GetName()] = pool.GetRequireDrill()
	}
	for _, pool := range next.GetPools() {
		if !unsetOr(sensitivities[pool.GetName()], pool.GetSensitivity()) {
			return operatorOnly("change the sensitivity of pool " + poolName(pool))
		}
		if drilled[pool.GetName()] && !pool.GetRequireDrill() {
			return operatorOnly("take require_drill off pool " + poolName(pool))
		}
		if diskMiB(pool) > largestDisk {
			return operatorOnly("give the tenant a disk of more than " + fleet.FormatSize(largestDisk))
		}
	}
	if err := checkPoolExpiries(own, next); err != nil {
		return err
	}
	return checkExceptions(own, next)
}

func diskMiB(pool *pb.Pool) int {
	mib, _ := fleet.ParseSize(pool.GetDisk()) // The pool is normalised.
	return mib
}

// privileges returns what a tenant's part of the fleet has that reaches past the tenant: onto
// guarded nodes, into their files and registry logins, or through a stop.
func privileges(f *pb.Fleet) map[string]bool {
	has := map[string]bool{}
	for _, pool := range f.GetPools() {
		if level := placement.Sensitivity(pool.GetSensitivity()); level != placement.Public && level != placement.Internal {
			has[fmt.Sprintf("give the tenant its first %s pool", level)] = true
		}
		if pool.GetOnDisconnect() == api.OnDisconnectKeepRunning {
			has["let pool "+poolName(pool)+" keep running on a node that is cut off"] = true
		}
		switch image, _ := ref.Parse(pool.GetImage()); { // checkImages has parsed it.
		case image.LayoutPath() != "":
			has["give the tenant its first image from "+image.LayoutPath()] = true
		case !image.Builtin():
			registry, _, _ := strings.Cut(image.Repository(), "/")
			has["give the tenant its first image from "+registry] = true
		}
	}
	return has
}

// checkExceptions is checkReach for destinations. What an operator allowed until some time stays
// allowed only until then.
func checkExceptions(own, next *pb.Fleet) error {
	given := map[string]time.Time{}
	for _, destination := range own.GetDestinations() {
		for _, exception := range exceptions(destination) {
			if until, ok := given[exception]; !ok || expiry(destination).After(until) {
				given[exception] = expiry(destination)
			}
		}
	}
	for _, destination := range next.GetDestinations() {
		for _, exception := range exceptions(destination) {
			switch until, ok := given[exception]; {
			case !ok:
				return operatorOnly(exception)
			case expiry(destination).After(until):
				return operatorOnly(exception + " after " + until.Format(time.RFC3339))
			}
		}
	}
	return nil
}

// exceptions returns the ways in which a destination is more than one public host, verified and inspected.
func exceptions(d *pb.Destination) []string {
	var found []string
	for _, cidr := range d.GetPrivateRanges() {
		found = append(found, "let "+d.GetUrl()+" resolve to "+cidr)
	}
	if d.GetWildcard() {
		found = append(found, "allow every host of "+d.GetUrl())
	}
	if d.GetPlainHttp() {
		found = append(found, "allow plain HTTP to "+d.GetUrl())
	}
	if d.GetUninspected() {
		found = append(found, "allow uninspected TCP to "+d.GetUrl())
	}
	if d.GetCa() != "" {
		found = append(found, fmt.Sprintf("trust this private CA (%x) for %s", sha256.Sum256([]byte(d.GetCa())), d.GetUrl()))
	}
	return found
}

func expiry(d *pb.Destination) time.Time {
	if d.GetExpires() == nil {
		return time.Date(10000, time.January, 1, 0, 0, 0, 0, time.UTC) // after every valid timestamp
	}
	return d.GetExpires().AsTime()
}

func operatorOnly(action string) error {
	return transport.Errorf(connect.CodePermissionDenied, "only an operator may %s; leave that out, or ask one to apply it", action)
}
