package containerd

import (
	"cmp"
	"debug/buildinfo"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	defaultKataDir = "/opt/kata"
	kataShimName   = "containerd-shim-kata-v2"
)

// Kata is one of Kata's two shims, and the configuration file that it is to use.
type Kata struct {
	Shim, Config string
	Rust         bool // runtime-rs, not the Go shim
}

// FindKata finds the installation in dir, or if that is empty in $KATA_DIR or else /opt/kata. Of two
// shims it takes runtime-rs, since the Go one is deprecated. If there is none, the error wraps fs.ErrNotExist.
func FindKata(dir string) (Kata, error) {
	dir, err := filepath.Abs(cmp.Or(dir, os.Getenv("KATA_DIR"), defaultKataDir))
	if err != nil {
		return Kata{}, fmt.Errorf("cannot find Kata: %w", err)
	}
	for _, k := range []Kata{
		{Shim: filepath.Join(dir, "runtime-rs", "bin", kataShimName), Rust: true},
		{Shim: filepath.Join(dir, "bin", kataShimName)},
	} {
		if exists(k.Shim) {
			k.Config = defaultKataConfig(dir, k.Rust)
			return k, nil
		}
	}
	return Kata{}, fmt.Errorf("cannot find Kata's shim in %s: %w; install Kata there, or set KATA_DIR", dir, fs.ErrNotExist)
}

// ResolveKata completes a choice of shim and configuration file, either of which may be empty.
func ResolveKata(shim, config string) (Kata, error) {
	for _, path := range []string{shim, config} {
		if path != "" && !filepath.IsAbs(path) {
			return Kata{}, fmt.Errorf("cannot use %s for Kata: give an absolute path", path)
		}
	}
	if shim == "" {
		k, err := FindKata("")
		k.Config = cmp.Or(config, k.Config)
		return k, err
	}
	target, err := filepath.EvalSymlinks(shim)
	if err != nil {
		return Kata{}, fmt.Errorf("cannot find Kata's shim: %w", err)
	}
	// The two shims have the same name.
	_, err = buildinfo.ReadFile(target)
	rust := err != nil
	dir := filepath.Dir(filepath.Dir(target))
	if filepath.Base(dir) == "runtime-rs" {
		dir = filepath.Dir(dir)
	}
	return Kata{Shim: shim, Config: cmp.Or(config, defaultKataConfig(dir, rust)), Rust: rust}, nil
}

// defaultKataConfig prefers the operator's file for the system's installation, as Kata does.
func defaultKataConfig(dir string, rust bool) string {
	subdir, packaged := "", "configuration-qemu.toml"
	if rust {
		subdir, packaged = "runtime-rs", "configuration-qemu-runtime-rs.toml"
	}
	if own := filepath.Join("/etc/kata-containers", subdir, "configuration.toml"); dir == defaultKataDir && exists(own) {
		return own
	}
	return filepath.Join(dir, "share/defaults/kata-containers", subdir, packaged)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
