package scheduler

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func putFiles(dir string, files map[string]string) (err error) {
	for name, content := range files {
		path := filepath.Join(dir, name)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600))
	}
	return err
}

func wantFiles(t *testing.T, dir string, want map[string]string) {
	t.Helper()
	got := map[string]string{}
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			var content []byte
			content, err = os.ReadFile(filepath.Join(dir, path))
			got[path] = string(content)
		}
		return err
	})
	if err != nil || !maps.Equal(got, want) {
		t.Errorf("the directory holds %v (%v), want %v", got, err, want)
	}
}

// Each case is what a crash leaves between two renames.
func TestCommittedRecoveryIsFinishedFromAnyStep(t *testing.T) {
	const committed, aside = committedPrefix + "x/", asidePrefix + "x/"
	for _, crashed := range []map[string]string{
		{committed + "log": "new", committed + "snapshots/2": "new", "log": "old", "snapshots/1": "old"},
		{committed + "log": "new", committed + "snapshots/2": "new", aside + "log": "old", "snapshots/1": "old"},
		{"log": "new", committed + "snapshots/2": "new", aside + "log": "old", "snapshots/1": "old"},
		{"log": "new", committed + "snapshots/2": "new", aside + "log": "old", aside + "snapshots/1": "old"},
		{"log": "new", "snapshots/2": "new", aside + "log": "old", aside + "snapshots/1": "old"},
	} {
		dir := t.TempDir()
		if err := errors.Join(putFiles(dir, crashed), os.MkdirAll(filepath.Join(dir, committed), 0o700), finishRecovery(dir)); err != nil {
			t.Fatal(err)
		}
		wantFiles(t, dir, map[string]string{"log": "new", "snapshots/2": "new", aside + "log": "old", aside + "snapshots/1": "old"})
	}
}

func TestUncommittedRecoveryCountsForNothing(t *testing.T) {
	dir, crashed := t.TempDir(), map[string]string{"log": "old", draftDir + "/log": "half"}
	if err := errors.Join(putFiles(dir, crashed), finishRecovery(dir)); err != nil {
		t.Fatal(err)
	}
	wantFiles(t, dir, crashed)

	err := replaceFiles(dir, "x", func(draft string) error {
		return errors.Join(putFiles(draft, map[string]string{"log": "new"}), syscall.ENOSPC)
	})
	if !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("got %v", err)
	}
	wantFiles(t, dir, map[string]string{"log": "old"})
}

func TestRootRecoversForTheDirectorysOwner(t *testing.T) {
	testkit.NeedRoot(t)
	const owner = 12345
	dir := t.TempDir()
	fill := func(draft string) error { return putFiles(draft, map[string]string{"snapshots/1": "new"}) }
	if err := errors.Join(os.Chown(dir, owner, owner), replaceFiles(dir, "x", fill)); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"snapshots", "snapshots/1"} {
		if info, err := os.Stat(filepath.Join(dir, name)); err != nil || info.Sys().(*syscall.Stat_t).Uid != owner {
			t.Errorf("%s is not the owner's (%v)", name, err)
		}
	}
}
