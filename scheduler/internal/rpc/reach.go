package rpc

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// ordinaryDiskMiB is the disk that a tenant admin may give a pool unasked. No quota counts disks.
const ordinaryDiskMiB = 1 << 10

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
