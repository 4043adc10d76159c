package archive

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode"

	"github.com/google/go-cmp/cmp"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func file(name string) tar.Header {
	return tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len("new"))}
}

func dir(name string) tar.Header { return tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755} }

func symlink(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
}

func hardLink(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target}
}

// build returns an archive in which every file holds "new".
func build(t testing.TB, entries ...tar.Header) *bytes.Buffer {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, entry := range entries {
		must(t, w.WriteHeader(&entry))
		if entry.Typeflag == tar.TypeReg {
			_, err := w.Write([]byte("new"))
			must(t, err)
		}
	}
	must(t, w.Close())
	return &archive
}

// describe maps each path in a tree to its mode, its time and content, or its target.
func describe(t testing.TB, root string) map[string]string {
	t.Helper()
	tree := make(map[string]string)
	must(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		text := fmt.Sprint(info.Mode(), " ", info.ModTime().Unix())
		if target, err := os.Readlink(path); err == nil {
			text = "-> " + target
		} else if info.Mode().IsRegular() {
			text += " " + read(t, path)
		}
		tree[strings.TrimPrefix(path, root)] = text
		return nil
	}))
	return tree
}

func read(t testing.TB, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}

func TestRoundTrip(t *testing.T) {
	src, dest := t.TempDir()+"/src", t.TempDir()
	must(t, os.MkdirAll(src+"/locked/empty", 0o750))
	for name, mode := range map[string]fs.FileMode{"run": 0o755, "locked/key": 0o400, strings.Repeat("é", 120): 0o644, "not utf-8 \xff": 0o600} {
		must(t, os.WriteFile(src+"/"+name, []byte(name), mode))
		must(t, os.Chtimes(src+"/"+name, time.Time{}, time.Unix(1e9, 9e8)))
	}
	must(t, os.Symlink("locked/key", src+"/relative"))
	must(t, os.Symlink("/no/such/file", src+"/dangling"))
	must(t, os.Chtimes(src+"/locked", time.Time{}, time.Unix(2e9, 0)))
	must(t, os.Chmod(src+"/locked", 0o500))
	t.Cleanup(func() { must(t, errors.Join(os.Chmod(src+"/locked", 0o700), os.Chmod(dest+"/src/locked", 0o700))) })
	must(t, syscall.Mkfifo(src+"/fifo", 0o600))
	want := describe(t, src)
	delete(want, "/fifo")

	var archive bytes.Buffer
	must(t, Pack(&archive, src+"/"))
	must(t, Unpack(&archive, dest, Options{Name: "src"}))
	if diff := cmp.Diff(want, describe(t, dest+"/src")); diff != "" {
		t.Fatalf("tree (-want +got):\n%s", diff)
	}
}

func TestPackFollowsOnlyTheLinkItIsGiven(t *testing.T) {
	src, dest := t.TempDir(), t.TempDir()
	must(t, os.WriteFile(src+"/real", []byte("content"), 0o644))
	must(t, os.Symlink("real", src+"/link"))
	var archive bytes.Buffer
	must(t, Pack(&archive, src+"/link"))
	must(t, Unpack(&archive, dest, Options{Name: "link"}))
	if got := read(t, dest+"/link"); got != "content" {
		t.Fatalf("got %q", got)
	}
	must(t, syscall.Mkfifo(src+"/fifo", 0o600))
	for _, path := range []string{src + "/absent", src + "/fifo", "/"} {
		if Pack(io.Discard, path) == nil {
			t.Errorf("packed %s", path)
		}
	}
}

