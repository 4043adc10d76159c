package containerd

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func tarball(t *testing.T, headers ...tar.Header) *bytes.Buffer {
	t.Helper()
	var buffer bytes.Buffer
	w := tar.NewWriter(&buffer)
	for _, header := range headers {
		if err := w.WriteHeader(&header); err != nil {
			t.Fatal(err)
		}
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	return &buffer
}

func TestExtractKeepsOwnersAndDropsWhatTheHostWouldObey(t *testing.T) {
	testkit.NeedRoot(t)
	dir := filepath.Join(t.TempDir(), "files")
	err := extract(t.Context(), tarball(t,
		tar.Header{Name: "sudo", Typeflag: tar.TypeReg, Mode: 0o4755, Uid: 7},
		tar.Header{Name: "null", Typeflag: tar.TypeChar, Devmajor: 1, Devminor: 3},
		tar.Header{Name: "null-again", Typeflag: tar.TypeLink, Linkname: "null"},
		tar.Header{Name: "dir/", Typeflag: tar.TypeDir, Mode: 0o755, PAXRecords: map[string]string{"SCHILY.xattr.trusted.overlay.opaque": "y"}},
	), dir)
	if err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(dir + "/sudo"); err != nil || info.Mode() != os.ModeSetuid|0o755 || info.Sys().(*syscall.Stat_t).Uid != 7 {
		t.Errorf("sudo is %+v (%v)", info, err)
	}
	if devices, _ := filepath.Glob(dir + "/null*"); len(devices) > 0 {
		t.Errorf("devices were made: %v", devices)
	}
	if _, err := unix.Getxattr(dir+"/dir", "trusted.overlay.opaque", nil); err != unix.ENODATA {
		t.Errorf("reading the overlay's attribute gave %v, want that there is none", err)
	}
}

func TestExtractStaysInItsDirectory(t *testing.T) {
	testkit.NeedRoot(t)
	for name, entries := range map[string]func(outside string) []tar.Header{
		"dots": func(string) []tar.Header { return []tar.Header{{Name: "../outside/file", Typeflag: tar.TypeReg}} },
		"symlink": func(outside string) []tar.Header {
			return []tar.Header{{Name: "link", Typeflag: tar.TypeSymlink, Linkname: outside}, {Name: "link/file", Typeflag: tar.TypeReg}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			base := t.TempDir()
			outside := filepath.Join(base, "outside")
			if err := os.Mkdir(outside, 0o700); err != nil {
				t.Fatal(err)
			}
			err := extract(t.Context(), tarball(t, entries(outside)...), filepath.Join(base, "files"))
			if written, _ := os.ReadDir(outside); len(written) > 0 {
				t.Errorf("extract wrote %v outside its directory, and returned %v", written, err)
			}
		})
	}
}
