package scheduler

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

// A recovery replaces several files as one. It writes them in draftDir, which counts for nothing.
// Renaming that is what commits it: from then on, whoever next locks the data directory moves them in.
const (
	draftDir        = ".recovery-draft"
	committedPrefix = ".recovery-committed-"
	// asidePrefix names the directory that keeps the files that were replaced.
	asidePrefix = "before-recovery-"
)

// replaceFiles lets fill write new files for dir, which the caller has locked. The label must be new to dir.
func replaceFiles(dir, label string, fill func(draft string) error) error {
	draft := filepath.Join(dir, draftDir)
	if err := os.RemoveAll(draft); err != nil {
		return err
	}
	if err := os.Mkdir(draft, 0o700); err != nil {
		return err
	}
	err := fill(draft)
	if err == nil {
		err = giveToOwner(dir, draft)
	}
	if err != nil {
		return errors.Join(err, os.RemoveAll(draft))
	}
	if err := durable.Rename(draft, filepath.Join(dir, committedPrefix+label)); err != nil {
		return err
	}
	return finishRecovery(dir)
}

// giveToOwner lets root recover a server that runs as another user.
func giveToOwner(dir, draft string) error {
	info, err := os.Stat(dir)
	if err != nil || os.Geteuid() != 0 {
		return err
	}
	owner := info.Sys().(*syscall.Stat_t)
	// That user could swap a path for a link while root is at work, so nothing outside dir is reached.
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return fs.WalkDir(root.FS(), filepath.Base(draft), func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return root.Lchown(path, int(owner.Uid), int(owner.Gid))
	})
}

// finishRecovery moves in the files of a recovery that was committed, if there is one. It can be
// interrupted at any step, and called again.
func finishRecovery(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if label, ok := strings.CutPrefix(entry.Name(), committedPrefix); ok {
			if err := moveIn(dir, filepath.Join(dir, entry.Name()), filepath.Join(dir, asidePrefix+label)); err != nil {
				return fmt.Errorf("cannot finish the recovery in %s: %w; once that is put right, `bulkhead server run` finishes it", dir, err)
			}
		}
	}
	return nil
}

func moveIn(dir, committed, aside string) error {
	entries, err := os.ReadDir(committed)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		// While the new file waits, one of its name can only be the old.
		target := filepath.Join(dir, entry.Name())
		if _, err := os.Lstat(target); !errors.Is(err, fs.ErrNotExist) {
			if err := os.MkdirAll(aside, 0o700); err != nil {
				return err
			}
			if err := durable.Rename(target, filepath.Join(aside, entry.Name())); err != nil {
				return err
			}
		}
		if err := durable.Rename(filepath.Join(committed, entry.Name()), target); err != nil {
			return err
		}
	}
	return durable.Remove(committed)
}
