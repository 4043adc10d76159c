package rpc

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Settings are those of the leader's own that can weaken a default, and the account that it gives of them.
type Settings struct {
	MinIsolation string
	// MinIsolationExpires is zero for never.
	MinIsolationExpires time.Time
	// Lasting are the weakenings that cannot expire.
	Lasting        []Weakening
	Owner, Purpose string
}

// Weakening is the kind and the detail of an exception.
type Weakening struct{ Kind, Detail string }

type exceptionService struct{ *Backend }

func (v exceptionService) ListExceptions(ctx context.Context, request *pb.ListExceptionsRequest) (*pb.ListExceptionsResponse, error) {
	caller, tenant := authz.CallerOf(ctx), request.GetTenant()
	if caller.Confined() && !unsetOr(tenant, caller.Tenant) {
		return nil, caller.Outside("tenant " + tenant)
	}
	var all []*pb.Exception
	spec, err := state.Query(v.State, func(s *state.State) (*pb.Fleet, error) {
		compiled, _ := s.Fleet()
		if tenant == "" && !caller.Confined() {
			all = v.Settings.exceptions(s.Nodes())
		} else if tenant != "" && compiled.Tenants[tenant] == nil {
			// An empty list would say that all is well.
			return nil, invalid("there is no tenant %.64q; `bulkhead tenant list` shows the tenants", tenant)
		}
		return compiled.Spec, nil
	})
	if err != nil {
		return nil, err
	}
	if tenant != "" {
		spec, _ = splitFleet(spec, tenant)
	}
	all = append(all, fleet.Exceptions(fleetFor(caller, spec))...)
	for _, exception := range all {
		judge(exception, time.Now())
	}
	return &pb.ListExceptionsResponse{Exceptions: all}, nil
}

// judge takes an exception with no OnExpiry for one that cannot be given an expiry.
func judge(e *pb.Exception, now time.Time) {
	if e.Owner == "" {
		e.Missing = append(e.Missing, "owner")
	}
	if e.Purpose == "" {
		e.Missing = append(e.Missing, "purpose")
	}
	if e.Expires == nil && e.OnExpiry != "" {
		e.Missing, e.OnExpiry = append(e.Missing, "expiry"), ""
	}
	e.Expired = e.Expires != nil && !now.Before(e.Expires.AsTime())
}

func (c Settings) exceptions(nodes []*state.Node) (all []*pb.Exception) {
	add := func(kind, object, name, detail string) *pb.Exception {
		all = append(all, &pb.Exception{Kind: kind, Object: object, Name: name, Detail: detail, Owner: c.Owner, Purpose: c.Purpose})
		return all[len(all)-1]
	}
	expiring := func(e *pb.Exception) {
		if e.OnExpiry = "only kvm nodes are given new sessions"; !c.MinIsolationExpires.IsZero() {
			e.Expires = timestamppb.New(c.MinIsolationExpires)
		}
	}
	if c.MinIsolation != api.IsolationKVM {
		expiring(add(api.ExceptionMinIsolation, api.ScopeFleet, "", "sessions may have "+c.MinIsolation+" isolation, which is no security boundary"))
	}
	for _, w := range c.Lasting {
		add(w.Kind, api.ScopeFleet, "", w.Detail)
	}
	for _, node := range nodes {
		if node.Offer == nil || node.Revoked {
			continue
		}
		switch isolation := node.Offer.GetIsolation(); {
		case isolation == api.IsolationKVM:
		case isolation == c.MinIsolation || c.MinIsolation == api.IsolationProcess:
			expiring(add(api.ExceptionWeakIsolation, api.ScopeNode, node.Name, "it runs sessions with "+isolation+" isolation"))
		case node.Sessions() > 0:
			add(api.ExceptionWeakIsolation, api.ScopeNode, node.Name, "it is given no new session, but still has some with "+isolation+" isolation")
		}
		if capacity := node.Offer.GetCapacity(); capacity != nil && len(capacity.GetReserved()) == 0 {
			add(api.ExceptionNoReservedCores, api.ScopeNode, node.Name, "its agent and gates share cores with sessions")
		}
	}
	return all
}

// checkPoolExpiries keeps a tenant admin from prolonging a keep_running that an operator has allowed.
func checkPoolExpiries(own, next *pb.Fleet) error {
	for _, was := range own.GetPools() {
		until := was.GetExceptionExpires()
		if until == nil || was.GetOnDisconnect() != api.OnDisconnectKeepRunning {
			continue
		}
		if slices.ContainsFunc(next.GetPools(), func(is *pb.Pool) bool {
			return is.GetName() == was.GetName() && is.GetOnDisconnect() == api.OnDisconnectKeepRunning &&
				(is.GetExceptionExpires() == nil || is.GetExceptionExpires().AsTime().After(until.AsTime()))
		}) {
			return operatorOnly("let pool " + poolName(was) + " keep running on a node that is cut off after " + until.AsTime().Format(time.RFC3339))
		}
	}
	return nil
}

func expiredPools(applied *pb.Fleet) (warnings []string) {
	for _, pool := range applied.GetPools() {
		if fleet.ExceptionsExpired(pool, time.Now()) {
			warnings = append(warnings, "pool "+poolName(pool)+" takes no session, because its exception_expires has passed")
		}
	}
	return warnings
}