func TestDestinationIsChosenAsCpDoes(t *testing.T) {
	single, tree := []tar.Header{file("f")}, []tar.Header{dir("d/"), file("d/f")}
	for _, test := range []struct {
		entries    []tar.Header
		dest, want string // No want is an error.
	}{
		{single, "dir", "dir/f"},
		{single, "link-to-dir", "dir/f"},
		{single, "absent", "absent"},
		{single, "old", "old"},
		{single, "absent/", ""},
		{single, "absent/f", ""},
		{single, "fifo", ""},
		{single, "link-to-old", ""},
		{tree, "dir", "dir/d/f"},
		{tree, "absent", "absent/f"},
		{tree, "absent/", "absent/f"},
		{tree, "old", ""},
		{[]tar.Header{file("./d/implied/f")}, "dir", "dir/d/implied/f"},
		{[]tar.Header{file("d/a/f"), hardLink("d/b/same", "d/a/f")}, "absent", "absent/b/same"},
		{[]tar.Header{{Typeflag: tar.TypeXGlobalHeader}, file("f")}, "dir", "dir/f"},
	} {
		base := t.TempDir() + "/"
		must(t, errors.Join(os.Mkdir(base+"dir", 0o755), os.WriteFile(base+"old", nil, 0o644), syscall.Mkfifo(base+"fifo", 0o600),
			os.Symlink("dir", base+"link-to-dir"), os.Symlink("old", base+"link-to-old")))
		err := Unpack(build(t, test.entries...), base+test.dest, Options{})
		if (err == nil) != (test.want != "") || err == nil && read(t, base+test.want) != "new" {
			t.Errorf("%s to %s: %v", test.entries[0].Name, test.dest, err)
		}
	}
}

func TestMergeKeepsWhatExists(t *testing.T) {
	dest := t.TempDir()
	must(t, errors.Join(os.Mkdir(dest+"/top", 0o700), os.WriteFile(dest+"/top/mine", []byte("old"), 0o600)))
	must(t, Unpack(build(t, dir("top"), file("top/f")), dest, Options{}))
	if got := describe(t, dest+"/top"); !strings.HasPrefix(got[""], "drwx------") || len(got) != 3 {
		t.Fatalf("got %v", got)
	}
}

// unpackBesideVictims unpacks "top" into a directory, and fails if anything else there or above changes.
func unpackBesideVictims(t *testing.T, archive func(base string) io.Reader) error {
	base := t.TempDir()
	must(t, os.MkdirAll(base+"/dest/top", 0o700))
	must(t, errors.Join(os.WriteFile(base+"/victim", []byte("old"), 0o600), os.WriteFile(base+"/dest/sibling", []byte("old"), 0o600)))
	must(t, errors.Join(os.Link(base+"/victim", base+"/dest/top/shared"), os.Symlink(base, base+"/dest/top/planted")))
	outside := func() map[string]string {
		return map[string]string{"victim": describe(t, base+"/victim")[""], "sibling": describe(t, base+"/dest/sibling")[""],
			"base": listing(t, base), "dest": listing(t, base+"/dest")}
	}
	before := outside()
	err := Unpack(archive(base), base+"/dest", Options{Name: "top", MaxBytes: 1 << 20, MaxEntries: 1000})
	if diff := cmp.Diff(before, outside()); diff != "" {
		t.Fatalf("changed outside the target:\n%s", diff)
	}
	if err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
		t.Fatalf("unsafe error %q", err)
	}
	return err
}

func listing(t *testing.T, dir string) string {
	entries, err := os.ReadDir(dir)
	must(t, err)
	info, err := os.Stat(dir)
	must(t, err)
	return fmt.Sprint(info.Mode(), entries)
}

func hostile(base string) map[string][]tar.Header {
	return map[string][]tar.Header{
		"empty":                    {},
		"dot-dot":                  {file("../victim")},
		"inner dot-dot":            {file("top/../sibling")},
		"absolute":                 {file(base + "/victim")},
		"dot":                      {dir("./")},
		"another name":             {file("sibling")},
		"second top-level entry":   {dir("top"), file("sibling")},
		"top-level symlink":        {symlink("top", base)},
		"top-level hard link":      {hardLink("top", "sibling")},
		"through absolute symlink": {symlink("top/s", base), file("top/s/victim")},
		"through relative symlink": {symlink("top/s", ".."), file("top/s/sibling")},
		"through existing symlink": {file("top/planted/victim")},
		"directory over a symlink": {symlink("top/s", base), dir("top/s")},
		"symlink over a directory": {dir("top/d"), symlink("top/d", base)},
		"hard link outside":        {hardLink("top/h", "../victim")},
		"hard link to a sibling":   {hardLink("top/h", "sibling")},
		"hard link by symlink":     {symlink("top/s", ".."), hardLink("top/h", "top/s/sibling")},
		"escape codes":             {file("top/\x1b[2J" + strings.Repeat("x", 300))},
		"too deep":                 {file("top" + strings.Repeat("/d", maxDepth))},
	}
}

