package state

import (
	"cmp"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Expired tokens count towards these until they are revoked: the clock alone removes nothing.
const (
	// maxTokensEach bounds each tenant's tokens, and those that are no tenant's.
	maxTokensEach = 500
	// maxTenantTokens bounds those of all tenants together, so it never stops an operator's.
	maxTenantTokens = 20_000
)

// Token returns the API token with this hash, or nil.
func (s *State) Token(hash []byte) *wire.Token { return s.tokens[string(hash)] }

// TokenNamed returns the API token of this name, or an error for the caller.
func (s *State) TokenNamed(name string) (*wire.Token, error) {
	for _, token := range s.tokens {
		if token.GetName() == name {
			return token, nil
		}
	}
	return nil, notFound("token", name, "`bulkhead token list` shows the tokens")
}

// Tokens returns, by name, a tenant's API tokens, or all of them if tenant is empty.
func (s *State) Tokens(tenant string) (tokens []*wire.Token) {
	for _, token := range s.tokens {
		if tenant == "" || token.GetTenant() == tenant {
			tokens = append(tokens, token)
		}
	}
	slices.SortFunc(tokens, func(a, b *wire.Token) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return tokens
}

// TokenState returns the word for a token's state at a moment.
func TokenState(token *wire.Token, now time.Time) string {
	switch expires := token.GetExpiresUnixNano(); {
	case expires != 0 && now.UnixNano() >= expires:
		return api.TokenExpired
	case token.GetSuspended():
		return api.TokenSuspended
	}
	return api.TokenActive
}

// DescribeToken returns a token as the API shows it.
func DescribeToken(token *wire.Token, now time.Time) *pb.Token {
	return &pb.Token{
		Name: token.GetName(), Role: token.GetRole(), Tenant: token.GetTenant(), Pools: token.GetPools(), State: TokenState(token, now),
		CreatedBy: token.GetCreatedBy(), CreatedAt: timestamp(token.GetCreatedUnixNano()), ExpiresAt: timestamp(token.GetExpiresUnixNano()),
	}
}

// putToken and dropToken have the calls that are open check their tokens again.
func (s *State) putToken(token *wire.Token) {
	s.tokens[string(token.GetHash())], s.changes.tokens = token, true
}

func (s *State) dropToken(token *wire.Token) {
	delete(s.tokens, string(token.GetHash()))
	s.changes.tokens = true
}

func (s *State) addToken(token *wire.Token) error {
	// Once a token's revocation is acknowledged, the list has every token that it will ever have made.
	if _, err := s.TokenNamed(token.GetCreatedBy()); err != nil {
		return transport.Errorf(connect.CodeUnauthenticated, "token %s was revoked meanwhile", token.GetCreatedBy())
	}
	if _, err := s.TokenNamed(token.GetName()); err == nil || s.Token(token.GetHash()) != nil {
		return transport.Errorf(connect.CodeAlreadyExists, "there is already a token %s; choose another name, or run `bulkhead token revoke %[1]s`", token.GetName())
	}
	if tenant := token.GetTenant(); tenant != "" && s.fleet.Tenants[tenant] == nil {
		return notFound("tenant", tenant, "`bulkhead tenant list` shows the tenants")
	}
	for _, pool := range token.GetPools() {
		if _, err := s.pool(pool); err != nil {
			return err
		}
	}
	if err := s.checkRoomForToken(token.GetTenant()); err != nil {
		return err
	}
	token = proto.CloneOf(token)
	token.CreatedUnixNano = s.now
	s.putToken(token)
	return nil
}

func (s *State) checkRoomForToken(tenant string) error {
	var own, ofTenants int
	for _, token := range s.tokens {
		if token.GetTenant() == tenant {
			own++
		}
		if token.GetTenant() != "" {
			ofTenants++
		}
	}
	switch {
	case own >= maxTokensEach:
		return transport.Errorf(connect.CodeResourceExhausted, "%s has %d tokens, which is the limit; revoke those that have expired or are not needed", cmp.Or(tenant, "the fleet"), own)
	case tenant != "" && ofTenants >= maxTenantTokens:
		return transport.Errorf(connect.CodeResourceExhausted, "the fleet has no room for another tenant's token; an operator must revoke some")
	}
	return nil
}

func (s *State) revokeToken(command *wire.RevokeToken) error {
	token, err := s.TokenNamed(command.GetName())
	if err != nil {
		return err
	}
	if s.operates(token) && !slices.ContainsFunc(s.Tokens(""), func(other *wire.Token) bool { return other != token && s.operates(other) }) {
		return refuse(api.RefusalInUse, "cannot revoke token %s: it is the last operator token that works; first run `bulkhead token create NAME --role operator`", token.GetName())
	}
	s.dropToken(token)
	return nil
}

func (s *State) operates(token *wire.Token) bool {
	return token.GetRole() == api.RoleOperator && TokenState(token, time.Unix(0, s.now)) == api.TokenActive
}

func (s *State) confirmToken(command *wire.ConfirmToken) error {
	token, err := s.TokenNamed(command.GetName())
	if err == nil && token.GetSuspended() {
		token = proto.CloneOf(token)
		token.Suspended = false
		s.putToken(token)
	}
	return err
}

// trimTokens takes deleted tenants and pools out of tokens, or whoever had the name next would inherit them.
func (s *State) trimTokens() {
	for _, token := range s.tokens {
		pools := slices.DeleteFunc(slices.Clone(token.GetPools()), func(pool string) bool { return s.fleet.Pools[pool] == nil })
		switch {
		case token.GetTenant() != "" && s.fleet.Tenants[token.GetTenant()] == nil:
			s.dropToken(token)
		case len(pools) == len(token.GetPools()):
		case len(pools) == 0: // A token with no pools has all of its tenant's.
			s.dropToken(token)
		default:
			token = proto.CloneOf(token)
			token.Pools = pools
			s.putToken(token)
		}
	}
}
