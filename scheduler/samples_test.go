package scheduler_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/backup"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// The sample has a server's directory, and beside it what its operator took away.
const sampleData, sampleBackup, sampleManifest, sampleCursor = "data", "fleet.backup", "audit-manifest.json", "usage.cursor"

func TestSampleOfAServer(t *testing.T) {
	t.Parallel()
	testkit.Samples(t, "server", state.LogVersion, writeServerSample, func(t *testing.T, dir string) {
		data := filepath.Join(dir, sampleData)
		ring := get(keyring.Open(filepath.Join(data, "keyring.json")))(t)
		replayed, _, err := raftstore.Replay(data)
		must(t, err)
		equal(t, "the snapshot and the log", describeState(t, replayed, ring), sampleState)

		content := get(os.ReadFile(filepath.Join(dir, sampleBackup)))(t)
		backedUp, _, err := backup.Read(bytes.NewReader(content), int64(len(content)))
		must(t, err)
		equal(t, "the backup", describeState(t, backedUp, ring), sampleState)
		restored := get(scheduler.Recovery{DataDir: t.TempDir(), Name: "heir"}.Restore(content, filepath.Join(data, "keyring.json")))(t)
		equal(t, "the restored pools", restored.Pools, 3)

		checkSampleTrail(t, data, replayed)
		checkSampleServes(t, dir)
	})
}

