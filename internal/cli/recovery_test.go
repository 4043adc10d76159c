package cli

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// serveFrom runs a real server, and points the shell at it.
func (s *shell) serveFrom(dir string) (stop func()) {
	s.t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(s.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() {
		ended <- scheduler.Run(ctx, scheduler.Config{DataDir: filepath.Join(s.dir, dir), Name: "s1", Listener: listener})
	}()
	stop = sync.OnceFunc(func() {
		cancel()
		must(s.t, <-ended)
	})
	s.t.Cleanup(stop)
	s.env = append(s.env, "BULKHEAD_ADDR="+listener.Addr().String(), "BULKHEAD_CACERT="+dir+"/ca.pem")
	testkit.Eventually(s.t, func() error { return s.command("pool list --token-file " + dir + "/operator.token").Run() })
	s.env = append(s.env, "BULKHEAD_TOKEN="+s.read(dir+"/operator.token"))
	return stop
}

func TestBackupRestoreAndConfirm(t *testing.T) {
	s := newShell(t)
	stop := s.serveFrom("old")
	s.command("server backup fleet.backup").exits(0, "the keyring is not in it")
	first := s.read("fleet.backup")
	s.command("apply -f -").input(`{"tenants": [{"name": "a"}, {"name": "b"}], "pools": [
		{"tenant": "a", "name": "x", "sensitivity": "internal", "image": "example.test/x@sha256:` + strings.Repeat("0", 64) + `"},
		{"tenant": "b", "name": "x", "sensitivity": "internal", "image": "example.test/x@sha256:` + strings.Repeat("0", 64) + `"}]}`).exits(0)
	s.command("pool pause a/x").exits(0)
	s.command("server backup fleet.backup").exits(1, "--overwrite")
	equal(t, s.read("fleet.backup"), first)
	contains(t, s.command("server backup fleet.backup --overwrite --json").exits(0).stdout.String(), `"pools": 2`)
	info, err := os.Stat(filepath.Join(s.dir, "fleet.backup"))
	must(t, err)
	equal(t, info.Mode(), 0o600)
	stop()

	s.command("server recover --data-dir old").exits(1, "add --yes")
	s.command("server recover --data-dir old").typing("no").exits(1, "nothing was changed")
	s.command("server restore fleet.backup --data-dir new").exits(2, "missing --keyring")
	s.command("server restore fleet.backup --data-dir new --name s1 --keyring old/keyring.json").exits(0, "pool confirm")
	s.serveFrom("new")

	s.command("pool confirm").exits(2, "--all")
	s.command("pool confirm a/x --all").exits(2, "--all")
	s.command("pool confirm c/x").exits(1, "no pool")
	s.command("node confirm --all --claimed-by a").exits(2, "names of its nodes")
	s.command("pool confirm --all --dry-run").exits(0)
	s.command("pool confirm --tenant a").exits(0)
	var holds []string
	for line := range strings.Lines(s.command("hold list").exits(0).stdout.String()) {
		holds = append(holds, strings.Join(strings.Fields(line)[3:5], " "))
	}
	equal(t, holds[1:], []string{"a/x operator", "b/x restore"})
}

type cutShortBackups struct {
	rpc.UnimplementedRecoveryServiceHandler
}

func (cutShortBackups) Backup(_ context.Context, _ *pb.BackupRequest, stream *connect.ServerStream[pb.BackupResponse]) error {
	return stream.Send(&pb.BackupResponse{Data: []byte("bulkhead backup\nand no more")})
}

func TestBackupThatDoesNotVerifyIsNotKept(t *testing.T) {
	s, mux := newShell(t), http.NewServeMux()
	mux.Handle(rpc.NewRecoveryServiceHandler(cutShortBackups{}))
	server := httptest.NewUnstartedServer(mux)
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	s.env = append(s.env, "BULKHEAD_ADDR="+server.URL, "BULKHEAD_CACERT="+s.write("ca.pem", string(pki.EncodeCertificate(server.Certificate().Raw))))

	s.write("last.backup", "the last good one")
	s.command("server backup last.backup --overwrite").exits(1, "checksum")
	equal(t, s.read("last.backup"), "the last good one")
	s.command("server backup new.backup").exits(1, "checksum")
	_, err := os.Stat(filepath.Join(s.dir, "new.backup"))
	equal(t, errors.Is(err, fs.ErrNotExist), true)
}
