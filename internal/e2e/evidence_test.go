package e2e

import (
	"crypto/x509"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/dev"
)

func (f *fleet) evidenceClient() *api.Client {
	env, err := dev.ReadEnv(f.dir)
	check(f.t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(f.read(env.CACert)))
	client, err := api.NewClient(api.Config{Addrs: []string{env.Addr}, Token: env.Token, RootCAs: roots})
	check(f.t, err)
	f.t.Cleanup(client.Close)
	return client
}

func (f *fleet) restartNodeWith(flags ...string) {
	f.t.Helper()
	f.kill("node-1")
	f.commands["node-1"] = append(f.commands["node-1"], flags...)
	f.restart("node-1")
}

func TestEvidenceWhenThingsGoWrong(t *testing.T) {
	const pool = "acme/agents"
	f := startFleetOn(t, runc(t), "--lease", "5s")
	f.ok("apply", "-f", f.write("agents.yaml", investigatedPool))
	f.restartNodeWith("--evidence-size", "16MiB")
	// Neither syncs: it is the host that caches a container's writes. The large one is more than all buffers hold.
	small := f.detach(pool, leaveMarkers+counter, "--group", "g")
	large := f.detach(pool, leaveMarkers+"head -c 24000000 /dev/urandom > /noise; "+counter, "--group", "g")
	for _, id := range []string{small, large} {
		f.await(id, api.SessionRunning)
		f.awaitCounting(id)
	}

	f.run("a resume spoils a capture, even if a pause follows it", func(t *testing.T, f *fleet) {
		f.stopScope("session", "pause", large)
		stream, err := f.evidenceClient().Evidence.CaptureSession(t.Context(), &pb.CaptureSessionRequest{Session: large})
		check(t, err)
		defer stream.Close()
		if !stream.Receive() {
			t.Fatal(stream.Err())
		}
		f.stopScope("session", "resume", large)
		f.stopScope("session", "pause", large)
		for stream.Receive() {
			if stream.Msg().GetManifest() != nil {
				t.Fatal("a torn capture has a manifest")
			}
		}
		if err := stream.Err(); connect.CodeOf(err) != connect.CodeAborted || !strings.Contains(err.Error(), "resumed during the capture") {
			t.Errorf("the capture ended with %v", err)
		}
		f.stopScope("session", "resume", large)
	})

	var receipt *pb.Receipt
	f.refused("nothing was revoked", "node", "revoke", "node-1", "--keep-evidence", "--yes")
	revoke := f.start("", "session", "revoke", large, "--keep-evidence", "--yes")
	f.run("a VM that does not fit stays frozen, and holds up no other and no receipt", func(t *testing.T, f *fleet) {
		f.until("the node says that it does not fit", func() bool {
			list := f.keptEvidence()
			return len(list) == 1 && strings.Contains(list[0].GetProblem(), "does not fit")
		})
		receipt = decode(f, f.ok("receipt", "list", "--limit", "1", "--json"), &pb.ListReceiptsResponse{}).GetReceipts()[0]
		f.refused("it is stopping: revoked", "identity", "jwt", large, "--dest", "tickets")
		f.wantFrozen(f.session(large))
		f.saveCapture("session", "capture", large)
		f.refused("raise --max-size", "session", "capture", large, "--max-size", "1MiB", "--out", t.TempDir())

		f.stopScope("session", "pause", small)
		f.stopScope("session", "resume", small)
		f.start("", "session", "revoke", small, "--keep-evidence", "--yes").exits(0).says("evidence of 1 session is kept")

		receipt = decode(f, f.ok("receipt", "show", receipt.GetId(), "--json"), receipt)
		if !receipt.GetConfirmed() || !receipt.GetKeepEvidence() || receipt.GetParties()[0].GetCapturing() != 1 {
			t.Errorf("the receipt is %v", receipt)
		}
		if said := f.ok("session", "revoke", large, "--yes"); !strings.Contains(said, "destroyed once captured: 1 VM") {
			t.Errorf("a second revoke says %s", said)
		}
	})
	revoke.awaitSaying("`bulkhead session capture " + large + "` works until then")

	f.run("when the node's patience ends, so does the VM, and the loss is told", func(t *testing.T, f *fleet) {
		f.restartNodeWith("--evidence-patience", "1ms")
		session := f.await(large, api.SessionRevoked)
		if session.GetEvidence() != api.EvidenceFailed || !strings.Contains(session.GetReason(), "no evidence was kept: it does not fit") {
			t.Errorf("the session is %v", session)
		}
		f.wantNoVMs("node-1")
		equal(t, "the receipt's captures", decode(f, f.ok("receipt", "show", receipt.GetId(), "--json"), receipt).GetParties()[0].GetCapturing(), 0)
		f.refused("no evidence was kept", "session", "revoke", large, "--keep-evidence", "--yes")
		f.awaitCaptureEvents(large, "keep failed")
	})
	revoke.exits(1)

	f.run("only its own tenant sees what is kept, and only an operator deletes it", func(t *testing.T, f *fleet) {
		own := f.withToken("admin", "--role", "tenant-admin", "--tenant", "acme")
		stranger := f.withToken("admin", "--role", "tenant-admin", "--tenant", "globex")
		equal(t, "what a stranger sees", len(stranger.keptEvidence("--node", "node-1")), 0)
		stranger.refused("there is no session", "evidence", "fetch", small, "--node", "node-1", "--out", t.TempDir())
		equal(t, "what its tenant sees", own.keptEvidence()[0].GetSession(), small)
		own.saveCapture("evidence", "fetch", small)
		own.refused("may not", "evidence", "delete", small)
		f.ok("evidence", "delete", small)
		f.refused("no evidence of session", "evidence", "fetch", small, "--out", t.TempDir())
		f.awaitCaptureEvents(small, "DeleteEvidence ok operator", "erase ok")
	})

	f.run("exceptions are listed", func(t *testing.T, f *fleet) {
		var got []string
		for _, e := range decode(f, f.ok("exceptions", "--json"), &pb.ListExceptionsResponse{}).GetExceptions() {
			got = append(got, e.GetKind()+" "+e.GetName()+" "+e.GetOwner())
		}
		for _, want := range []string{"min_isolation  bulkhead dev", "weak_isolation node-1 bulkhead dev", "private_ranges acme/packages build-platform"} {
			if !slices.Contains(got, want) {
				t.Errorf("%q is not among %q", want, got)
			}
		}
		f.refused("with no owner, purpose or expiry", "exceptions", "--check")
		equal(t, "globex's", f.ok("exceptions", "--check", "--tenant", "globex"), "No default is weakened\n")
	})

	f.run("a release erases it", func(t *testing.T, f *fleet) {
		f.await(f.detach(pool, counter), api.SessionRunning)
		f.start("", "pool", "revoke", pool, "--keep-evidence", "--yes").exits(0).says("evidence of 1 session is kept")
		onDisk := func() int {
			files, err := os.ReadDir(filepath.Join(f.dir, "node-1", "evidence"))
			check(t, err)
			return len(files)
		}
		equal(t, "files before", onDisk(), 2)
		f.ok("node", "drain", "node-1")
		f.ok("node", "release", "node-1", "--yes")
		equal(t, "files after", onDisk(), 0)
	})
}
