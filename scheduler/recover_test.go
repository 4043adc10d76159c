package scheduler_test

import (
	"context"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func (s *server) backUp(t *testing.T) (content []byte) {
	t.Helper()
	stream := get(s.Recovery.Backup(t.Context(), &pb.BackupRequest{}))(t)
	defer stream.Close()
	for stream.Receive() {
		content = append(content, stream.Msg().GetData()...)
	}
	must(t, stream.Err())
	return content
}

// runRecovered starts a server with the token that its recovery has made.
func (s *server) runRecovered(t *testing.T, summary scheduler.Summary) {
	t.Helper()
	s.run(t)
	s.token = strings.TrimSpace(string(get(os.ReadFile(summary.TokenFile))(t)))
	s.Client = s.client(t, s.token, s.addr)
	testkit.Eventually(t, func() error { return failure(s.Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{})) })
}

func (s *server) recoverInPlace(t *testing.T) {
	t.Helper()
	s.stop()
	s.runRecovered(t, get(scheduler.Recovery{DataDir: s.config.DataDir}.Recover())(t))
}

func (s *server) position(t *testing.T) scheduler.Summary {
	t.Helper()
	return get(scheduler.InspectBackup(s.backUp(t)))(t)
}

// followFrom returns the position that a node is first sent, having seen this one.
func (n *simulatedNode) followFrom(t *testing.T, seen *wire.Position) (*wire.Position, error) {
	ctx, cancel := context.WithCancel(t.Context())
	stream := get(n.sync.Follow(ctx, &wire.FollowRequest{Seen: seen}))(t)
	defer stream.Close()
	defer cancel()
	stream.Receive()
	return stream.Msg().GetPosition(), stream.Err()
}

func filesIn(t *testing.T, dir string) map[string][]byte {
	t.Helper()
	files := map[string][]byte{}
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[strings.TrimPrefix(path, dir)], err = os.ReadFile(path)
		}
		return err
	}))
	return files
}

func TestRestoreTakesOnlyAWholeBackupAndItsKeyring(t *testing.T) {
	t.Parallel()
	s, stranger := startServer(t, scheduler.Config{}), startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("a"))
	// Together they are more than one message of the stream.
	large := &pb.SessionSpec{Pool: "a/main", Env: map[string]string{"LARGE": strings.Repeat("x", 16<<10)}}
	ids := s.create(t, slices.Repeat([]*pb.SessionSpec{large}, 40)...)
	whole, keyring := s.backUp(t), s.path("keyring.json")
	s.stop()
	flipped := slices.Clone(whole)
	flipped[len(whole)/2] ^= 1

	into := scheduler.Recovery{DataDir: filepath.Join(t.TempDir(), "new"), Name: "heir"}
	wantText(t, failure(into.Restore(whole[:len(whole)-1], keyring)), "cut short or damaged")
	wantText(t, failure(into.Restore(flipped, keyring)), "cut short or damaged")
	wantText(t, failure(into.Restore(s.file(t, "raft.db"), keyring)), "not a backup")
	wantText(t, failure(into.Restore(whole, stranger.path("keyring.json"))), "the keyring that belongs to this data")
	wantText(t, failure(scheduler.Recovery{DataDir: into.DataDir, Name: "no.dots"}.Restore(whole, keyring)), "--name")
	equal(t, "a dry run's sessions", get(scheduler.Recovery{DataDir: into.DataDir, Name: "heir", DryRun: true}.Restore(whole, keyring))(t).UnstartedSessions, len(ids))
	wantText(t, failure(os.Stat(into.DataDir)), "no such file")

	before := filesIn(t, s.config.DataDir)
	wantText(t, failure(scheduler.Recovery{DataDir: s.config.DataDir, Name: "heir"}.Restore(whole, keyring)), "move the directory away")
	equal(t, "a directory that was in the way", filesIn(t, s.config.DataDir), before)

	oldToken := s.token
	s.config.DataDir, s.config.Name = into.DataDir, into.Name
	s.runRecovered(t, get(into.Restore(whole, keyring))(t))
	equal(t, "the lost sessions", s.list(t, &pb.SessionFilter{States: []string{api.SessionLost}}), ids)
	wantCode(t, failure(s.client(t, oldToken, s.addr).Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{})), connect.CodePermissionDenied, "suspended")
}

func TestRecoveryKeepsTheOldFilesAndChangesNothingUntilItIsSure(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("a"))
	recovery := scheduler.Recovery{DataDir: s.config.DataDir}
	wantText(t, failure(recovery.Recover()), "stop it first")
	wantText(t, failure(scheduler.Recovery{DataDir: s.path("elsewhere")}.Recover()), "cannot find the server")
	s.stop()

	before, trail := filesIn(t, s.config.DataDir), filesIn(t, s.path("audit"))
	equal(t, "a dry run's pools", get(scheduler.Recovery{DataDir: s.config.DataDir, DryRun: true}.Recover())(t).Pools, 2)
	equal(t, "the files after a dry run", filesIn(t, s.config.DataDir), before)
	summary := get(recovery.Recover())(t)
	equal(t, "the audit trail, which stays", filesIn(t, s.path("audit")), trail)
	maps.DeleteFunc(before, func(name string, _ []byte) bool { return strings.HasPrefix(name, "/audit/") })
	equal(t, "the files kept aside", filesIn(t, summary.OldFiles), before)

	// As if it had crashed before its last file was moved in.
	committed := strings.Replace(summary.OldFiles, "before-recovery-", ".recovery-committed-", 1)
	must(t, os.Mkdir(committed, 0o700))
	must(t, os.Rename(s.path("snapshots"), filepath.Join(committed, "snapshots")))
	s.runRecovered(t, summary)
	wantRefusal(t, failure(s.Sessions.CreateSessions(t.Context(), &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "a/main"}}})), api.RefusalHeld)
}

