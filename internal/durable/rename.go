package durable

import (
	"errors"
	"os"
)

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
	return errors.Join(syncParent(to), syncParent(from))
}
