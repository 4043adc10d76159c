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
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// tenantDirs are the parts of a data directory that hold anything of a tenant's. The one with the
// claim goes last, so that an erasure that is cut short leaves the rest claimed.
var tenantDirs = []string{"images", "logs", auditDir, evidenceDir, "artifacts", "vms", "sessions"}

// nodeMarks are the names that tell a node's data directory from any other that has images or logs.
var nodeMarks = []string{"enrolment", "sessions", "vms", "microvm", "containerd"}

var errReleased = errors.New("the node was released")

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

// releaseWatch is a lease.Holder that also listens for the order to erase the node.
type releaseWatch struct {
	lease.Holder
	released context.CancelCauseFunc
}

func (w releaseWatch) Apply(update *wire.FollowResponse) {
	w.Holder.Apply(update)
	if update.GetReleased() {
		w.released(errReleased)
	}
}

// holdLease is lease.Run that also ends, with errReleased, when the servers release the node.
func holdLease(ctx context.Context, config lease.Config) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	config.Holder = releaseWatch{config.Holder, cancel}
	err := lease.Run(ctx, config)
	if errors.Is(context.Cause(ctx), errReleased) {
		return errReleased
	}
	return err
}

// manageUntilReleased erases the node only once nothing is left running that could write to it.
func (a *agent) manageUntilReleased(ctx context.Context, machines *vm.Host) error {
	if !a.enrolment.GetReleased() {
		if err := a.manage(ctx, machines); !errors.Is(err, errReleased) {
			return err
		}
	}
	a.Log.Info().Msg("this node was released; erasing it")
	if err := a.release(ctx, machines); err != nil {
		return fmt.Errorf("%w; start the agent again to finish the release", err)
	}
	partition := wire.DecodePartition(a.enrolment.GetPartition())
	a.Log.Warn().Msgf("this node is released and erased; to join again, start the agent with a token from `bulkhead node token --partition %s`", partition)
	return nil
}

// release can be repeated from any point. The enrolment goes last, since confirming needs its key.
func (a *agent) release(ctx context.Context, machines *vm.Host) error {
	ids, err := machines.List()
	for _, id := range ids {
		err = errors.Join(err, machines.Destroy(ctx, id))
	}
	if err != nil {
		return err
	}
	a.enrolment.Released = true
	// A full disk must not stand in the way of emptying it. Until the node confirms, the servers repeat the order.
	_ = record.Save(a.layout.enrolment(), a.enrolment)
	if err := a.layout.eraseTenantData(); err != nil {
		return err
	}
	if err := record.Save(a.layout.enrolment(), a.enrolment); err != nil {
		return err
	}
	if err := a.confirmErasure(ctx); err != nil {
		return err
	}
	crashpoint.Reach("erase: confirmed")
	return durable.Remove(a.layout.enrolment())
}

func (a *agent) confirmErasure(ctx context.Context) error {
	var expired error
	err := a.retry(ctx, "confirm the erasure", func(ctx context.Context) error {
		_, err := a.servers.ConfirmErasure(ctx, &wire.ConfirmErasureRequest{})
		if expired = a.uplink.CheckExpired(err); expired != nil {
			return nil
		}
		return err
	})
	if lease.Revoked(err) { // The servers are done with this node, as they are after a confirmation whose answer was lost.
		return nil
	}
	return errors.Join(err, expired)
}
