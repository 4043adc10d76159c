package boot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm/bootspec"
)

const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

type mount struct {
	source, target, kind string
	flags                uintptr
	options              string
}

var (
	devMount = mount{"devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=755"}
	sysMount = mount{"sysfs", "/sys", "sysfs", inert, ""}
)

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := ensureDir(m.target); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, m.flags, m.options); err != nil {
			return fmt.Errorf("%s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// mountPreferring adds an option, unless the kernel is too old to know it.
func mountPreferring(m mount, option string) error {
	preferred := m
	preferred.options += "," + option
	if err := mountAll(preferred); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return mountAll(m)
}

// ensureDir makes path a directory, whatever the image has there.
func ensureDir(path string) error {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil
	}
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return os.Mkdir(path, 0o755)
}

// switchRoot makes the root an overlay of the scratch disk on the read-only image.
func switchRoot() error {
	if err := mountAll(devMount, sysMount); err != nil {
		return err
	}
	image, imageErr := findDisk(bootspec.RootDisk)
	scratch, scratchErr := findDisk(bootspec.ScratchDisk)
	if err := errors.Join(imageErr, scratchErr); err != nil {
		return err
	}
	if err := mountAll(mount{image, "/image", "ext4", unix.MS_RDONLY, ""}); err != nil {
		return err
	}
	// Zeroing inode tables would only fill the sparse file on the host. Since Linux 5.13 there is a prefetch, which may come during a start.
	if err := mountPreferring(mount{scratch, "/scratch", "ext4", unix.MS_NOATIME, "noinit_itable"}, "no_prefetch_block_bitmaps"); err != nil {
		return err
	}
	if err := errors.Join(ensureDir("/scratch/upper"), ensureDir("/scratch/work")); err != nil {
		return err
	}
	// Without redirect_dir, renaming one of the image's directories fails.
	const layers = "lowerdir=/image,upperdir=/scratch/upper,workdir=/scratch/work,redirect_dir=on"
	if err := mountAll(mount{"overlay", "/overlay", "overlay", 0, layers}); err != nil {
		return err
	}
	if err := os.Chdir("/overlay"); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	return errors.Join(unix.Chroot("."), os.Chdir("/"))
}

func findDisk(serial string) (string, error) {
	disks, err := os.ReadDir("/sys/block")
	if err != nil {
		return "", err
	}
	for _, disk := range disks {
		found, err := os.ReadFile(filepath.Join("/sys/block", disk.Name(), "serial"))
		if err == nil && strings.TrimSpace(string(found)) == serial {
			return "/dev/" + disk.Name(), nil
		}
	}
	return "", fmt.Errorf("the %s disk is missing", serial)
}

func mountSystem() error {
	if err := mountAll(
		mount{"proc", "/proc", "proc", inert, ""},
		sysMount,
		devMount,
		mount{"devpts", "/dev/pts", "devpts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
		mount{"shm", "/dev/shm", "tmpfs", unix.MS_NOSUID | unix.MS_NODEV, "mode=1777"},
	); err != nil {
		return err
	}
	return errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("/proc/self/fd/0", "/dev/stdin"),
		os.Symlink("/proc/self/fd/1", "/dev/stdout"),
		os.Symlink("/proc/self/fd/2", "/dev/stderr"),
		makeTmp(),
	)
}

func makeTmp() error { return errors.Join(ensureDir("/tmp"), os.Chmod("/tmp", os.ModeSticky|0o777)) }
