package scheduler_test

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// simulatedStore is a node's artifacts, by digest. It sends a word at a time.
type simulatedStore struct{ sync.Map }

func (m *simulatedStore) ReadArtifact(_ context.Context, request *wire.ReadArtifactRequest, stream *connect.ServerStream[wire.ReadArtifactResponse]) error {
	content, ok := m.Load(request.GetDigest())
	if !ok {
		return transport.Errorf(connect.CodeNotFound, "the node's own words")
	}
	for word := range strings.SplitAfterSeq(content.(string), " ") {
		if err := stream.Send(&wire.ReadArtifactResponse{Data: []byte(word)}); err != nil {
			return err
		}
	}
	return nil
}

func (m *simulatedStore) export(path, content string, findings ...*pb.ArtifactFinding) *wire.ExportedPath {
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(content)))
	m.Store(digest, content)
	return &wire.ExportedPath{Path: path, Digest: digest, SizeBytes: uint64(len(content)), Scan: &wire.ScanResult{Version: wire.ScanVersion, Findings: findings}}
}

func (s *server) serveStore(t *testing.T, node *simulatedNode) *simulatedStore {
	store, mux, listener := &simulatedStore{}, http.NewServeMux(), listen(t)
	mux.Handle(wireconnect.NewArtifactStoreServiceHandler(store))
	own := &node.tls.Certificates[0]
	var serving sync.WaitGroup
	serving.Go(func() {
		_ = transport.Serve(t.Context(), listener, pki.NodeListener(s.root, func() *tls.Certificate { return own }), mux, zerolog.Nop())
	})
	t.Cleanup(serving.Wait)
	node.offer.Address = listener.Addr().String()
	get(node.sync.Register(t.Context(), node.offer))(t)
	return store
}

func downloadArtifact(t *testing.T, client *api.Client, id string, forReview bool) (content string, err error) {
	stream, err := client.ArtifactContent.DownloadArtifact(t.Context(), &pb.DownloadArtifactRequest{Id: id, ForReview: forReview})
	if err != nil {
		return "", err
	}
	defer stream.Close()
	for stream.Receive() {
		content += string(stream.Msg().GetData())
	}
	return content, stream.Err()
}