func TestHostileArchivesAreRefused(t *testing.T) {
	for name := range hostile("") {
		t.Run(name, func(t *testing.T) {
			if unpackBesideVictims(t, func(base string) io.Reader { return build(t, hostile(base)[name]...) }) == nil {
				t.Fatal("it was accepted")
			}
		})
	}
}

func TestFileReplacesALinkAndNotItsTarget(t *testing.T) {
	must(t, unpackBesideVictims(t, func(base string) io.Reader {
		return build(t, symlink("top/s", base+"/victim"), file("top/s"), file("top/shared"))
	}))
}

func TestFirstEntryFixesTheNameIfNoneIsGiven(t *testing.T) {
	dest := t.TempDir()
	if err := Unpack(build(t, symlink("link", "/")), dest, Options{}); !errors.Is(err, ErrInvalid) {
		t.Fatalf("a top-level symlink: %v", err)
	}
	if err := Unpack(build(t, file("one"), file("two")), dest, Options{}); !errors.Is(err, ErrInvalid) || len(describe(t, dest)) != 2 {
		t.Fatalf("two top-level entries: %v", err)
	}
}

func TestSetIDBitsAndDevicesAreDropped(t *testing.T) {
	top, program, dest := dir("top"), file("top/program"), t.TempDir()
	top.Mode, program.Mode = 0o3755, 0o6755
	device := tar.Header{Typeflag: tar.TypeChar, Name: "top/null", Devmajor: 1, Devminor: 3}
	must(t, Unpack(build(t, top, program, device, tar.Header{Typeflag: tar.TypeFifo, Name: "top/fifo"}), dest, Options{}))
	want := map[string]string{"": "drwxr-xr-x 0", "/program": "-rwxr-xr-x 0 new"}
	if diff := cmp.Diff(want, describe(t, dest+"/top")); diff != "" {
		t.Fatalf("tree (-want +got):\n%s", diff)
	}
}

func TestTruncationIsDetectedAndDestroysNothing(t *testing.T) {
	whole, dest := build(t, dir("top"), file("top/f")).Bytes(), t.TempDir()
	must(t, errors.Join(os.Mkdir(dest+"/top", 0o755), os.WriteFile(dest+"/top/f", []byte("old"), 0o644)))
	for cut := range whole {
		want := "old"
		if cut >= bytes.Index(whole, []byte("new"))+len("new") {
			want = "new"
		}
		err := Unpack(bytes.NewReader(whole[:cut]), dest, Options{})
		if !errors.Is(err, ErrInvalid) || read(t, dest+"/top/f") != want {
			t.Fatalf("cut at %d: the file holds %q: %v", cut, read(t, dest+"/top/f"), err)
		}
	}
	if tree := describe(t, dest+"/top"); len(tree) != 2 {
		t.Fatalf("temporary files are left: %v", tree)
	}
}

func TestLimits(t *testing.T) {
	for o, want := range map[Options]error{{MaxBytes: 6, MaxEntries: 4}: nil, {MaxBytes: 5}: ErrLimit, {MaxEntries: 3}: ErrLimit} {
		err := Unpack(build(t, dir("top"), file("top/a"), file("top/implied/b")), t.TempDir(), o)
		if !errors.Is(err, want) {
			t.Errorf("%+v: got %v, want %v", o, err, want)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	for _, entries := range hostile("../..") {
		f.Add(build(f, entries...).Bytes())
	}
	f.Fuzz(func(t *testing.T, archive []byte) {
		_ = unpackBesideVictims(t, func(string) io.Reader { return bytes.NewReader(archive) })
	})
}
