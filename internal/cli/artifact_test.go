package cli

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
)

// fakeArtifact answers for any id.
type fakeArtifact struct {
	rpc.UnimplementedArtifactServiceHandler
	record atomic.Pointer[pb.Artifact]
	send   atomic.Pointer[func() string]
}

func (f *fakeArtifact) set(directory bool, recorded string, send func() string) {
	f.record.Store(&pb.Artifact{
		Id: "a-1", Path: "/work/out", Directory: directory, SizeBytes: uint64(len(recorded)), Digest: fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(recorded))),
	})
	f.send.Store(&send)
}

func (f *fakeArtifact) GetArtifact(context.Context, *pb.GetArtifactRequest) (*pb.Artifact, error) {
	return f.record.Load(), nil
}

func (f *fakeArtifact) DownloadArtifact(_ context.Context, _ *pb.DownloadArtifactRequest, stream *connect.ServerStream[pb.DownloadArtifactResponse]) error {
	return stream.Send(&pb.DownloadArtifactResponse{Data: []byte((*f.send.Load())())})
}

func TestGettingAnArtifactTrustsNeitherServerNorNode(t *testing.T) {
	f := newFakeFleet(t)
	wantFiles := func(want string) {
		t.Helper()
		entries, err := os.ReadDir(f.dir)
		must(t, err)
		var names []string
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
		equal(t, strings.Join(names, " "), want)
	}

	f.artifact.set(false, "reviewed", func() string { return "replaced" })
	f.command("artifact get a-1").exits(1, "does not match its digest")
	f.command("artifact get a-1 -").exits(1, "does not match its digest").prints("")
	wantFiles("ca.pem")

	for _, entries := range [][]tar.Header{
		{{Name: "out/"}, {Name: "out/../escaped"}},
		{{Name: "out/"}, {Name: "out/up", Typeflag: tar.TypeSymlink, Linkname: ".."}, {Name: "out/up/escaped"}},
	} {
		var hostile strings.Builder
		w := tar.NewWriter(&hostile)
		for _, entry := range entries {
			entry.Mode = 0o755
			must(t, w.WriteHeader(&entry))
		}
		must(t, w.Close())
		f.artifact.set(true, hostile.String(), hostile.String)
		f.command("artifact get a-1").exits(1, "cannot write out")
		wantFiles("ca.pem")
	}

	f.artifact.set(false, "theirs", func() string {
		_ = os.WriteFile(filepath.Join(f.dir, "out"), []byte("mine"), 0o644)
		return "theirs"
	})
	f.command("artifact get a-1").exits(1, "replaces nothing")
	f.command("artifact get a-1 absent/").exits(1, "there is no directory absent/")
	f.command("artifact get a-1 other").exits(0)
	equal(t, f.read("out")+" "+f.read("other"), "mine theirs")
	wantFiles("ca.pem other out")
}
