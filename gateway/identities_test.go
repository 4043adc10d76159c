package gateway

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// slowSigner numbers the tokens that it signs.
type slowSigner struct {
	bulkheadv1connect.IdentityServiceClient
	signed atomic.Int64
	down   atomic.Bool
}

func (s *slowSigner) IssueJWTSVID(context.Context, *pb.IssueJWTSVIDRequest) (*pb.JWTSVID, error) {
	time.Sleep(time.Second)
	if s.down.Load() {
		return nil, errors.New("no leader")
	}
	return &pb.JWTSVID{Token: fmt.Sprint(s.signed.Add(1)), ExpiresAt: timestamppb.New(time.Now().Add(5 * time.Minute))}, nil
}

func TestAnSVIDIsKeptUntilNearItsExpiryOrAHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		signer := &slowSigner{}
		cache := newIdentities(signer)
		want := func(when, token string) {
			t.Helper()
			if got, err := cache.JWT(t.Context(), "s1", "tickets"); got != token {
				t.Errorf("%s: got token %q (%v), want %q", when, got, err, token)
			}
		}
		session := &wire.EgressSession{Id: "s1", Pool: "acme/main", Node: "n1"}
		at := func(url string) *wire.EgressPolicy {
			return &wire.EgressPolicy{Destinations: []*pb.Destination{{Tenant: "acme", Name: "tickets", Url: url}}}
		}
		hold := func(kind, name string) {
			cache.apply(&wire.FollowResponse{Held: []*pb.Scope{{Kind: kind, Name: name}}})
			cache.apply(&wire.FollowResponse{})
		}
		cache.apply(&wire.FollowResponse{Snapshot: true, Egress: &wire.EgressUpdate{Sessions: []*wire.EgressSession{session}, Policy: at("https://a.test")}})

		var requests sync.WaitGroup
		for range 10 {
			requests.Go(func() { want("at once", "1") })
		}
		requests.Wait()
		time.Sleep(3 * time.Minute)
		hold(api.ScopeNode, "n2")
		want("later, and after another's hold", "1")
		time.Sleep(90 * time.Second)
		want("near its expiry", "2")
		hold(api.ScopeNode, "n1")
		want("after its node's hold", "3")
		cache.apply(&wire.FollowResponse{Egress: &wire.EgressUpdate{Sessions: []*wire.EgressSession{{Id: "s1", Pool: "acme/main", Held: true}}}})
		want("after its own hold", "4")
		cache.apply(&wire.FollowResponse{Egress: &wire.EgressUpdate{Policy: at("https://b.test")}})
		signer.down.Store(true)
		want("for a new origin, with no leader", "")
		signer.down.Store(false)
		want("once there is one", "5")
	})
}