// writeServerSample recovers half way, so that the directory has both a snapshot and a log after it.
func writeServerSample(t *testing.T, dir string) {
	s := startServer(t, scheduler.Config{Name: "s1"})
	s.apply(t, tenantFleet("acme"))
	s.putSecret(t, "acme/early", "", "throwaway-1")
	s.stop()
	recovered := get(scheduler.Recovery{DataDir: s.config.DataDir}.Recover())(t)
	s.runRecovered(t, recovered)
	for _, hold := range get(s.Stops.ListHolds(t.Context(), &pb.ListHoldsRequest{}))(t).GetHolds() {
		get(s.Stops.Resume(t.Context(), &pb.StopRequest{Scope: hold.GetScope()}))(t)
	}

	exporting := newPool("acme", "export")
	exporting.Artifacts = &pb.ArtifactPolicy{Paths: []string{"/patch"}}
	s.apply(t, &pb.Fleet{Pools: []*pb.Pool{exporting}})
	s.putSecret(t, "acme/late", "", "throwaway-2")
	s.newToken(t, "harness", api.RoleHarness, "acme/main")
	s.enrolGateway(t, "g1")
	node := s.readyNode(t, nodeSpec{name: "n1", tenancy: "acme"})

	outcome := &wire.Outcome{ExitCode: new(int32(3)), Artifacts: []*wire.ExportedPath{new(simulatedStore).export("/patch", "+fix")}}
	get(node.sync.Report(t.Context(), &wire.ReportRequest{Sessions: []*wire.SessionStatus{{Session: s.running(t, "acme/export", ""), Outcome: outcome}}}))(t)
	s.running(t, "acme/main", "")
	held, revoked := s.running(t, "acme/main", ""), s.running(t, "acme/main", "")
	stop := func(kind, name string) *pb.StopRequest {
		return &pb.StopRequest{Scope: &pb.Scope{Kind: kind, Name: name}, Reason: "a sample", Wait: durationpb.New(0)}
	}
	get(s.Stops.Pause(t.Context(), stop(api.ScopeSession, held)))(t)
	get(s.Stops.Revoke(t.Context(), stop(api.ScopeSession, revoked)))(t)
	s.awaitSession(t, revoked, api.SessionRevoked)
	get(s.Approvals.Supervise(t.Context(), stop(api.ScopePool, "acme/other")))(t)
	s.drain(t, "n1", nil)
	s.create(t, &pb.SessionSpec{Pool: "acme/main"})
	ship(t, node.openSpool(t, s.addr), "first.test", "second.test")

	_, manifest := s.verifyTrail(t)
	for name, content := range map[string][]byte{
		sampleManifest: get(protojson.Marshal(manifest))(t),
		sampleCursor:   []byte(get(s.Usage.ListUsage(t.Context(), &pb.ListUsageRequest{PageSize: 1}))(t).GetCursor()),
		sampleBackup:   s.backUp(t),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	node.stop()
	s.stop()
	must(t, errors.Join(os.RemoveAll(recovered.OldFiles), os.Rename(s.config.DataDir, filepath.Join(dir, sampleData))))
	testkit.MarkThrowaway(t, dir)
}

var sampleState = []string{
	"bulkhead.internal, 3 pools",
	"session of acme/export: exited on n1 with 3",
	"session of acme/main: running on n1 with 0",
	"session of acme/main: paused on n1 with 0",
	"session of acme/main: revoked on n1 with 0",
	"session of acme/main: pending on  with 0",
	"pause of a session: a sample",
	"supervise of a pool: a sample",
	"node n1 of acme: 4 cores, draining",
	"gateway g1",
	"token for [acme/main]",
	"secret early: throwaway-1",
	"secret late: throwaway-2",
	"artifact /patch: clean",
	"2 usage records",
}

// describeState leaves out whatever is random, or depends on the time.
func describeState(t *testing.T, store *state.Store, ring *keyring.Keyring) (lines []string) {
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	store.Read(func(s *state.State) {
		fleet, _ := s.Fleet()
		add("%s, %d pools", s.Cluster().GetTrustDomain(), len(fleet.Pools))
		for session := range s.Sessions(0) {
			d := s.Describe(session)
			add("session of %s: %s on %s with %d", d.GetPool(), d.GetState(), d.GetNode(), d.GetExitCode())
		}
		for _, record := range s.HoldsAndSupervisions() {
			add("%s of a %s: %s", record.GetHold().GetAction(), record.GetHold().GetScope().GetKind(), record.GetHold().GetReason())
		}
		for _, node := range s.Nodes() {
			add("node %s of %s: %d cores, %s", node.Name, node.Grant.GetPartition().GetTenancy(), s.DescribeNode(node).GetCores(), s.DrainState(node))
		}
		for _, gateway := range s.Gateways() {
			add("gateway %s", gateway.GetName())
		}
		add("token for %s", get(s.TokenNamed("acme/harness"))(t).GetPools())
		for _, secret := range s.Secrets(state.Owner{Tenant: "acme"}) {
			add("secret %s: %s", secret.GetName(), get(ring.Unseal(nodesync.SecretPurpose(secret), secret.GetSealedBy(), secret.GetSealed()))(t))
		}
		for _, record := range s.Artifacts("", 0) {
			add("artifact %s: %s", record.GetArtifact().GetPath(), record.GetArtifact().GetState())
		}
		records, _ := s.Ledger("").Size()
		add("%d usage records", records)
	})
	return lines
}

func checkSampleTrail(t *testing.T, data string, store *state.Store) {
	trail := get(auditstore.Open(filepath.Join(data, "audit"), auditstore.Limits(scheduler.DefaultAuditLimits())))(t)
	lookups := get(trail.Search(t.Context(), auditstore.Query{Kind: audit.KindDNS}, auditstore.Place{}, 10))(t)
	equal(t, "the node's events", subjectsOf(lookups), []string{"first.test", "second.test"})
	store.Read(func(s *state.State) {
		anchor := s.AuditAnchor(lookups[0].GetProducer())
		equal(t, "their anchor", anchor.GetHash(), trail.Head(anchor.GetProducer()).Hash)
		equal(t, "the records under it", anchor.GetSequence(), 2)
	})
}

// checkSampleServes starts the directory as it is. The server is alone in it, and so dials nobody.
func checkSampleServes(t *testing.T, dir string) {
	s := startServer(t, scheduler.Config{Name: "s1"})
	s.stop()
	s.config.DataDir = filepath.Join(dir, sampleData)
	if s.root = get(pki.ParseCertificates(s.file(t, "ca.pem")))(t)[0]; time.Until(s.root.NotAfter) < time.Hour {
		t.Log("the sample's CA has expired, so it was only read, and not served")
		return
	}
	s.runRecovered(t, scheduler.Summary{TokenFile: s.path("operator.token")})
	equal(t, "the server", get(s.Servers.ListServers(t.Context(), &pb.ListServersRequest{}))(t).GetServers()[0].GetName(), "s1")
	equal(t, "the pools", len(get(s.Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{}))(t).GetPools()), 3)
	manifest := &pb.AuditManifest{}
	must(t, protojson.Unmarshal(get(os.ReadFile(filepath.Join(dir, sampleManifest)))(t), manifest))
	get(s.Audit.CheckAuditManifest(t.Context(), manifest))(t)
	cursor := string(get(os.ReadFile(filepath.Join(dir, sampleCursor)))(t))
	get(s.Usage.ListUsage(t.Context(), &pb.ListUsageRequest{Cursor: cursor, SkipGap: true}))(t)
	s.stop()

	for file, later := range map[string]string{"audit/layout": "2", "membership.json": `{"version": 2}`} {
		before, _ := os.ReadFile(s.path(file)) // There is no layout file.
		must(t, os.WriteFile(s.path(file), []byte(later), 0o600))
		if err := s.tryRun(t); !strings.Contains(fmt.Sprint(err), "version 2") {
			t.Errorf("with a later %s: got %v", file, err)
		}
		must(t, os.WriteFile(s.path(file), before, 0o600))
		must(t, os.RemoveAll(s.path("audit/layout")))
	}
}
