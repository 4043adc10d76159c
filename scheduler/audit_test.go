package scheduler_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/spool"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func trailClient(t *testing.T, config *tls.Config, addrs ...string) wireconnect.TrailServiceClient {
	link := transport.NewClient(addrs, config)
	t.Cleanup(link.Close)
	return wireconnect.NewTrailServiceClient(link, transport.BaseURL)
}

// openSpool gives a simulated node a real spool.
func (n *simulatedNode) openSpool(t *testing.T, addrs ...string) *spool.Spool {
	trail := get(spool.Open(spool.Config{Dir: t.TempDir(), Writer: "node/" + n.name}))(t)
	t.Cleanup(trail.Close)
	stop := trail.Ship(trailClient(t, n.tls, addrs...))
	t.Cleanup(func() { stop(0) })
	return trail
}

// ship records a lookup of each name, and returns once the servers have confirmed them.
func ship(t *testing.T, trail *spool.Spool, names ...string) {
	t.Helper()
	for _, name := range names {
		trail.Record(&pb.AuditEvent{Kind: audit.KindDNS, Subject: name})
	}
	must(t, trail.Flush(bounded(t)))
}

func searchAudit(t *testing.T, client *api.Client, request *pb.SearchAuditRequest) (records []*pb.AuditRecord) {
	t.Helper()
	for more := true; more; more = request.GetPageToken() != "" {
		page := get(client.Audit.SearchAudit(t.Context(), request))(t)
		records, request.PageToken = append(records, page.GetRecords()...), page.GetNextPageToken()
	}
	return records
}

func subjectsOf(records []*pb.AuditRecord) (subjects []string) {
	for _, record := range records {
		subjects = append(subjects, record.GetEvent().GetSubject())
	}
	return subjects
}

func (s *server) lookups(t *testing.T) []string {
	t.Helper()
	return subjectsOf(searchAudit(t, s.Client, &pb.SearchAuditRequest{Kind: audit.KindDNS, PageSize: 2}))
}

func (s *server) verifyTrail(t *testing.T) (chain.Report, *pb.AuditManifest) {
	t.Helper()
	stream := get(s.Audit.ExportAudit(t.Context(), &pb.ExportAuditRequest{}))(t)
	defer stream.Close()
	var manifest *pb.AuditManifest
	var lines bytes.Buffer
	for stream.Receive() {
		if lines.Write(stream.Msg().GetLines()); manifest == nil {
			manifest = stream.Msg().GetManifest()
		}
	}
	must(t, stream.Err())
	verifier := chain.NewVerifier(manifest)
	must(t, verifier.Read(&lines, "the trail", 1))
	return verifier.Finish(), manifest
}

func (s *server) stores(t *testing.T, text string) bool {
	return slices.ContainsFunc(get(filepath.Glob(s.path("audit/chains/*/*.jsonl")))(t), func(path string) bool {
		return bytes.Contains(get(os.ReadFile(path))(t), []byte(text))
	})
}

