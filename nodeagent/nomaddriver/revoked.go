package nomaddriver

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

// revokedMark is an empty file in the directory of a task that must not be restarted. There it outlives
// the plugin, and goes when the allocation does.
const revokedMark = "bulkhead-revoked"

// markRevoked does nothing for a task that is marked already, or whose directory Nomad has removed.
func markRevoked(task *plugpb.Task) error {
	alloc, err := os.OpenRoot(task.GetAllocDir())
	if err == nil {
		defer alloc.Close()
		var mark *os.File
		if mark, err = alloc.OpenFile(path.Join(task.GetName(), revokedMark), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			return mark.Close()
		}
	}
	if errors.Is(err, fs.ErrExist) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func checkNotRevoked(alloc *os.Root, task string) error {
	switch _, err := alloc.Lstat(path.Join(task, revokedMark)); {
	case err == nil:
		return errors.New("this task's last session was revoked, so the task is not restarted; its earlier events name the session")
	case !errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("cannot tell whether this task's last session was revoked: %w", err)
	}
	return nil
}
