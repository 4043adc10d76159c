package artifact

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// guestFunc is a simulated guest.
type guestFunc func(ctx context.Context, path string, tar io.Writer) error

func (f guestFunc) Download(ctx context.Context, path string, tar io.Writer) error {
	return f(ctx, path, tar)
}

// holding has the same file at every path.
func holding(content string) guestFunc {
	return func(_ context.Context, path string, w io.Writer) error {
		_, err := io.WriteString(w, tarOf(entry{Header: tar.Header{Name: filepath.Base(path)}, content: content}))
		return err
	}
}

func sends(entries ...entry) guestFunc {
	return func(_ context.Context, _ string, w io.Writer) error {
		_, err := io.WriteString(w, tarOf(entries...))
		return err
	}
}

type entry struct {
	tar.Header
	content string
}

func tarOf(entries ...entry) string {
	var out strings.Builder
	w := tar.NewWriter(&out)
	for _, e := range entries {
		e.Size = int64(len(e.content))
		if err := w.WriteHeader(&e.Header); err != nil {
			panic(err)
		}
		_, _ = io.WriteString(w, e.content)
	}
	_ = w.Close()
	return out.String()
}

func assign(session, tenant string, paths ...string) *wire.Assignment {
	policy := &pb.ArtifactPolicy{Paths: paths, MaxSize: "1MiB", Keep: durationpb.New(time.Hour)}
	return &wire.Assignment{Session: session, Pool: &pb.Pool{Tenant: tenant, Artifacts: policy}}
}

func openExporter(t *testing.T, dir string, limits Limits) *Exporter {
	t.Helper()
	store, err := Open(dir, limits)
	must(t, err)
	return &Exporter{Store: store}
}

// wantOnDisk also checks that the store has counted exactly the bytes that are there.
func (s *Store) wantOnDisk(t *testing.T, sessions string) {
	t.Helper()
	var found []string
	var bytes int64
	must(t, filepath.WalkDir(s.dir, func(path string, d fs.DirEntry, err error) error {
		info, statErr := os.Stat(path)
		if err = cmp.Or(err, statErr); err == nil && d.IsDir() && path != s.dir {
			found = append(found, d.Name())
		} else if err == nil && !d.IsDir() && d.Name() != labelFile {
			bytes += info.Size()
		}
		return err
	}))
	if got := strings.Join(found, " "); got != sessions || bytes != s.bytes {
		t.Errorf("the disk has %q and %d bytes; want %q, and the store counts %d", got, bytes, sessions, s.bytes)
	}
}

func TestAFileAndADirectoryAreKeptUnderTheirDigests(t *testing.T) {
	root, dir := t.TempDir(), t.TempDir()
	must(t, os.Mkdir(root+"/out", 0o755))
	must(t, os.WriteFile(root+"/out/patch", []byte("+fix\n"), 0o644))
	dropped := false
	guest := guestFunc(func(_ context.Context, path string, tar io.Writer) error {
		if !dropped {
			dropped = true
			return io.ErrUnexpectedEOF
		}
		return archive.Pack(tar, root+path)
	})
	exports := openExporter(t, dir, DefaultLimits).Copy(t.Context(), assign("s-1", "a", "/out/patch", "/out"), guest)

	e := openExporter(t, dir, DefaultLimits)
	e.wantOnDisk(t, "s-1")
	for i, exported := range exports {
		content, err := os.ReadFile(filepath.Join(dir, "s-1", strings.Replace(exported.GetDigest(), ":", "-", 1)))
		must(t, err)
		if exported.GetDigest() != fmt.Sprintf("sha256:%x", sha256.Sum256(content)) || exported.GetSizeBytes() != uint64(len(content)) ||
			exported.GetDirectory() != (i == 1) || (string(content) == "+fix\n") != (i == 0) || exported.GetScan() != nil {
			t.Errorf("%v has content %.40q", exported, content)
		}
	}
	for _, name := range [][2]string{{"s-2", exports[0].GetDigest()}, {"s-1/../s-1", exports[0].GetDigest()}, {"s-1", labelFile}} {
		if _, err := e.open(name[0], name[1]); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("opening %q gave %v", name, err)
		}
	}

	must(t, e.Expire(time.Now().Add(time.Hour)))
	e.wantOnDisk(t, "s-1")
	must(t, e.Expire(time.Now().Add(time.Hour+scanTimeout)))
	e.wantOnDisk(t, "")
}

