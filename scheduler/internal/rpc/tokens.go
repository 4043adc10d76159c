package rpc

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	defaultTokenTTL = 30 * 24 * time.Hour
	maxTokenTTL     = 366 * 24 * time.Hour
	maxTokenPools   = 64
)

var tokenRoles = []string{api.RoleOperator, api.RoleOnCall, api.RoleTenantAdmin, api.RoleHarness, api.RoleStopper, api.RoleAuditor, api.RoleVerifier}

type tokenService struct{ *Backend }

func (v tokenService) CreateToken(ctx context.Context, request *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	caller := authz.CallerOf(ctx)
	token, err := draftToken(caller, request)
	if err != nil {
		return nil, err
	}
	expires, err := tokenExpiry(caller, request)
	if err != nil {
		return nil, err
	}
	secret, hash := authz.NewToken("bh_")
	token.Hash, token.ExpiresUnixNano = hash, expires.UnixNano()
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_AddToken{AddToken: token}}); err != nil {
		return nil, err
	}
	described, err := v.describe(token.GetName())
	return &pb.CreateTokenResponse{Secret: secret, Token: described}, err
}

// draftToken takes the tenant from wherever the request gives it, or else from the caller.
func draftToken(caller authz.Caller, request *pb.CreateTokenRequest) (*wire.Token, error) {
	name, tenants := request.GetName(), []string{request.GetTenant()}
	if tenant, rest, ok := strings.Cut(name, "/"); ok && tenant != "" {
		name, tenants = rest, append(tenants, tenant)
	}
	if err := fleet.ValidateName(name); err != nil {
		return nil, invalid("cannot name the token: %w", err)
	}
	pools := slices.Compact(slices.Sorted(slices.Values(request.GetPools())))
	if len(pools) > maxTokenPools {
		return nil, invalid("a token names at most %d pools, not %d; make several", maxTokenPools, len(pools))
	}
	for _, pool := range pools {
		tenant, _, err := fleet.SplitPool(pool)
		if err != nil {
			return nil, invalid("%w", err)
		}
		tenants = append(tenants, tenant)
	}
	tenant := cmp.Or(append(tenants, caller.Tenant)...)
	if i := slices.IndexFunc(tenants, func(other string) bool { return !unsetOr(other, tenant) }); i >= 0 {
		return nil, invalid("a token has one tenant, and this names %.64q and %.64q; make one for each", tenant, tenants[i])
	}
	if tenant != "" {
		if err := fleet.ValidateName(tenant); err != nil {
			return nil, invalid("cannot use that tenant: %w", err)
		}
		name = tenant + "/" + name
	}
	if !unsetOr(caller.Tenant, tenant) {
		return nil, caller.Outside("tenant " + tenant)
	}
	token := &wire.Token{Name: name, Role: request.GetRole(), Tenant: tenant, Pools: pools, CreatedBy: caller.Name}
	return token, checkRole(caller, token)
}

// checkRole keeps a tenant admin from making anything stronger than itself: every role that can
// have a tenant may do a part of what the admin may.
func checkRole(caller authz.Caller, token *wire.Token) error {
	role, hasTenant, hasPools := token.GetRole(), token.GetTenant() != "", len(token.GetPools()) > 0
	fleetWide := role == api.RoleOperator || role == api.RoleOnCall
	switch {
	case !slices.Contains(tokenRoles, role):
		return invalid("%.64q is no role; use one of %s", role, strings.Join(tokenRoles, ", "))
	case fleetWide && caller.Confined():
		return caller.Outside("the whole fleet, as the role " + role + " does")
	case fleetWide && hasTenant:
		return invalid("the role %s covers the whole fleet; leave out the tenant and pools, or use tenant-admin", role)
	case (role == api.RoleTenantAdmin || role == api.RoleVerifier) && !hasTenant:
		return invalid("the role %s needs a tenant; name one with --tenant", role)
	case role == api.RoleHarness && !hasPools:
		return invalid("the role harness needs pools; name each with --pool TENANT/POOL")
	case hasPools && role != api.RoleHarness && role != api.RoleStopper:
		return invalid("the role %s cannot be confined to pools; leave them out, or use harness or stopper", role)
	}
	return nil
}

// tokenExpiry lets no tenant admin outlive its own token by making another.
func tokenExpiry(caller authz.Caller, request *pb.CreateTokenRequest) (time.Time, error) {
	ttl, err := durationOr("ttl", request.GetTtl(), defaultTokenTTL, maxTokenTTL)
	if err != nil {
		return time.Time{}, err
	}
	if ttl == 0 {
		return time.Time{}, invalid("a token with a ttl of 0s could never be used; leave ttl out for %s", defaultTokenTTL)
	}
	switch expires := time.Now().Add(ttl); {
	case !caller.Confined() || !expires.After(caller.Expires):
		return expires, nil
	case request.GetTtl() == nil:
		return caller.Expires, nil
	}
	return time.Time{}, transport.Errorf(connect.CodePermissionDenied, "token %s expires at %s, and cannot make one that lasts longer; shorten the ttl, or leave it out",
		caller.Name, caller.Expires.UTC().Format(time.RFC3339))
}

func (v tokenService) describe(name string) (*pb.Token, error) {
	return state.Query(v.State, func(s *state.State) (*pb.Token, error) {
		token, err := s.TokenNamed(name)
		if err != nil {
			return nil, err
		}
		return state.DescribeToken(token, time.Now()), nil
	})
}

// ListTokens uses the last name sent as its page token.
func (v tokenService) ListTokens(ctx context.Context, request *pb.ListTokensRequest) (*pb.ListTokensResponse, error) {
	var tokens []*wire.Token
	v.State.Read(func(s *state.State) { tokens = s.Tokens(authz.CallerOf(ctx).Tenant) })
	page, after, now := &pb.ListTokensResponse{}, request.GetPageToken(), time.Now()
	for _, token := range tokens {
		if token.GetName() <= after {
			continue
		}
		if len(page.Tokens) == pageSize(request.GetPageSize()) {
			page.NextPageToken = after
			break
		}
		page.Tokens, after = append(page.Tokens, state.DescribeToken(token, now)), token.GetName()
	}
	return page, nil
}

func (v tokenService) RevokeToken(ctx context.Context, request *pb.RevokeTokenRequest) (*pb.RevokeTokenResponse, error) {
	caller, name := authz.CallerOf(ctx), request.GetName()
	if err := checkUrgentName(name); err != nil {
		return nil, err
	}
	// To a tenant admin a bare name is one of its tenant's, as it was when it made the token.
	if tenant, _, qualified := strings.Cut(name, "/"); caller.Confined() && !qualified {
		name = caller.Tenant + "/" + name
	} else if !unsetOr(caller.Tenant, tenant) {
		return nil, caller.Outside("token " + name)
	}
	_, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RevokeToken{RevokeToken: &wire.RevokeToken{Name: name}}})
	return &pb.RevokeTokenResponse{}, err
}

func (v tokenService) ConfirmToken(ctx context.Context, request *pb.ConfirmTokenRequest) (*pb.Token, error) {
	confirm := &wire.ConfirmToken{Name: request.GetName()}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ConfirmToken{ConfirmToken: confirm}}); err != nil {
		return nil, err
	}
	return v.describe(request.GetName())
}

func (v tokenService) GetOwnToken(ctx context.Context, _ *pb.GetOwnTokenRequest) (*pb.Token, error) {
	return v.describe(authz.CallerOf(ctx).Name)
}