func TestTheTrailIsOnTwoServersAndOutlivesTheLeader(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{})
	leader := all.leader(t)
	witness, absent := all.without(leader)[0], all.without(leader)[1]
	node := leader.registered(t, nodeSpec{name: "n1", tenancy: "shared"})
	trail := node.openSpool(t, all.addrs()...)
	ship(t, trail, "first.test")
	tail := &pb.TailAuditRequest{Filter: &pb.SearchAuditRequest{Kind: audit.KindDNS}}
	tail.PageToken = get(leader.Audit.TailAudit(t.Context(), tail))(t).GetNextPageToken()

	// With one follower away, and the other unable to write the chain, the leader still has its quorum.
	absent.stop()
	absent.vacate()
	testkit.Eventually(t, func() error { return check(witness.stores(t, "first.test"), "the follower has no copy") })
	directory := get(filepath.Glob(witness.path("audit/chains/node.*")))(t)[0]
	must(t, os.Rename(directory, directory+".away"))
	trail.Record(&pb.AuditEvent{Kind: audit.KindDNS, Subject: "second.test"})
	flushed := make(chan error, 1)
	go func() { flushed <- trail.Flush(bounded(t)) }()
	witness.log.await(t, logLine{Procedure: wireconnect.TrailCopyServicePutTrailProcedure, Level: "error"}, 2)
	equal(t, "the leader has it", leader.stores(t, "second.test"), true)
	equal(t, "confirmations with one copy", len(flushed), 0)
	must(t, os.Rename(directory+".away", directory))
	must(t, <-flushed)
	equal(t, "the follower has it", witness.stores(t, "second.test"), true)

	// The server that was away comes back to a fleet whose leader is gone for good, and takes over.
	leader.stop()
	leader.vacate()
	equal(t, "the absent server has it", absent.stores(t, "second.test"), false)
	absent.move(t)
	absent.run(t)
	if (servers{witness, absent}).leader(t) != absent {
		get(witness.Servers.TransferLeadership(t.Context(), &pb.TransferLeadershipRequest{Name: absent.config.Name}))(t)
	}
	equal(t, "the lookups after the failover", absent.lookups(t), []string{"first.test", "second.test"})
	equal(t, "a tail that began before it", subjectsOf(get(absent.Audit.TailAudit(t.Context(), tail))(t).GetRecords()), []string{"second.test"})
	ship(t, trail, "third.test")
	records := searchAudit(t, absent.Client, &pb.SearchAuditRequest{Kind: audit.KindDNS})
	equal(t, "the chain's length", records[len(records)-1].GetSequence(), 3)
	report, manifest := absent.verifyTrail(t)
	equal(t, "the findings", report.Findings, nil)
	at := slices.IndexFunc(manifest.GetAnchors(), func(a *pb.AuditAnchor) bool { return a.GetProducer() == records[0].GetProducer() })
	equal(t, "the anchor", manifest.GetAnchors()[at].GetSequence(), 3)
}

func TestAStopWaitsForNoTrailAndIsRecordedOnceItCanBe(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.tenant(t, "acme")
	must(t, os.WriteFile(s.path("in-its-place"), nil, 0o600))
	swap := func() {
		must(t, unix.Renameat2(unix.AT_FDCWD, s.path("audit"), unix.AT_FDCWD, s.path("in-its-place"), unix.RENAME_EXCHANGE))
	}
	swap()
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "acme/other")))(t)
	s.log.await(t, logLine{Message: "cannot write the audit spool; events wait in memory"}, 1)
	swap()
	testkit.Eventually(t, func() error {
		return check(len(searchAudit(t, s.Client, &pb.SearchAuditRequest{Kind: audit.KindStop})) > 0, "the stop is not found")
	})
	report, _ := s.verifyTrail(t)
	equal(t, "the findings", report.Findings, nil)
}

// handwritten is a chain that no spool keeps honest.
type handwritten struct {
	wireconnect.TrailServiceClient
	producer string
	head     chain.Head
}

func (h *handwritten) write(t *testing.T, events ...*pb.AuditEvent) (*wire.ShipTrailResponse, error) {
	var lines []byte
	for _, event := range events {
		var err error
		event.Time = timestamppb.Now()
		lines, h.head, err = chain.Append(lines, h.producer, h.head, event)
		must(t, err)
	}
	return h.send(t.Context(), string(lines))
}

func (h *handwritten) send(ctx context.Context, lines string) (*wire.ShipTrailResponse, error) {
	return h.ShipTrail(ctx, &wire.ShipTrailRequest{Piece: &wire.TrailPiece{Producer: h.producer, Lines: []byte(lines)}})
}

