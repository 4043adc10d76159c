package containerdtest

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// Kata is an installed shim, with its packaged configuration and our drop-ins.
type Kata struct {
	Name         string // "go" or "runtime-rs"
	Shim, Config string
}

// Katas returns the shims in $KATA_DIR, which only the lab sets. The installation is not changed.
func Katas(t testing.TB) (found []Kata) {
	t.Helper()
	dir := os.Getenv("KATA_DIR")
	if dir == "" {
		return nil
	}
	for _, k := range []Kata{
		{"go", "bin", "configuration-qemu.toml"},
		{"runtime-rs", "runtime-rs/bin", "runtime-rs/configuration-qemu-runtime-rs.toml"},
	} {
		shim := filepath.Join(dir, k.Shim, "containerd-shim-kata-v2")
		if _, err := os.Stat(shim); err != nil {
			continue
		}
		packaged, err := os.ReadFile(filepath.Join(dir, "share/defaults/kata-containers", k.Config))
		check(t, err)
		own := t.TempDir()
		config := filepath.Join(own, "configuration.toml")
		check(t, os.WriteFile(config, packaged, 0o600))
		check(t, os.CopyFS(filepath.Join(own, "config.d"), os.DirFS(testkit.RepoPath(t, "deploy", "kata", k.Name))))
		found = append(found, Kata{Name: k.Name, Shim: shim, Config: config})
	}
	if len(found) == 0 {
		t.Fatalf("KATA_DIR is %s, which has no shim", dir)
	}
	check(t, provideSyslog())
	return found
}

// provideSyslog stands in for a missing syslog daemon, without which the Go shim does not start.
var provideSyslog = sync.OnceValue(func() error {
	const path = "/dev/log"
	if conn, err := net.Dial("unixgram", path); err == nil {
		return conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path) // An earlier test binary left it.
	}
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path})
	if err == nil {
		go io.Copy(io.Discard, conn) //nolint:errcheck // it ends with the process
	}
	return err
})
