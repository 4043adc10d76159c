package service

import (
	"bytes"
	"errors"
	"io"
	"os"
	"testing"
	"testing/iotest"

	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

// packed returns an archive of the directory "tree", which holds "data".
func packed(t *testing.T, content string) []byte {
	t.Helper()
	tree := t.TempDir() + "/tree"
	must(t, os.Mkdir(tree, 0o755))
	must(t, os.WriteFile(tree+"/data", []byte(content), 0o644))
	var tar bytes.Buffer
	must(t, archive.Pack(&tar, tree))
	return tar.Bytes()
}

func TestUploadAndDownload(t *testing.T) {
	g, dir := startGuest(t), t.TempDir()
	must(t, g.bind(guestclient.Binding{Workdir: dir}))
	tar := packed(t, seq(300000))
	padded := io.MultiReader(bytes.NewReader(tar), bytes.NewReader(make([]byte, 1<<20)))
	must(t, g.Upload(t.Context(), ".", padded))
	g.expect(g.start(sh("cat tree/data")), outcome{Stdout: seq(300000)})

	var back bytes.Buffer
	must(t, g.Download(t.Context(), "tree", &back))
	if !bytes.Equal(back.Bytes(), tar) {
		t.Fatal("the archive that came back differs")
	}
}

func TestUploadBelongsToTheUser(t *testing.T) {
	testkit.NeedRoot(t)
	g := startGuest(t)
	must(t, g.bind(guestclient.Binding{User: "agent", Workdir: openDir(t)}))
	must(t, g.Upload(t.Context(), "renamed", bytes.NewReader(packed(t, ""))))
	g.expect(g.start(sh("stat -c %u:%g . renamed renamed/data")), outcome{Stdout: "0:0\n1500:1600\n1500:1600\n"})
}

func TestFailedCopyNeverLooksLikeSuccess(t *testing.T) {
	g, dir, ctx := startGuest(t), t.TempDir(), t.Context()
	tar := packed(t, seq(300000))
	wantRefusal(t, g.Upload(ctx, dir+"/no/parent", bytes.NewReader(tar)), guestclient.CodeNotFound, "no such file")
	wantRefusal(t, g.Upload(ctx, dir, bytes.NewReader(tar[:len(tar)/2])), guestclient.CodeInvalid, "cut short")
	wantRefusal(t, g.Download(ctx, dir+"/absent", io.Discard), guestclient.CodeNotFound, "absent")

	errDisk := errors.New("disk failed")
	failing := io.MultiReader(bytes.NewReader(tar[:len(tar)/2]), iotest.ErrReader(errDisk))
	if err := g.Upload(ctx, dir, failing); !errors.Is(err, errDisk) {
		t.Fatalf("Upload = %v", err)
	}
	testkit.Eventually(t, func() error {
		if left, err := os.ReadDir(dir + "/tree"); err != nil || len(left) > 0 {
			return errors.Join(err, errors.New("a partial file is left"))
		}
		return nil
	})

	must(t, os.WriteFile(dir+"/log", make([]byte, 4<<20), 0o644))
	shrink := writerFunc(func() error { return os.Truncate(dir+"/log", 0) })
	wantRefusal(t, g.Download(ctx, dir+"/log", shrink), guestclient.CodeFailed, "shrank")

	must(t, os.WriteFile(dir+"/log", make([]byte, 4<<20), 0o644))
	if err := g.Download(ctx, dir+"/log", writerFunc(func() error { return errDisk })); !errors.Is(err, errDisk) {
		t.Fatalf("Download = %v", err)
	}
}

type writerFunc func() error

func (f writerFunc) Write(p []byte) (int, error) { return len(p), f() }