func TestTheTrailTakesOnlyANodesOwnWord(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	node := s.tenant(t, "acme")
	s.tenant(t, "globex")
	own, foreign := s.running(t, "acme/main", ""), s.running(t, "globex/main", "")
	client := trailClient(t, node.tls, s.addr)
	begin := func(writer string) *handwritten {
		return &handwritten{TrailServiceClient: client, producer: chain.NewProducer(writer)}
	}
	lookup := func(session, pool, name string) *pb.AuditEvent {
		return &pb.AuditEvent{Kind: audit.KindDNS, Session: session, Pool: pool, Subject: name}
	}

	t.Run("in its own chain", func(t *testing.T) {
		for _, writer := range []string{"node/globex", "node/acme-2", "server/acme", "gateway/acme"} {
			wantCode(t, failure(begin(writer).write(t, lookup("", "", "posing"))), connect.CodePermissionDenied, "only its own chains")
		}
		wantCode(t, failure(begin("node/acme/..").write(t, lookup("", "", "posing"))), connect.CodeInvalidArgument, "ROLE/NAME/ID")
	})

	t.Run("about its own sessions", func(t *testing.T) {
		get(begin("node/acme").write(t,
			lookup(own, "acme/main", "true"), lookup(foreign, "globex/main", "1"), lookup(own, "globex/main", "2"), lookup("", "globex/main", "3"),
			lookup("s-none", "acme/main", "4"), &pb.AuditEvent{Kind: audit.KindDNS, Session: own, Tenant: "globex", Subject: "5"},
			&pb.AuditEvent{Kind: audit.KindDNS, Node: "globex", Subject: "6"},
			&pb.AuditEvent{Kind: audit.KindExec, Session: own, Pool: "acme/main", Who: "operator", Subject: "7"},
			&pb.AuditEvent{Kind: audit.KindStop, Action: api.ActionResume, Session: own, Pool: "acme/main", Subject: "8"},
			&pb.AuditEvent{Kind: audit.KindArtifact, Action: "approve", Session: own, Pool: "acme/main", Subject: "9"},
			&pb.AuditEvent{Kind: audit.KindRequest, Action: "GET", Session: own, Pool: "acme/main", Subject: "10"},
			&pb.AuditEvent{Kind: audit.KindStop, Action: "freeze", Who: "operator", Subject: "11"},
		))(t)
		equal(t, "what is found", s.lookups(t), []string{"true"})
		equal(t, "what is disowned", subjectsOf(searchAudit(t, s.Client, &pb.SearchAuditRequest{Disowned: true})), strings.Fields("1 2 3 4 5 6 7 8 9 10 11"))
		equal(t, "what the tenant is shown of that", searchAudit(t, s.as(t, "globex/admin", api.RoleTenantAdmin), &pb.SearchAuditRequest{Disowned: true}), nil)
	})

	t.Run("and only once", func(t *testing.T) {
		h := begin("node/acme")
		get(h.write(t, lookup("", "", "said")))(t)
		h.head = chain.Head{}
		equal(t, "another first record", get(h.write(t, lookup("", "", "unsaid")))(t).GetForked(), true)
		equal(t, "one that follows that", get(h.write(t, lookup("", "", "unsaid")))(t).GetForked(), true)
		equal(t, "one after a gap", get(h.write(t, lookup("", "", "unsaid")))(t), &wire.ShipTrailResponse{Sequence: 1})
		equal(t, "the lookups", s.lookups(t), []string{"true", "said"})
	})

	t.Run("as printable text", func(t *testing.T) {
		h := begin("node/acme")
		raw := `{"v":1,"producer":"` + h.producer + `","seq":1,"prev":"","event":{"time":"2026-01-01T00:00:00Z","subject":"` + "\u009b2J" + `"}`
		wantCode(t, failure(h.send(t.Context(), fmt.Sprintf("%s,\"hash\":\"%x\"}\n", raw, sha256.Sum256([]byte(raw))))), connect.CodeInvalidArgument, "printable ASCII")
		get(h.write(t, lookup("", "", "\x1b[2J\nforged\u202e")))(t)
		equal(t, "the lookups", s.lookups(t), []string{"true", "said", `\u001b[2J\u000aforged\u202e`})
	})

	t.Run("in a bounded number of chains", func(t *testing.T) {
		var err error
		for range 16 {
			_, err = begin("node/acme").write(t, &pb.AuditEvent{Kind: audit.KindConnection})
		}
		wantCode(t, err, connect.CodeResourceExhausted, "too many audit chains")
	})

	t.Run("and a tenant reads only its own", func(t *testing.T) {
		get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "acme/other")))(t)
		admin, harness := s.as(t, "acme/admin", api.RoleTenantAdmin), s.as(t, "ci", api.RoleHarness, "acme/main")
		testkit.Eventually(t, func() error {
			return check(len(searchAudit(t, admin, &pb.SearchAuditRequest{Kind: audit.KindStop})) == 1, "the stop is not found")
		})
		for _, record := range searchAudit(t, admin, &pb.SearchAuditRequest{PageSize: 2}) {
			e := record.GetEvent()
			if e.GetTenant() != "acme" || record.GetSequence() != 0 || e.GetWho() == "operator" || e.GetDetails()["peer"] != "" {
				t.Errorf("the tenant is shown %v", record)
			}
		}
		equal(t, "another's session", searchAudit(t, admin, &pb.SearchAuditRequest{Session: foreign}), nil)
		equal(t, "another pool's stop", searchAudit(t, harness, &pb.SearchAuditRequest{Kind: audit.KindStop}), nil)
		equal(t, "its own lookups", subjectsOf(searchAudit(t, harness, &pb.SearchAuditRequest{Kind: audit.KindDNS})), []string{"true"})
		wantCode(t, failure(admin.Audit.SearchAudit(t.Context(), &pb.SearchAuditRequest{Tenant: "globex"})), connect.CodePermissionDenied, "confined")
	})
}

