package doctor

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

const (
	// Below minFreeMiB or minFreeInodes a node takes no work: the rest is for the records, logs and
	// scratch disks of the sessions that it has.
	minFreeMiB    = 256
	minFreeInodes = 1024
	// lowFreeMiB is about what one large image and a few scratch disks take.
	lowFreeMiB = 10 << 10
)

// dataDir judges the file system that the directory is on, or would be made on.
func (c Config) dataDir() Finding {
	dir, err := filepath.Abs(c.DataDir)
	if err != nil {
		return unchecked(err)
	}
	disk, err := host.ReadDisk(dir)
	for at := dir; errors.Is(err, os.ErrNotExist) && at != "/"; disk, err = host.ReadDisk(at) {
		at = filepath.Dir(at)
	}
	switch {
	case errors.Is(err, os.ErrPermission):
		return unchecked(err)
	case err != nil:
		return failf("cannot use the data directory %s: %v", dir, errors.Unwrap(err)).fix("repair its disk, or choose another --data-dir")
	}
	return judgeDisk(dir, disk)
}

// judgeDisk leaves the free amount out of a failure, so that a node's reason changes only with its state.
func judgeDisk(dir string, disk host.Disk) Finding {
	freeMiB := disk.FreeBytes >> 20
	switch {
	case disk.ReadOnly:
		return failf("the data directory %s is read-only", dir).fix("look for disk errors in dmesg, and mount it read-write")
	// A file system that states no total has no such limit.
	case disk.Bytes > 0 && freeMiB < minFreeMiB:
		return failf("the data directory %s has less than %d MiB free", dir, minFreeMiB).fix("free some space, or grow its disk")
	case disk.Inodes > 0 && disk.FreeInodes < minFreeInodes:
		return failf("the data directory %s has fewer than %d inodes free", dir, minFreeInodes).fix("remove some files, or grow its disk")
	case disk.InMemory:
		return warnf("%s is in memory, so what a guest writes counts against its memory limit, and a reboot loses the node's key", dir).
			fix("choose a --data-dir on a disk")
	case freeMiB < lowFreeMiB:
		return warnf("%s has only %d MiB free, and below %d MiB the node takes no work", dir, freeMiB, minFreeMiB).
			fix("keep %d GiB or more free for images and scratch disks", lowFreeMiB>>10)
	}
	return okf("%s is on a disk with %d GiB free", dir, freeMiB>>10)
}
