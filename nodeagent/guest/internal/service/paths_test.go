package service

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

func at(name string) guestclient.Path { return guestclient.Path{Name: name} }

func failure[T any](_ T, err error) error { return err }

func TestAWriteReplacesAFileWholeOrNotAtAll(t *testing.T) {
	g, dir, ctx := startGuest(t), t.TempDir(), t.Context()
	must(t, g.bind(guestclient.Binding{Workdir: dir}))
	want := func(content string) {
		t.Helper()
		var got strings.Builder
		if must(t, g.ReadFile(ctx, at("new/script"), &got)); got.String() != content {
			t.Fatalf("read %d bytes, which are not the %d that were written", got.Len(), len(content))
		}
	}
	must(t, failure(g.WriteFile(ctx, at("new/script"), strings.NewReader(seq(100000)))))
	want(seq(100000))

	must(t, errors.Join(os.Chmod(dir+"/new/script", 0o750), os.Symlink("new/script", dir+"/link")))
	info, err := g.WriteFile(ctx, at("link"), strings.NewReader("second"))
	if err != nil || info.Path != dir+"/link" || info.LinkTarget != "new/script" || info.Mode != 0o750 || info.Size != 6 {
		t.Errorf("a write through a link gave %+v, %v", info, err)
	}
	want("second")

	errDisk := errors.New("disk failed")
	if _, err := g.WriteFile(ctx, at("link"), io.MultiReader(strings.NewReader(seq(300000)), iotest.ErrReader(errDisk))); !errors.Is(err, errDisk) {
		t.Fatalf("WriteFile = %v", err)
	}
	testkit.Eventually(t, func() error {
		if left, err := os.ReadDir(dir + "/new"); err != nil || len(left) != 1 {
			return errors.Join(err, errors.New("a partial file is left"))
		}
		return nil
	})
	want("second")
}

func TestNewFilesBelongToTheUser(t *testing.T) {
	testkit.NeedRoot(t)
	g, dir := startGuest(t), openDir(t)
	info, err := g.WriteFile(t.Context(), guestclient.Path{Name: dir + "/a/b", User: "agent:4242"}, strings.NewReader(""))
	if err != nil || info.Owner != "agent" || info.Group != "4242" {
		t.Errorf("got %+v, %v", info, err)
	}
	g.expect(g.start(sh("cd "+dir+" && stat -c %u . a a/b")), outcome{Stdout: "0\n1500\n1500\n"})
	wantRefusal(t, failure(g.StatFile(t.Context(), guestclient.Path{Name: "~/absent", User: "agent"})), guestclient.CodeNotFound, "/home/agent/absent")
}

func TestListingMovingAndRemoving(t *testing.T) {
	g, dir, ctx := startGuest(t), t.TempDir(), t.Context()
	must(t, g.bind(guestclient.Binding{Workdir: dir}))
	want := func(depth uint32, names ...string) {
		t.Helper()
		var got []string
		must(t, g.ListDirectory(ctx, at("."), depth, func(files []guestclient.FileInfo) error {
			for _, file := range files {
				got = append(got, strings.TrimPrefix(file.Path, dir+"/"))
			}
			return nil
		}))
		if !slices.Equal(got, names) {
			t.Errorf("listed %q, want %q", got, names)
		}
	}
	must(t, failure(g.MakeDirectory(ctx, at("a/b/c"))))
	must(t, errors.Join(os.Symlink(".", dir+"/loop"), os.Symlink("nowhere", dir+"/broken")))
	want(0, "a", "broken", "loop")
	want(2, "a", "a/b", "broken", "loop")

	must(t, failure(g.MoveFile(ctx, at("a/b"), "x/y")))
	for _, name := range []string{"a", "a", "loop", "broken"} {
		must(t, g.RemoveFile(ctx, at(name)))
	}
	want(9, "x", "x/y", "x/y/c")
}

func TestCallsOnFilesSayWhatIsWrong(t *testing.T) {
	g, dir, ctx := startGuest(t), t.TempDir(), t.Context()
	must(t, g.bind(guestclient.Binding{Workdir: dir}))
	must(t, syscall.Mkfifo(dir+"/pipe", 0o644))
	wantRefusal(t, g.ReadFile(ctx, at("pipe"), io.Discard), guestclient.CodeInvalid, `pipe": it is not a regular file`)
	wantRefusal(t, failure(g.WriteFile(ctx, at("pipe"), strings.NewReader("x"))), guestclient.CodeInvalid, "not a regular file")
	wantRefusal(t, g.ListDirectory(ctx, at("pipe"), 1, nil), guestclient.CodeInvalid, "not a directory")
	wantRefusal(t, failure(g.MakeDirectory(ctx, at("pipe"))), guestclient.CodeFailed, "not a directory")
	wantRefusal(t, failure(g.MakeDirectory(ctx, at("."))), guestclient.CodeExists, "exists")
	wantRefusal(t, failure(g.StatFile(ctx, at("pipe/below"))), guestclient.CodeNotFound, "no such file")
	wantRefusal(t, failure(g.StatFile(ctx, at(""))), guestclient.CodeInvalid, "without a path")
	wantRefusal(t, failure(g.StatFile(ctx, guestclient.Path{Name: ".", User: "ghost"})), guestclient.CodeInvalid, "ghost")
	wantRefusal(t, failure(g.MoveFile(ctx, at("absent"), "new/name")), guestclient.CodeNotFound, "absent")
	wantRefusal(t, failure(g.StatFile(ctx, at("new"))), guestclient.CodeNotFound, "new")
}