func TestRetentionAndARestoreAreNotTampering(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{AuditLimits: scheduler.AuditLimits{Bytes: 1 << 20, Age: time.Hour}})
	quiet := s.registered(t, nodeSpec{name: "quiet", tenancy: "shared"}).openSpool(t, s.addr)
	loud := s.registered(t, nodeSpec{name: "loud", tenancy: "shared"}).openSpool(t, s.addr)
	ship(t, quiet, "old.test")
	for range 4 {
		for range 300 {
			loud.Record(&pb.AuditEvent{Kind: audit.KindConnection, Subject: strings.Repeat("x", 1000)})
		}
		ship(t, loud)
	}
	report, _ := s.verifyTrail(t)
	equal(t, "the findings", report.Findings, nil)
	equal(t, "the quiet node's lookup", s.lookups(t), []string{"old.test"})
	kept := searchAudit(t, s.Client, &pb.SearchAuditRequest{Kind: audit.KindConnection, PageSize: 1000})
	testkit.Eventually(t, func() error {
		var counted uint64
		for _, record := range searchAudit(t, s.Client, &pb.SearchAuditRequest{Kind: audit.KindDropped}) {
			counted += record.GetEvent().GetCount()
		}
		return check(counted > 0 && counted+uint64(len(kept)) == 1200, "%d records are kept and %d counted", len(kept), counted)
	})

	// A backup has the anchors, and not the records.
	backup, keyring := s.backUp(t), s.path("keyring.json")
	s.stop()
	s.config.DataDir = t.TempDir()
	s.runRecovered(t, get(scheduler.Recovery{DataDir: s.config.DataDir}.Restore(backup, keyring))(t))
	ship(t, loud, "loud.test")
	ship(t, quiet, "quiet.test")
	equal(t, "the lookups, with one that a spool still had", s.lookups(t), []string{"old.test", "loud.test", "quiet.test"})
	report, _ = s.verifyTrail(t)
	equal(t, "intact", report.Intact, true)
	equal(t, "a loss is reported", slices.ContainsFunc(report.Findings, func(f chain.Finding) bool { return f.Problem == chain.Lost }), true)
}
