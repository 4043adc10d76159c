package nodeagent

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func dirWith(t *testing.T, files ...string) layout {
	t.Helper()
	l := layout{data: t.TempDir()}
	for _, file := range files {
		path := filepath.Join(l.data, file)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, nil, 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return l
}

func TestAnyLeftoverKeepsADirectoryFromJoining(t *testing.T) {
	for file, refused := range map[string]bool{"sessions/claim": true, "images/1/disk": true, "logs/s-1/0": true, "enrolment": false, "join.token": false} {
		if err := dirWith(t, file).checkErased(); (err != nil) != refused {
			t.Errorf("with %s: got %v, want a refusal: %v", file, err, refused)
		}
	}
}

func TestEraseTakesOnlyWhatIsAStoppedNodes(t *testing.T) {
	testkit.NeedRoot(t)
	stranger := dirWith(t, "images/cat.png", "logs/access.log")
	if err := Erase(t.Context(), stranger.data, zerolog.Nop()); err == nil || !strings.Contains(err.Error(), "check --data-dir") || !stranger.has("images/cat.png") {
		t.Errorf("erasing a directory that is no node's gave %v", err)
	}

	node, otherDisk := dirWith(t, "enrolment", "sessions/claim", "logs/s-1/0", "join.token"), dirWith(t, "1/disk")
	unlock, err := durable.LockDir(node.data)
	if err := errors.Join(err, os.Symlink(otherDisk.data, filepath.Join(node.data, "images"))); err != nil {
		t.Fatal(err)
	}
	if err := Erase(t.Context(), node.data, zerolog.Nop()); !errors.Is(err, durable.ErrLocked) || !node.has("logs/s-1/0") {
		t.Errorf("erasing under a running agent gave %v", err)
	}
	unlock()
	for range 2 {
		if err := errors.Join(Erase(t.Context(), node.data, zerolog.Nop()), node.checkErased()); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := os.Stat(node.enrolment()); !errors.Is(err, fs.ErrNotExist) || otherDisk.has("1") || !node.has("join.token") {
		t.Error("the enrolment or a linked image is left, or the operator's own file is gone")
	}
}