func TestLostServersThatComeBackCannotOverruleTheRecoveredOne(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{})
	survivor, lost := all[0], all[1:]
	survivor.stop()
	testkit.Eventually(t, func() error {
		return failure(lost[0].Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: tenantFleet("old")}))
	})
	for _, s := range lost {
		s.stop()
	}
	survivor.recoverInPlace(t)

	// They have a quorum, a later term, a longer log and the survivor's address.
	ended := make(chan error, len(lost))
	for _, s := range lost {
		go func() { ended <- s.tryRun(t) }()
	}
	for range lost {
		wantText(t, <-ended, "left behind by a recovery")
	}
	equal(t, "the tenants", len(get(survivor.Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{}))(t).GetTenants()), 0)
	equal(t, "the servers", len(get(survivor.Servers.ListServers(t.Context(), &pb.ListServersRequest{}))(t).GetServers()), 1)
}

func TestNodeThatHasSeenALaterEpochIsOutrankedOnce(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	ahead, bystander := s.tenant(t, "a"), s.tenant(t, "b")
	s.running(t, "a/main", "a")
	ahead.stop()
	s.recoverInPlace(t)
	pause := stopOf(api.ScopePool, "a/main")
	pause.Wait = durationpb.New(0)
	receipt := get(s.Stops.Pause(t.Context(), pause))(t)
	seen := &wire.Position{Epoch: s.position(t).Epoch + 1000, Index: 7}

	wantCode(t, failure(ahead.followFrom(t, &wire.Position{Epoch: math.MaxUint64})), connect.CodeFailedPrecondition, "no fleet can have reached")
	equal(t, "the epoch", get(ahead.followFrom(t, seen))(t).GetEpoch(), seen.GetEpoch()+1)
	testkit.Eventually(t, func() error {
		bystander.mu.Lock()
		defer bystander.mu.Unlock()
		return check(bystander.position.GetEpoch() == seen.GetEpoch()+1, "another node is still at %v", bystander.position)
	})

	// What it had carried out in the lost history now comes before the present, and after the pause.
	get(ahead.sync.Report(t.Context(), &wire.ReportRequest{Progress: &wire.Progress{Frozen: seen}}))(t)
	equal(t, "confirmed", get(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: receipt.GetId(), Wait: pause.GetWait()}))(t).GetConfirmed(), false)

	before := s.position(t)
	wantCode(t, failure(ahead.followFrom(t, &wire.Position{Epoch: seen.GetEpoch() + 5})), connect.CodeFailedPrecondition, "a later history")
	get(ahead.followFrom(t, seen))(t)
	equal(t, "the index after further calls", s.position(t).Index, before.Index)
}

func TestNodeIsNotConfirmedAgainstItsOwnWord(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("a"))
	s.apply(t, tenantFleet("b"))
	unclaimed := s.registered(t, nodeSpec{name: "unclaimed", tenancy: "claimable"})
	claimed := s.readyNode(t, nodeSpec{name: "claimed", tenancy: "claimable"})
	s.running(t, "a/main", "claimed")
	claimed.stop()
	s.recoverInPlace(t)
	says := func(n *simulatedNode, tenant string) {
		testkit.Eventually(t, func() error { return failure(n.sync.Renew(t.Context(), &wire.RenewRequest{ClaimedBy: tenant})) })
	}
	confirm := func(node, tenant string) (*pb.Node, error) {
		return s.Recovery.ConfirmNode(t.Context(), &pb.ConfirmNodeRequest{Name: node, ClaimedBy: tenant})
	}

	wantText(t, failure(confirm("unclaimed", "")), "has not said")
	says(unclaimed, "b")
	s.awaitNode(t, "unclaimed", api.NodeSuspended, `has run tenant "b"`)
	wantText(t, failure(confirm("unclaimed", "")), "--claimed-by")
	wantText(t, failure(confirm("unclaimed", "a")), "--claimed-by")
	equal(t, "the lost claim", get(confirm("unclaimed", "b"))(t).GetClaimedBy(), "b")

	says(claimed, "b")
	wantText(t, failure(confirm("claimed", "b")), "node revoke")
	says(claimed, "")
	equal(t, "a claim that the node denies", get(confirm("claimed", ""))(t).GetClaimedBy(), "a")
}

func TestRescueNeedsThisFleetsKeys(t *testing.T) {
	t.Parallel()
	s, stranger := startServer(t, scheduler.Config{Name: "s1"}), startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("a"))
	wantText(t, failure(scheduler.Rescue(t.Context(), stranger.config.DataDir, []string{s.addr})), "certificate")
	wantText(t, failure(scheduler.Rescue(t.Context(), t.TempDir(), []string{s.addr})), "cannot find a server's keys")

	created := get(scheduler.Rescue(t.Context(), s.config.DataDir, []string{s.addr}))(t)
	own := get(s.client(t, created.GetSecret(), s.addr).Tokens.GetOwnToken(t.Context(), &pb.GetOwnTokenRequest{}))(t)
	equal(t, "the token", []string{own.GetRole(), own.GetCreatedBy()}, []string{api.RoleOperator, "server s1"})
	equal(t, "it expires", own.GetExpiresAt() != nil, true)
}
