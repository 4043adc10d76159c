package vm

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// RemoveTree is os.RemoveAll for a directory that may have mounts in it. They are detached first,
// so that nothing is deleted through them.
func RemoveTree(dir string) error {
	resolved, err := filepath.EvalSymlinks(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return os.RemoveAll(dir)
	} else if err != nil {
		return err
	}
	if resolved, err = filepath.Abs(resolved); err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(resolved))
	if err != nil {
		return err
	}
	for _, mount := range slices.Backward(mounts) {
		// EINVAL means that it has gone with another.
		err := unix.Unmount(mount.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, fs.ErrNotExist) {
			return &fs.PathError{Op: "umount", Path: mount.Mountpoint, Err: err}
		}
	}
	// This also drops the copies of the mounts that other mount namespaces have inherited.
	return os.RemoveAll(dir)
}