func TestArtifacts(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	node, acme := s.tenant(t, "acme"), tenantFleet("acme")
	acme.Pools[0].Artifacts = &pb.ArtifactPolicy{Paths: []string{"/clean", "/fixture", "/leak"}}
	s.apply(t, acme)
	s.apply(t, tenantFleet("globex"))
	store, session := s.serveStore(t, node), s.running(t, "acme/main", "")
	harness, admin := s.as(t, "harness", api.RoleHarness, "acme/main"), s.as(t, "acme/admin", api.RoleTenantAdmin)

	noisy := &pb.ArtifactFinding{Kind: api.FindingSecret, Path: "\x1b" + strings.Repeat("x", 5000)}
	get(node.sync.Report(t.Context(), &wire.ReportRequest{Sessions: []*wire.SessionStatus{{Session: session, Outcome: &wire.Outcome{
		ExitCode: new(int32), Artifacts: []*wire.ExportedPath{
			store.export("/clean", "a good patch"), store.export("/fixture", "a test key", noisy),
			store.export("/leak", "a real key", noisy, noisy, noisy, noisy, noisy, noisy, noisy, noisy, noisy),
		},
	}}}}))(t)
	list := func(client *api.Client, request *pb.ListArtifactsRequest) *pb.ListArtifactsResponse {
		return get(client.Artifacts.ListArtifacts(t.Context(), request))(t)
	}
	first := list(harness, &pb.ListArtifactsRequest{Session: session, PageSize: 1})
	flagged := list(harness, &pb.ListArtifactsRequest{PageToken: first.GetNextPageToken()}).GetArtifacts()
	equal(t, "the sizes of the pages", []int{len(first.GetArtifacts()), len(flagged)}, []int{1, 2})
	clean, fixture, leak := first.GetArtifacts()[0], flagged[0], flagged[1]
	equal(t, "how many are flagged", len(list(admin, &pb.ListArtifactsRequest{States: []string{api.ArtifactFlagged}}).GetArtifacts()), 2)
	equal(t, "the findings kept, and counted", []int{len(leak.GetFindings()), int(leak.GetFindingCount())}, []int{fleet.MaxFindings, 9})
	equal(t, "a node's text", leak.GetFindings()[0].GetPath(), `\u001b`+strings.Repeat("x", 154))
	wantCode(t, failure(s.Artifacts.ListArtifacts(t.Context(), &pb.ListArtifactsRequest{States: []string{"flaged"}})), connect.CodeInvalidArgument, "flagged")

	t.Run("strangers learn nothing", func(t *testing.T) {
		rival := s.as(t, "globex/admin", api.RoleTenantAdmin)
		for _, stranger := range []*api.Client{rival, s.as(t, "other", api.RoleHarness, "acme/other")} {
			equal(t, "listed", len(list(stranger, &pb.ListArtifactsRequest{}).GetArtifacts())+len(list(stranger, &pb.ListArtifactsRequest{Session: session}).GetArtifacts()), 0)
			wantCode(t, failure(stranger.Artifacts.GetArtifact(t.Context(), &pb.GetArtifactRequest{Id: clean.GetId()})), connect.CodeNotFound, "there is no artifact")
			wantCode(t, failure(downloadArtifact(t, stranger, clean.GetId(), false)), connect.CodeNotFound, "there is no artifact")
		}
		wantCode(t, failure(rival.Artifacts.ApproveArtifact(t.Context(), &pb.ReviewArtifactRequest{Id: leak.GetId()})), connect.CodeNotFound, "there is no artifact")
	})

	t.Run("what is flagged waits for someone other than the harness", func(t *testing.T) {
		equal(t, "the clean one", get(downloadArtifact(t, harness, clean.GetId(), false))(t), "a good patch")
		review := &pb.ReviewArtifactRequest{Id: fixture.GetId(), Reason: "only a fixture"}
		wantCode(t, failure(harness.Artifacts.ApproveArtifact(t.Context(), review)), connect.CodePermissionDenied, "harness")
		wantCode(t, failure(downloadArtifact(t, harness, fixture.GetId(), true)), connect.CodePermissionDenied, "waits for an operator")
		wantCode(t, failure(downloadArtifact(t, admin, fixture.GetId(), false)), connect.CodePermissionDenied, "--for-review")
		equal(t, "what the reviewer sees", get(downloadArtifact(t, admin, fixture.GetId(), true))(t), "a test key")
		equal(t, "the approver", get(admin.Artifacts.ApproveArtifact(t.Context(), review))(t).GetReview().GetWho(), "acme/admin")
		equal(t, "the approved one", get(downloadArtifact(t, harness, fixture.GetId(), false))(t), "a test key")

		review = &pb.ReviewArtifactRequest{Id: leak.GetId()}
		equal(t, "who rejected", get(s.Artifacts.RejectArtifact(t.Context(), review))(t).GetReview().GetWho(), "operator")
		equal(t, "as the tenant sees it", get(admin.Artifacts.RejectArtifact(t.Context(), review))(t).GetReview().GetWho(), "an operator")
		wantCode(t, failure(admin.Artifacts.ApproveArtifact(t.Context(), review)), connect.CodeFailedPrecondition, "it is rejected")
		wantCode(t, failure(downloadArtifact(t, s.Client, leak.GetId(), true)), connect.CodePermissionDenied, "was rejected")
	})

	t.Run("a node cannot swap what was approved", func(t *testing.T) {
		for _, swapped := range []string{"a real key", "a test", "a test key and more"} {
			store.Store(fixture.GetDigest(), swapped)
			got, err := downloadArtifact(t, harness, fixture.GetId(), false)
			wantCode(t, err, connect.CodeDataLoss, "does not match its digest")
			equal(t, "all of it came", uint64(len(got)) >= fixture.GetSizeBytes(), false)
		}
		store.Delete(fixture.GetDigest())
		wantCode(t, failure(downloadArtifact(t, harness, fixture.GetId(), false)), connect.CodeNotFound, "no longer has")
	})

	t.Run("a revoked node's are lost", func(t *testing.T) {
		get(s.Stops.Revoke(t.Context(), noWait(stopOf(api.ScopeNode, "acme"))))(t)
		wantCode(t, failure(downloadArtifact(t, harness, clean.GetId(), false)), connect.CodeFailedPrecondition, "lost")
	})
}