func TestAHostileGuestFillsNothingAndHangsNothing(t *testing.T) {
	endless := func(next func(i int) *tar.Header) guestFunc {
		return func(_ context.Context, _ string, w io.Writer) error {
			out := tar.NewWriter(w)
			err := out.WriteHeader(&tar.Header{Name: "out/"})
			for i := 0; err == nil; i++ {
				header := next(i)
				if err = out.WriteHeader(header); err == nil {
					_, err = out.Write(make([]byte, header.Size))
				}
			}
			return err
		}
	}
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	for _, test := range []struct {
		guest guestFunc
		want  string
	}{
		{holding(strings.Repeat("x", 1<<20+1)), "over 1MiB"},
		{endless(func(i int) *tar.Header { return &tar.Header{Name: fmt.Sprint("out/", i), Size: 100 << 10} }), "over 1MiB"},
		{endless(func(i int) *tar.Header { return &tar.Header{Name: fmt.Sprint("out/", i)} }), "over 1MiB"},
		{sends(entry{Header: tar.Header{Name: "out/"}}, entry{Header: tar.Header{Name: "out/../../label"}}), "malformed or unsafe"},
		{func(context.Context, string, io.Writer) error { return nil }, "malformed or unsafe"},
		{func(context.Context, string, io.Writer) error { return io.ErrClosedPipe }, "did not answer"},
		{func(context.Context, string, io.Writer) error {
			return &guestclient.Error{Code: guestclient.CodeFailed, Message: "its own words"}
		}, "could not read it"},
		{func(ctx context.Context, _ string, w io.Writer) error {
			_, _ = io.WriteString(w, tarOf(entry{Header: tar.Header{Name: "out"}, content: strings.Repeat("x", 1<<20)})[:1<<19])
			cancel(errors.New("time is up"))
			<-ctx.Done()
			return ctx.Err()
		}, "not copied: time is up"},
	} {
		e := openExporter(t, t.TempDir(), DefaultLimits)
		got := e.Copy(ctx, assign("s-1", "a", "/out"), test.guest)[0]
		if !strings.Contains(got.GetFailure(), test.want) || strings.Contains(got.GetFailure(), "own words") || got.GetDigest() != "" {
			t.Errorf("got %v, want %q", got, test.want)
		}
		e.wantOnDisk(t, "")
	}
}

func TestPathsShareOneSize(t *testing.T) {
	e := openExporter(t, t.TempDir(), DefaultLimits)
	exports := e.Copy(t.Context(), assign("s-1", "a", "/large", "/larger", "/absent", "/small"), guestFunc(func(ctx context.Context, path string, w io.Writer) error {
		if path == "/absent" {
			return &guestclient.Error{Code: guestclient.CodeNotFound}
		}
		return holding(strings.Repeat("x", map[string]int{"/large": 600 << 10, "/larger": 700 << 10, "/small": 5}[path]))(ctx, path, w)
	}))
	if exports[0].GetSizeBytes() != 600<<10 || exports[1].GetFailure() == "" || !exports[2].GetMissing() || exports[3].GetSizeBytes() != 5 {
		t.Errorf("got %v", exports)
	}
	e.wantOnDisk(t, "s-1")
}

func TestAFullStoreCostsTheTenantThatHasMost(t *testing.T) {
	e := openExporter(t, t.TempDir(), Limits{Bytes: 100, Sessions: 4})
	put := func(session string, bytes int) string {
		return e.Copy(t.Context(), assign(session, session[:1], "/out"), holding(strings.Repeat("x", bytes)))[0].GetFailure()
	}
	put("q1", 20)
	put("b1", 40)
	put("b2", 40)
	put("b3", 40)
	e.wantOnDisk(t, "b2 b3 q1")
	for _, session := range []string{"b4", "b5", "b6"} {
		put(session, 0)
	}
	e.wantOnDisk(t, "b4 b5 b6 q1")
}

func TestOpeningSweepsWhatACrashLeft(t *testing.T) {
	dir := t.TempDir()
	e := openExporter(t, dir, Limits{Bytes: 10, Sessions: 4})
	if got := e.Copy(t.Context(), assign("s-1", "a", "/out"), holding("eleven byte"))[0]; !strings.Contains(got.GetFailure(), "--artifact-store-size") {
		t.Errorf("what is larger than the store gave %v", got)
	}
	b, err := e.begin("s-2", "a")
	must(t, err)
	_, err = e.copyPath(t.Context(), b, holding("unlabelled"), "/out", 10)
	must(t, err)
	e.wantOnDisk(t, "s-2")
	openExporter(t, dir, DefaultLimits).wantOnDisk(t, "")
}
