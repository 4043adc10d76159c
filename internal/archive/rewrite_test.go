package archive

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

var top = Options{Name: "top", MaxBytes: 1 << 20, MaxEntries: 100}

func TestRewriteKeepsOnlyWhatAnArchiveHolds(t *testing.T) {
	var content bytes.Buffer
	if isDir, err := Rewrite(&content, build(t, file("top")), top); isDir || err != nil || content.String() != "new" {
		t.Errorf("a lone file gave %q, %v, %v", &content, isDir, err)
	}

	marked := file("top/./f")
	marked.Mode, marked.Uname, marked.PAXRecords = 0o4644, "hidden", map[string]string{"comment": "hidden"}
	hostile := build(t, dir("top"), marked, symlink("top/s", "f"))
	hostile.WriteString("hidden")
	content.Reset()
	isDir, err := Rewrite(&content, hostile, top)
	must(t, err)
	if !isDir || !bytes.Equal(content.Bytes(), build(t, dir("top/"), file("top/f"), symlink("top/s", "f")).Bytes()) {
		t.Errorf("a directory gave %q", bytes.ReplaceAll(content.Bytes(), []byte{0}, nil))
	}
}

func TestRewriteRefusesHostileArchives(t *testing.T) {
	cases := hostile("/base")
	cases["a device"] = []tar.Header{{Typeflag: tar.TypeChar, Name: "top/null"}}
	for name, entries := range cases {
		attempts := [][]tar.Header{entries}
		// Under a directory, a long name is merely odd.
		if name != "empty" && name != "escape codes" {
			attempts = append(attempts, slices.Concat([]tar.Header{dir("top")}, entries))
		}
		for _, entries := range attempts {
			if _, err := Rewrite(io.Discard, build(t, entries...), top); !errors.Is(err, ErrInvalid) && !errors.Is(err, ErrLimit) {
				t.Errorf("%s: got %v", name, err)
			}
		}
	}
	for _, whole := range [][]byte{build(t, file("top")).Bytes(), build(t, dir("top"), file("top/f")).Bytes()} {
		for cut := 0; cut < len(whole); cut += 256 {
			if _, err := Rewrite(io.Discard, bytes.NewReader(whole[:cut]), top); err == nil {
				t.Errorf("the first %d of %d bytes passed for an archive", cut, len(whole))
			}
		}
	}
}

func FuzzRewrite(f *testing.F) {
	f.Add(build(f, dir("top"), dir("top/d"), file("top/d/f"), symlink("top/s", "..")).Bytes())
	f.Add(build(f, dir("top"), symlink("top/s", ".."), file("top/s/f")).Bytes())
	f.Fuzz(func(t *testing.T, hostile []byte) {
		var once, twice bytes.Buffer
		if isDir, err := Rewrite(&once, bytes.NewReader(hostile), top); err != nil || !isDir {
			return
		}
		if _, err := Rewrite(&twice, bytes.NewReader(once.Bytes()), top); err != nil || !bytes.Equal(once.Bytes(), twice.Bytes()) {
			t.Errorf("a second rewrite differs from the first: %v", err)
		}
		base := t.TempDir()
		_ = Unpack(&once, filepath.Join(base, "target"), top) // A name may be too long for this file system.
		if beside, _ := os.ReadDir(base); len(beside) != 1 {
			t.Errorf("it unpacks to %v", beside)
		}
	})
}
