package cli

import (
	"context"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (f *fakeFleet) ListJoinTokens(context.Context, *pb.ListJoinTokensRequest) (*pb.ListJoinTokensResponse, error) {
	token := &pb.JoinToken{Id: "j-1", Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "shared"}, Nodes: 40, Joined: 3, CreatedBy: "ops"}
	return &pb.ListJoinTokensResponse{Tokens: []*pb.JoinToken{token}}, nil
}

func (f *fakeFleet) RevokeJoinToken(context.Context, *pb.RevokeJoinTokenRequest) (*pb.RevokeJoinTokenResponse, error) {
	return &pb.RevokeJoinTokenResponse{}, nil
}

func TestJoinTokens(t *testing.T) {
	f := newFakeFleet(t)
	f.command("node token --partition internal:shared --nodes 40").exits(0).prints("join-me\n")
	equal(t, awaitRequest[*pb.CreateJoinTokenRequest](f).Nodes, 40)
	f.command("node token --partition internal:shared --nodes 0").exits(2, "could never be used")
	contains(t, f.command("node token list").exits(0).stdout.String(), "j-1", "internal:shared", "3 of 40", "ops")
	f.command("node token revoke bhj_secret").exits(2, "not a join token's id")
	f.command("node token revoke j-1").exits(0).prints("Revoked join token j-1\n")
	equal(t, awaitRequest[*pb.RevokeJoinTokenRequest](f).Id, "j-1")
}
