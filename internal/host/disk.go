package host

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

// A Disk is a file system. One that states no total, as ramfs does for bytes and btrfs for inodes, has zero there.
type Disk struct {
	// FreeBytes leaves out what is kept for root.
	Bytes, FreeBytes   uint64
	Inodes, FreeInodes uint64
	ReadOnly, InMemory bool
}

// ReadDisk returns the file system that path is on.
func ReadDisk(path string) (Disk, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return Disk{}, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	return diskOf(stat), nil
}

func diskOf(stat unix.Statfs_t) Disk {
	return Disk{
		Bytes: stat.Blocks * uint64(stat.Bsize), FreeBytes: stat.Bavail * uint64(stat.Bsize),
		Inodes: stat.Files, FreeInodes: stat.Ffree,
		ReadOnly: stat.Flags&unix.ST_RDONLY != 0, InMemory: stat.Type == unix.TMPFS_MAGIC || stat.Type == unix.RAMFS_MAGIC,
	}
}
