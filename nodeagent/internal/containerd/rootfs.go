package containerd

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/archive"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/image"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// In an unpacked image.
const filesDir = "files"

// In a VM's state directory.
const (
	scratchFile = vm.ScratchDisk
	scratchDir  = vm.ScratchMount
	rootDir     = "root"
	initFile    = "init"
)

// Unpack implements vm.Runtime. The files keep their owners and modes, and are safe only because
// no user but root can enter the cache.
func (r *Runtime) Unpack(ctx context.Context, source *image.Image, dir string) error {
	tarball, writer := io.Pipe()
	flattened := make(chan struct{})
	go func() {
		defer close(flattened)
		writer.CloseWithError(source.Flatten(ctx, writer))
	}()
	err := extract(ctx, tarball, filepath.Join(dir, filesDir))
	tarball.CloseWithError(err)
	<-flattened
	return err
}

func extract(ctx context.Context, tarball io.Reader, dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	devices := map[string]bool{}
	harmless := func(header *tar.Header) (bool, error) {
		if header.Typeflag == tar.TypeChar || header.Typeflag == tar.TypeBlock || header.Typeflag == tar.TypeLink && devices[header.Linkname] {
			devices[header.Name] = true
			return false, nil
		}
		// These would be instructions to the host's overlay file system.
		maps.DeleteFunc(header.PAXRecords, func(key, _ string) bool { return strings.HasPrefix(key, "SCHILY.xattr.trusted.") })
		return true, nil
	}
	if _, err := archive.Apply(ctx, dir, tarball, archive.WithFilter(harmless)); err != nil {
		return err
	}
	// The source may yet fail after the last file.
	_, err := io.Copy(io.Discard, tarball)
	return err
}

// mountRoot lays a scratch disk over the image. Kata itself puts no limit on what a guest writes.
func (r *Runtime) mountRoot(ctx context.Context, machine vm.Machine) error {
	scratch, root := filepath.Join(machine.StateDir, scratchDir), filepath.Join(machine.StateDir, rootDir)
	disk := filepath.Join(machine.StateDir, scratchFile)
	if err := r.formatDisk(ctx, disk, machine.DiskMiB); err != nil {
		return err
	}
	if err := mountDisk(disk, scratch); err != nil {
		return fmt.Errorf("cannot mount the scratch disk: %w", err)
	}
	upper, work := filepath.Join(scratch, "upper"), filepath.Join(scratch, "work")
	// The mode of upper becomes that of the guest's root, so the umask must have no say.
	if err := errors.Join(os.Mkdir(upper, 0o755), os.Chmod(upper, 0o755), os.Mkdir(work, 0o700), os.Mkdir(root, 0o700)); err != nil {
		return err
	}
	flags := uintptr(unix.MS_NODEV)
	if r.kata != nil {
		// A guest's kernel honours the set-user-id bit by itself. A container needs the host to.
		flags |= unix.MS_NOSUID
	}
	escape := strings.NewReplacer(`\`, `\\`, ",", `\,`, ":", `\:`).Replace
	// Without redirect_dir, renaming one of the image's directories fails.
	layers := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,redirect_dir=on,index=off,metacopy=off",
		escape(filepath.Join(machine.ImageDir, filesDir)), escape(upper), escape(work))
	if err := unix.Mount("overlay", root, "overlay", flags, layers); err != nil {
		return fmt.Errorf("cannot mount the root file system: %w; it needs the module overlay", err)
	}
	return nil
}

// formatDisk makes a sparse, empty file system. It has no journal, as it is mounted only once.
func (r *Runtime) formatDisk(ctx context.Context, path string, sizeMiB int) error {
	if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, int64(sizeMiB)<<20)); err != nil {
		return fmt.Errorf("cannot make the scratch disk: %w", err)
	}
	output, err := exec.CommandContext(ctx, r.mkfs, "-q", "-F", "-b", "4096", "-i", "8192", "-I", "256", "-m", "0",
		"-O", "^has_journal,^resize_inode,sparse_super2", "-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0", path).CombinedOutput()
	if err != nil {
		return fmt.Errorf("cannot format the scratch disk: %w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}

// mountDisk uses a loop device that the kernel frees along with the mount, or with this process if
// it dies before mounting.
func mountDisk(disk, target string) error {
	if err := os.Mkdir(target, 0o700); err != nil {
		return err
	}
	loop, err := mount.SetupLoop(disk, mount.LoopParams{Autoclear: true})
	if err != nil {
		return fmt.Errorf("%w; it needs the module loop", err)
	}
	defer loop.Close()
	// This saves caching each block twice, on the file systems that allow it.
	_ = unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_SET_DIRECT_IO, 1)
	// Zeroing inode tables would only fill the sparse file. The error policy is spelled out, since
	// a full host disk shows as errors here, and one policy is to panic.
	const flags = unix.MS_NODEV | unix.MS_NOSUID | unix.MS_NOATIME
	return os.NewSyscallError("mount", unix.Mount(loop.Name(), target, "ext4", flags, "noinit_itable,errors=remount-ro"))
}

// copyInit gives a VM an init of its own, so that tenants share none of its pages and an upgrade
// changes nothing under a running guest.
func (r *Runtime) copyInit(machine vm.Machine) error {
	program, err := os.ReadFile(r.config.GuestBinary)
	if err != nil {
		return err
	}
	// A child forked now would hold the file open for writing, and make it busy.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return os.WriteFile(filepath.Join(machine.StateDir, initFile), program, 0o555)
}
