package vm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
)

const (
	// helperThreads is how many threads a VM may have on the host besides one per vCPU.
	helperThreads = 256
	// pageTableRatio is the guest memory that one unit of host page tables maps without huge pages:
	// 512 for the VMM's own tables, halved for the hypervisor's copy.
	pageTableRatio = 256
)

// An id names files and cgroups.
var validID = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$`)

// Config describes one node's share of a host.
type Config struct {
	Name     string // unique per node; names the cgroup tree
	StateDir string // on disk: images and scratch disks
	RunDir   string // under /run: network namespaces and sockets
	Runtime  Runtime
	Log      zerolog.Logger

	// Reaper, if set, cleans up after a runtime that the node may have used before, or that Wipe is not given.
	Reaper Reaper

	// ImageCacheBytes bounds the unpacked images together. Zero means defaultImageCacheBytes.
	ImageCacheBytes int64
	// RegistryAuthDir holds each tenant's registry credentials as TENANT.json, and those of tenants
	// without a file as _default.json. If it is empty, all use the node's Docker credentials.
	RegistryAuthDir string
}

// Spec describes one VM.
type Spec struct {
	ID                        string // random, never used twice
	Image                     *Image
	VCPUs, MemoryMiB, DiskMiB int
	CPUs, NUMANodes           []int
}

// A Host makes, finds and destroys the VMs of one node. It is safe for concurrent use.
type Host struct {
	config Config
	tree   *cgroup.Tree
	images *imageCache

	mu   sync.Mutex
	open map[string]*VM // created or adopted, and not yet closed
}

// NewHost prepares the node's directories and cgroup tree. It leaves existing VMs alone.
func NewHost(config Config) (*Host, error) {
	if config.Runtime == nil {
		return nil, errors.New("cannot run VMs: no runtime given")
	}
	h, err := openHost(config)
	if err != nil {
		return nil, err
	}
	h.images, err = newImageCache(h.config, h.imagesInUse)
	if err != nil {
		return nil, errors.Join(err, h.Close())
	}
	if disk, _ := host.ReadDisk(config.StateDir); disk.InMemory {
		config.Log.Warn().Str("dir", config.StateDir).
			Msg("the state directory is in memory, so what a guest writes counts against its memory limit; move it to a disk")
	}
	return h, nil
}

func openHost(config Config) (*Host, error) {
	if config.Name == "" || config.StateDir == "" || config.RunDir == "" {
		return nil, errors.New("cannot run VMs: a name, a state directory and a run directory are required")
	}
	var err error
	if config.StateDir, err = filepath.Abs(config.StateDir); err != nil {
		return nil, fmt.Errorf("cannot find the state directory: %w", err)
	}
	tree, err := cgroup.Open(config.Name)
	if err != nil {
		return nil, err
	}
	return &Host{config: config, tree: tree, open: map[string]*VM{}}, nil
}

func (h *Host) stateDir(id string) string { return filepath.Join(h.config.StateDir, "vms", id) }
func (h *Host) runDir(id string) string   { return filepath.Join(h.config.RunDir, "vms", id) }
func (h *Host) netns(id string) string    { return filepath.Join(h.runDir(id), "netns") }

// imageLink tells later processes which cached image a VM uses.
func (h *Host) imageLink(id string) string { return filepath.Join(h.stateDir(id), "image") }

// Unpack returns an image ready to boot. Tenants never share an unpacked image, since a shared page
// cache is a timing channel and the image may be private. Pass the result to Create promptly:
// an image that no VM uses may be evicted.
func (h *Host) Unpack(ctx context.Context, tenant, reference string) (*Image, error) {
	return h.images.get(ctx, tenant, reference)
}

// imagesInUse returns the cache directories that VMs boot from or are about to.
func (h *Host) imagesInUse() (map[string]bool, error) {
	used := map[string]bool{}
	h.mu.Lock()
	for _, v := range h.open {
		if v.spec.Image != nil {
			used[v.spec.Image.dir] = true
		}
	}
	h.mu.Unlock()
	ids, err := dirNames(h.stateDir(""))
	for _, id := range ids {
		if dir, err := os.Readlink(h.imageLink(id)); err == nil {
			used[dir] = true
		}
	}
	return used, err
}

// Create makes only the VM's cgroup, with its limits set. The VM can be frozen from here on.
func (h *Host) Create(spec Spec) (*VM, error) {
	if err := checkID(spec.ID); err != nil {
		return nil, err
	}
	if spec.Image == nil || len(spec.CPUs) == 0 || min(spec.VCPUs, spec.MemoryMiB, spec.DiskMiB) < 1 {
		return nil, fmt.Errorf("cannot create VM %s: it needs an image, host CPUs, vCPUs, memory and a disk", spec.ID)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, err := os.Lstat(h.stateDir(spec.ID)); err == nil || h.open[spec.ID] != nil {
		return nil, fmt.Errorf("cannot create VM %s: it already exists", spec.ID)
	}
	group, err := h.tree.Create(spec.ID, h.limits(spec))
	if err != nil {
		return nil, err
	}
	crashpoint.Reach("create: cgroup")
	v := newVM(h, spec, group)
	h.open[spec.ID] = v
	return v, nil
}

func (h *Host) limits(spec Spec) cgroup.Limits {
	guest := int64(spec.MemoryMiB) << 20
	return cgroup.Limits{
		CPUs:        spec.CPUs,
		NUMANodes:   spec.NUMANodes,
		MemoryBytes: guest + int64(spec.MemoryMiB/pageTableRatio+h.config.Runtime.OverheadMiB())<<20,
		Pids:        int64(spec.VCPUs + helperThreads),
	}
}

// Adopt takes over a VM that an earlier process booted. It neither thaws the VM nor talks to its
// guest. The error is ErrGone if no VMM is there.
func (h *Host) Adopt(spec Spec) (*VM, error) {
	if err := checkID(spec.ID); err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.open[spec.ID] != nil {
		return nil, fmt.Errorf("cannot adopt VM %s: it is already open", spec.ID)
	}
	v := newVM(h, spec, h.tree.Group(spec.ID))
	if err := v.adopt(); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot adopt VM %s: %w", spec.ID, err), v.release())
	}
	h.open[spec.ID] = v
	return v, nil
}

// List returns, sorted, every id that has anything left on the host.
func (h *Host) List() ([]string, error) {
	groups, groupErr := h.tree.List()
	onDisk, diskErr := dirNames(h.stateDir(""))
	running, runErr := dirNames(h.runDir(""))
	if err := errors.Join(groupErr, diskErr, runErr); err != nil {
		return nil, fmt.Errorf("cannot list VMs: %w", err)
	}
	ids := slices.DeleteFunc(slices.Concat(groups, onDisk, running), func(id string) bool { return checkID(id) != nil })
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// Destroy removes every trace of a VM, in whatever state it is, and cancels a Boot in progress.
// A frozen workload does not run again. After an error, List still names the VM; call it again.
func (h *Host) Destroy(ctx context.Context, id string) error {
	if err := checkID(id); err != nil {
		return err
	}
	if err := h.destroy(ctx, id); err != nil {
		return fmt.Errorf("cannot destroy VM %s: %w", id, err)
	}
	return nil
}

func (h *Host) destroy(ctx context.Context, id string) error {
	h.mu.Lock()
	v := h.open[id]
	h.mu.Unlock()
	group := h.tree.Group(id)
	if v != nil {
		v.cancel(errDestroyed)
		// The workload ends now, however long a boot takes to notice. Destroy below reports failures.
		_ = group.Kill()
		_ = v.release()
	}
	if err := group.Destroy(ctx); err != nil {
		return err
	}
	crashpoint.Reach("destroy: cgroup")
	if v != nil {
		v.finish(errDestroyed)
		h.forget(v)
	}
	for _, reaper := range []Reaper{h.config.Runtime, h.config.Reaper} {
		if reaper == nil {
			continue
		}
		if err := reaper.Reap(ctx, id); err != nil {
			return err
		}
	}
	crashpoint.Reach("destroy: runtime")
	if err := gate.Destroy(h.netns(id)); err != nil {
		return err
	}
	crashpoint.Reach("destroy: gate")
	return errors.Join(RemoveTree(h.runDir(id)), RemoveTree(h.stateDir(id)))
}

// Close releases the handles on all VMs and leaves them running. If there are none, it also
// removes the cgroup tree and the run directory.
func (h *Host) Close() error {
	h.mu.Lock()
	open := make([]*VM, 0, len(h.open))
	for _, v := range h.open {
		open = append(open, v)
	}
	h.mu.Unlock()
	var errs []error
	for _, v := range open {
		errs = append(errs, v.Close())
	}
	ids, err := h.List()
	if err == nil && len(ids) == 0 {
		err = errors.Join(h.tree.Remove(), removeIfEmpty(h.runDir("")), removeIfEmpty(h.config.RunDir))
	}
	return errors.Join(append(errs, err)...)
}

// Wipe destroys every VM of a node, then its cgroup tree and run directory. Unpacked images stay.
// The configuration needs no Runtime, but a Reaper if the VMs may be containerd's.
func Wipe(ctx context.Context, config Config) error {
	h, err := openHost(config)
	if err != nil {
		return err
	}
	ids, err := h.List()
	errs := []error{err}
	for _, id := range ids {
		errs = append(errs, h.Destroy(ctx, id))
	}
	return errors.Join(append(errs, h.Close())...)
}

// CutEgress breaks a VM's open connections to its destinations. It needs no Host, and no help from the process that has one.
func CutEgress(config Config, id string) error { return gate.Cut((&Host{config: config}).netns(id)) }

func (h *Host) forget(v *VM) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.open[v.ID()] == v {
		delete(h.open, v.ID())
	}
}

func checkID(id string) error {
	if !validID.MatchString(id) {
		return fmt.Errorf("cannot use %q as a VM id: it must match %s", id, validID)
	}
	return nil
}

// dirNames lists a directory that need not exist.
func dirNames(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, nil
}

func removeIfEmpty(dir string) error {
	if err := os.Remove(dir); err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTEMPTY) {
		return err
	}
	return nil
}
