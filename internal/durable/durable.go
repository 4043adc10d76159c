// Package durable changes files so that a crash leaves the old state or the new one, and keeps a
// second process out of a data directory.
//
// A crash can leave a temporary file beside its target. Its name starts with a dot, so code that
// lists a directory should skip such names.
package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// WriteFile creates or replaces a file. Once it returns, the content survives a power loss.
// The file gets exactly perm, whatever the umask.
func WriteFile(path string, data []byte, perm os.FileMode) error {
	if err := publish(path, data, perm, os.Rename); err != nil {
		return fmt.Errorf("cannot write %s: %w", path, err)
	}
	return nil
}

// CreateFile is like [WriteFile], but fails with [fs.ErrExist] rather than replace a file.
func CreateFile(path string, data []byte, perm os.FileMode) error {
	if err := publish(path, data, perm, renameNoReplace); err != nil {
		return fmt.Errorf("cannot create %s: %w", path, err)
	}
	return nil
}

// Remove deletes a file or an empty directory for good. One that is already gone is no error.
func Remove(path string) error {
	err := os.Remove(path)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		// Sync even if it was gone: an earlier call may have died between its two steps.
		err = SyncParent(path)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("cannot remove %s: %w", path, err)
	}
	return nil
}

func publish(path string, data []byte, perm os.FileMode, rename func(from, to string) error) error {
	temp, err := os.CreateTemp(filepath.Dir(path), ".tmp-*")
	if err != nil {
		return err
	}
	err = errors.Join(fill(temp, data, perm), temp.Close())
	if err == nil {
		err = rename(temp.Name(), path)
	}
	if err != nil {
		_ = os.Remove(temp.Name())
		return err
	}
	return SyncParent(path)
}

func fill(file *os.File, data []byte, perm os.FileMode) error {
	if _, err := file.Write(data); err != nil {
		return err
	}
	if err := file.Chmod(perm); err != nil {
		return err
	}
	return file.Sync()
}

func renameNoReplace(from, to string) error {
	err := os.Link(from, to)
	if errors.Is(err, fs.ErrExist) {
		return fs.ErrExist
	}
	if err != nil {
		return err
	}
	return os.Remove(from)
}

// SyncParent makes the name of a new file or directory survive a power loss.
func SyncParent(path string) error {
	dir, err := os.Open(filepath.Dir(filepath.Clean(path)))
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

// Rename moves a file or a directory. Once it returns, the move survives a power loss, and so do the
// names inside a directory that was moved.
func Rename(from, to string) error {
	moved, err := os.Open(from)
	if err != nil {
		return err
	}
	if err := errors.Join(moved.Sync(), moved.Close()); err != nil {
		return err
	}
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return errors.Join(SyncParent(to), SyncParent(from))
}
