package scheduler_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestJoinTokensForSeveralNodes(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	shared := &pb.Partition{Sensitivity: "internal", Tenancy: "shared"}
	create := func(request *pb.CreateJoinTokenRequest) *pb.JoinToken {
		request.Partition = shared
		return get(s.Nodes.CreateJoinToken(t.Context(), request))(t)
	}
	list := func() (tokens []string) {
		for request := (&pb.ListJoinTokensRequest{PageSize: 1}); ; {
			page := get(s.Nodes.ListJoinTokens(t.Context(), request))(t)
			for _, token := range page.GetTokens() {
				tokens = append(tokens, fmt.Sprint(token.GetId(), token.GetToken(), " ", token.GetJoined(), "/", token.GetNodes()))
			}
			if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
				return tokens
			}
		}
	}
	three, two := create(&pb.CreateJoinTokenRequest{Nodes: 3}), create(&pb.CreateJoinTokenRequest{Nodes: 2})
	create(&pb.CreateJoinTokenRequest{Ttl: durationpb.New(time.Nanosecond)})

	// A repeat spends nothing, and the count outlasts a restart.
	key := get(pki.NewKey())(t)
	get(s.join(t, three.GetToken(), "first", key))(t)
	get(s.join(t, three.GetToken(), "first", key))(t)
	s.stop()
	s.run(t)
	equal(t, "the tokens", list(), slices.Sorted(slices.Values([]string{three.GetId() + " 1/3", two.GetId() + " 0/2"})))

	var racing sync.WaitGroup
	var admitted atomic.Int32
	for i := range 6 {
		racing.Go(func() {
			if _, err := s.join(t, three.GetToken(), fmt.Sprint("racer-", i), key); err == nil {
				admitted.Add(1)
			}
		})
	}
	racing.Wait()
	equal(t, "the racers admitted", admitted.Load(), 2)

	get(s.join(t, two.GetToken(), "early", key))(t)
	revoke := func(id string) error {
		return failure(s.Nodes.RevokeJoinToken(t.Context(), &pb.RevokeJoinTokenRequest{Id: id}))
	}
	must(t, revoke(two.GetId()))
	wantCode(t, failure(s.join(t, two.GetToken(), "late", key)), connect.CodeUnauthenticated, "revoked")
	s.awaitNode(t, "early", api.NodeUnreachable, "")
	equal(t, "the tokens", list(), nil)
	wantCode(t, revoke(two.GetId()), connect.CodeNotFound, "node token list")
	wantCode(t, revoke("nonsense"), connect.CodeInvalidArgument, "starts with j-")
	wantCode(t, failure(s.Nodes.CreateJoinToken(t.Context(), &pb.CreateJoinTokenRequest{Partition: shared, Nodes: 1 << 20})), connect.CodeInvalidArgument, "at most")
}

func TestARenewedCertificateNeverPassesForALaterNodeOfItsName(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	token := s.joinToken(t, &pb.CreateJoinTokenRequest{Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "shared"}, Nodes: 2})
	n, key := s.enrol(t, token, nodeSpec{name: "a"}), get(pki.NewKey())(t)
	renewed := get(n.sync.RenewCertificate(t.Context(), &wire.RenewCertificateRequest{Csr: get(pki.NewCSR(key))(t)}))(t)
	link := transport.NewClient([]string{s.addr}, pki.NodeToServer(s.root, &tls.Certificate{Certificate: [][]byte{renewed.GetCertificate()}, PrivateKey: key}))
	defer link.Close()
	rotated := wireconnect.NewSyncServiceClient(link, transport.BaseURL)
	get(rotated.Register(t.Context(), n.offer))(t)

	get(s.Nodes.RemoveNode(t.Context(), &pb.RemoveNodeRequest{Name: "a"}))(t)
	// Not even with the same token and the same key.
	get(s.join(t, token, "a", key))(t)
	wantRefusal(t, failure(rotated.Register(t.Context(), n.offer)), api.RefusalNodeRevoked)
}

func TestWhatOneNodeCostsIsBounded(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	n, other := s.registered(t, nodeSpec{name: "a", tenancy: "shared"}), s.registered(t, nodeSpec{name: "b", tenancy: "shared"})
	refusal := func(call func(context.Context, int) error) (err error) {
		for i := 0; i < 200 && err == nil; i++ {
			err = call(t.Context(), i)
		}
		return err
	}
	csr := get(pki.NewCSR(get(pki.NewKey())(t)))(t)
	wantCode(t, refusal(func(ctx context.Context, _ int) error {
		return failure(n.sync.RenewCertificate(ctx, &wire.RenewCertificateRequest{Csr: csr}))
	}), connect.CodeResourceExhausted, "too fast")
	wantCode(t, refusal(func(ctx context.Context, i int) error {
		n.offer.Runtime = fmt.Sprint("simulated-", i)
		return failure(n.sync.Register(ctx, n.offer))
	}), connect.CodeResourceExhausted, "changes too often")
	// Reports are slowed rather than refused: beyond the first 12.5 MiB, 3.125 MiB take a second.
	began, bulky := time.Now(), &wire.ReportRequest{Sessions: []*wire.SessionStatus{{Session: strings.Repeat("s", 4<<20)}}}
	for range 4 {
		get(n.sync.Report(t.Context(), bulky))(t)
	}
	if took := time.Since(began); took < time.Second {
		t.Errorf("16 MiB of reports were taken in %s", took)
	}

	var streams []*connect.ServerStreamForClient[wire.FollowResponse]
	for range 5 {
		stream := get(n.sync.Follow(t.Context(), &wire.FollowRequest{}))(t)
		equal(t, "whether a snapshot came", stream.Receive(), true)
		streams = append(streams, stream)
	}
	equal(t, "whether the oldest stream goes on", streams[0].Receive(), false)

	get(n.sync.Renew(t.Context(), &wire.RenewRequest{}))(t)
	get(other.sync.RenewCertificate(t.Context(), &wire.RenewCertificateRequest{Csr: csr}))(t)
}
