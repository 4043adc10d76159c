package testkit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

// Samples holds a stored format to its promise. It calls check on a private copy of testdata/NAME.vN, for
// each version up to the present one, and on what write makes of an empty directory now.
//
// Under `make samples` it first stores the present version's, if there is none. It never replaces one.
func Samples(t *testing.T, name string, version int, write, check func(t *testing.T, dir string)) {
	t.Helper()
	stored := func(version int) string { return filepath.Join("testdata", fmt.Sprintf("%s.v%d", name, version)) }
	fresh := t.TempDir()
	if write(t, fresh); t.Failed() {
		return
	}
	if _, err := os.Stat(stored(version)); errors.Is(err, fs.ErrNotExist) && os.Getenv("BULKHEAD_SAMPLES") != "" {
		if err := os.CopyFS(stored(version), os.DirFS(fresh)); err != nil {
			t.Fatal(err)
		}
	}
	t.Run("fresh", func(t *testing.T) { check(t, fresh) })
	for v := 1; v <= version; v++ {
		t.Run(fmt.Sprint("v", v), func(t *testing.T) {
			dir := t.TempDir()
			if err := copyPrivately(dir, os.DirFS(stored(v))); err != nil {
				t.Fatalf("cannot copy %s: %v; for a new version, run `make samples`", stored(v), err)
			}
			check(t, dir)
		})
	}
}

// copyPrivately gives files the mode that the daemons do, which git does not keep.
func copyPrivately(dir string, from fs.FS) error {
	if err := os.CopyFS(dir, from); err != nil {
		return err
	}
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return os.Chmod(path, 0o600)
	})
}

// MarkThrowaway says in a sample's directory that its keys are no secret.
func MarkThrowaway(t testing.TB, dir string) {
	t.Helper()
	const note = "A test made the keys, tokens and secrets in this sample. They are public, and protect nothing.\n"
	if err := os.WriteFile(filepath.Join(dir, "THROWAWAY"), []byte(note), 0o600); err != nil {
		t.Fatal(err)
	}
}
