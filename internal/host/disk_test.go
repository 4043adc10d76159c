package host

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestADiskIsWhatStatfsSays(t *testing.T) {
	for want, stat := range map[Disk]unix.Statfs_t{
		{Bytes: 40 << 10, FreeBytes: 8 << 10, Inodes: 7, FreeInodes: 5}: {Bsize: 4 << 10, Blocks: 10, Bfree: 3, Bavail: 2, Files: 7, Ffree: 5},

		{ReadOnly: true}:                 {Type: unix.EXT4_SUPER_MAGIC, Flags: unix.ST_RDONLY},
		{InMemory: true}:                 {Type: unix.RAMFS_MAGIC},
		{InMemory: true, ReadOnly: true}: {Type: unix.TMPFS_MAGIC, Flags: unix.ST_RDONLY},
	} {
		if got := diskOf(stat); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}
