package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

// tenantDirs are the parts of a data directory that hold anything of a tenant's. The one with the
// claim goes last, so that an erasure that is cut short leaves the rest claimed.
var tenantDirs = []string{"images", "logs", auditDir, evidenceDir, "artifacts", "vms", "sessions"}

// nodeMarks are the names that tell a node's data directory from any other that has images or logs.
var nodeMarks = []string{"enrolment", "sessions", "vms", "microvm", "containerd"}

// Erase destroys the VMs of the node in dataDir, whose agent must not be running, and deletes its
// images, logs, evidence, artifacts, records, claim and enrolment. Other files stay. After a failure, call it again.
// It tells the servers nothing, and unlinks files without overwriting them.
func Erase(ctx context.Context, dataDir string, log zerolog.Logger) error {
	l, err := newLayout(dataDir)
	if err != nil {
		return err
	}
	left, err := l.leftovers()
	if err != nil {
		return err
	}
	if len(left) > 0 && !slices.ContainsFunc(nodeMarks, l.has) {
		return fmt.Errorf("cannot erase %s: it does not look like a node's data directory; check --data-dir, or delete %s in it by hand", l.data, strings.Join(left, ", "))
	}
	if err := DestroyVMs(ctx, dataDir, log); err != nil {
		return err
	}
	unlock, err := durable.LockDir(l.data)
	if err != nil {
		return err
	}
	defer unlock()
	if err := l.eraseTenantData(); err != nil {
		return err
	}
	return durable.Remove(l.enrolment())
}

func (l layout) has(name string) bool {
	_, err := os.Lstat(filepath.Join(l.data, name))
	return err == nil
}

// leftovers names the tenantDirs that are not empty.
func (l layout) leftovers() (names []string, err error) {
	for _, name := range tenantDirs {
		entries, err := os.ReadDir(filepath.Join(l.data, name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if len(entries) > 0 {
			names = append(names, name+"/")
		}
	}
	return names, nil
}

// checkErased keeps what one enrolment left from passing to the tenants of the next.
func (l layout) checkErased() error {
	left, err := l.leftovers()
	if len(left) > 0 {
		return fmt.Errorf("%s still holds %s of an earlier enrolment; erase it with `bulkhead node wipe --all --data-dir %[1]s`", l.data, strings.Join(left, ", "))
	}
	return err
}

func (l layout) eraseTenantData() error {
	for _, name := range tenantDirs {
		if err := emptyDir(filepath.Join(l.data, name)); err != nil {
			return fmt.Errorf("cannot erase the node: %w", err)
		}
		crashpoint.Reach("erase: " + name)
	}
	return nil
}

// emptyDir keeps the directory itself, which may be a mount point or a link to another disk.
func emptyDir(path string) error {
	dir, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	for _, name := range names {
		err = errors.Join(err, os.RemoveAll(filepath.Join(path, name)))
	}
	return errors.Join(err, dir.Sync())
}
