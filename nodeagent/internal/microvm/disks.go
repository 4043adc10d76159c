package microvm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/image"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

const (
	rootDiskFile    = "root.ext4"
	scratchDiskFile = vm.ScratchDisk
)

// Unpack implements vm.Runtime. The image's files go straight into a disk image: the host neither
// extracts nor mounts anything of a tenant's.
func (r *Runtime) Unpack(ctx context.Context, source *image.Image, dir string) error {
	disk, err := os.OpenFile(filepath.Join(dir, rootDiskFile), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o400)
	if err != nil {
		return err
	}
	tarball, writer := io.Pipe()
	flattened := make(chan struct{})
	go func() {
		defer close(flattened)
		writer.CloseWithError(source.Flatten(ctx, writer))
	}()
	if err = convert(tarball, disk); err == nil {
		// A layer may fail verification after the last file has been read.
		_, err = io.Copy(io.Discard, tarball)
	}
	tarball.CloseWithError(err)
	<-flattened
	return errors.Join(err, disk.Close())
}

func convert(tarball io.Reader, disk *os.File) (err error) {
	// The converter panics on some odd input, and one tenant's image must not end the node agent.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("cannot make a file system of it: %v", cause)
		}
	}()
	return tar2ext4.ConvertTarToExt4(tarball, disk, tar2ext4.MaximumDiskSize(image.MaxBytes))
}

type scratchDisk struct {
	*os.File
	direct bool // bypasses the host's page cache, which not every file system allows
}

// makeScratchDisk makes a sparse, empty file system. It has no journal, as it never outlives a boot.
func (r *Runtime) makeScratchDisk(ctx context.Context, path string, sizeMiB int) (scratchDisk, error) {
	if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, int64(sizeMiB)<<20)); err != nil {
		return scratchDisk{}, fmt.Errorf("cannot make the scratch disk: %w", err)
	}
	output, err := exec.CommandContext(ctx, r.mkfs, "-q", "-F", "-b", "4096", "-i", "8192", "-I", "256", "-m", "0",
		"-O", "^has_journal,^resize_inode,sparse_super2", "-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0", path).CombinedOutput()
	if ctx.Err() != nil {
		return scratchDisk{}, context.Cause(ctx)
	} else if err != nil {
		return scratchDisk{}, fmt.Errorf("cannot format the scratch disk: %w: %s", err, bytes.TrimSpace(output))
	}
	file, err := os.OpenFile(path, os.O_RDWR|unix.O_DIRECT, 0)
	if errors.Is(err, unix.EINVAL) {
		file, err = os.OpenFile(path, os.O_RDWR, 0)
		return scratchDisk{File: file}, err
	}
	return scratchDisk{File: file, direct: true}, err
}
