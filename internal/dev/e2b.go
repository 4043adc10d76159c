package dev

import (
	"context"
	"os"
	"slices"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

const (
	e2bTokenName = demoTenant + "/e2b"
	e2bTokenFile = "e2b.token"
)

// e2bKey returns a harness token for the demo pool, or none if the user has deleted that pool.
// It keeps the token of the last run while that is good, so that open shells keep working.
func (f *fleet) e2bKey(ctx context.Context) (string, error) {
	list, err := f.client.Tokens.ListTokens(ctx, &pb.ListTokensRequest{PageSize: 1000})
	if err != nil {
		return "", err
	}
	tokens := list.GetTokens()
	if at := slices.IndexFunc(tokens, func(t *pb.Token) bool { return t.GetName() == e2bTokenName }); at >= 0 {
		if last, err := os.ReadFile(f.path(e2bTokenFile)); err == nil && tokens[at].GetState() == api.TokenActive {
			return strings.TrimSpace(string(last)), nil
		}
		if _, err := f.client.Tokens.RevokeToken(ctx, &pb.RevokeTokenRequest{Name: e2bTokenName}); err != nil {
			return "", err
		}
	}
	made, err := f.client.Tokens.CreateToken(ctx, &pb.CreateTokenRequest{Name: e2bTokenName, Role: api.RoleHarness, Pools: []string{demoTenant + "/default"}})
	if connect.CodeOf(err) == connect.CodeNotFound {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	return made.GetSecret(), durable.WriteFile(f.path(e2bTokenFile), []byte(made.GetSecret()+"\n"), 0o600)
}
