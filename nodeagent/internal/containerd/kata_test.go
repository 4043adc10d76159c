package containerd_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/containerd"
)

// These have the values that matter here as Kata's releases have them.
const (
	stockGo = `
hypervisor.qemu = {image = "/guest.img", shared_fs = "virtio-fs", enable_annotations = ["kernel_params"]}
runtime = {sandbox_cgroup_only = false, static_sandbox_resource_mgmt = false}`
	stockRust = `
hypervisor.qemu = {image = "/guest.img", shared_fs = "virtio-fs", vm_rootfs_driver = "virtio-pmem", enable_annotations = ["default_vcpus", "default_memory"]}
runtime = {hypervisor_name = "qemu", sandbox_cgroup_only = true, static_sandbox_resource_mgmt = true}`
)

func write(t *testing.T, path, text string) string {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o700))
	check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func stockKata(t *testing.T, rust bool) containerd.Kata {
	t.Helper()
	text := map[bool]string{false: stockGo, true: stockRust}[rust]
	return containerd.Kata{Config: write(t, filepath.Join(t.TempDir(), "configuration.toml"), text), Rust: rust}
}

func dropIns(k containerd.Kata) string { return filepath.Join(filepath.Dir(k.Config), "config.d") }

func deployedKata(t *testing.T, rust bool) containerd.Kata {
	t.Helper()
	k, ours := stockKata(t, rust), map[bool]string{false: "go", true: "runtime-rs"}[rust]
	check(t, os.CopyFS(dropIns(k), os.DirFS(testkit.RepoPath(t, "deploy", "kata", ours))))
	return k
}

func wantComplaints(t *testing.T, k containerd.Kata, parts ...string) {
	t.Helper()
	errs := containerd.CheckKataConfig(k)
	if len(errs) != len(parts) {
		t.Fatalf("got the complaints %q, want ones with %q", errs, parts)
	}
	for i, part := range parts {
		wantError(t, errs[i], part)
	}
}

func TestOurDropInsMendKatasDefaults(t *testing.T) {
	wantComplaints(t, stockKata(t, false), "enable_annotations", "static_sandbox_resource_mgmt = true", "sandbox_cgroup_only = true", "disable_image_nvdimm = true")
	wantComplaints(t, stockKata(t, true), "vm_rootfs_driver", "health_check_request_timeout_ms")
	wantComplaints(t, deployedKata(t, false))
	wantComplaints(t, deployedKata(t, true))
}

func TestCheckKataConfigNamesTheSettingInALaterDropIn(t *testing.T) {
	for _, c := range []struct {
		rust          bool
		dropIn, names string
	}{
		{false, `factory.enable_template = true`, "enable_template = false under [factory]"},
		{false, `factory.vm_cache_number = 2`, "vm_cache_number = 0"},
		{false, `hypervisor.clh.path = "/clh"`, "not for QEMU"},
		{false, `hypervisor.qemu.enable_annotations = ["default_vcpus"]`, "enable_annotations"},
		{false, `hypervisor.qemu.default_maxvcpus = 2`, "default_maxvcpus = 0"},
		{false, `hypervisor.qemu.default_maxmemory = 4096`, "default_maxmemory = 0"},
		{false, `hypervisor.qemu.enable_hugepages = true`, "enable_hugepages"},
		{false, `hypervisor.qemu.enable_guest_swap = true`, "enable_guest_swap"},
		{false, `hypervisor.qemu.guest_memory_dump_path = "/var/crash"`, "guest_memory_dump_path"},
		{false, `hypervisor.qemu.shared_fs = "none"`, "shared_fs"},
		{false, `hypervisor.qemu.virtio_fs_cache_size = 1024`, "virtio_fs_cache_size"},
		{false, `hypervisor.qemu.rootless = true`, "rootless"},
		{false, `runtime.sandbox_bind_mounts = ["/srv"]`, "sandbox_bind_mounts"},
		{false, `runtime.hypervisor_name = "qemu"`, "each have their own"},
		{false, `not TOML`, "90-local.toml"},
		{true, `hypervisor.qemu.virtio_fs_extra_args = ["--sandbox", "none"]`, "virtio_fs_extra_args"},
		{true, `hypervisor.qemu.factory.enable_template = true`, "under [hypervisor.qemu.factory]"},
		{true, `agent.kata.health_check_request_timeout_ms = 90000`, "paused"},
		{true, `runtime.hypervisor_name = "dragonball"`, "not for QEMU"},
	} {
		t.Run(c.names, func(t *testing.T) {
			k := deployedKata(t, c.rust)
			write(t, filepath.Join(dropIns(k), "90-local.toml"), c.dropIn)
			wantComplaints(t, k, c.names)
		})
	}
}

func TestDropInsAreBesideTheTargetOfASymlink(t *testing.T) {
	k := deployedKata(t, true)
	link := filepath.Join(t.TempDir(), "configuration.toml")
	check(t, os.Symlink(k.Config, link))
	k.Config = link
	wantComplaints(t, k)
}

func TestFindKataPrefersRuntimeRS(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("KATA_DIR", dir)
	if _, err := containerd.FindKata(""); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("FindKata in an empty directory: %v", err)
	}
	defaults := dir + "/share/defaults/kata-containers"
	for _, want := range []containerd.Kata{
		{Shim: dir + "/bin/containerd-shim-kata-v2", Config: defaults + "/configuration-qemu.toml"},
		{Shim: dir + "/runtime-rs/bin/containerd-shim-kata-v2", Config: defaults + "/runtime-rs/configuration-qemu-runtime-rs.toml", Rust: true},
	} {
		write(t, want.Shim, "")
		if got, err := containerd.FindKata(""); got != want || err != nil {
			t.Errorf("FindKata = %+v, %v; want %+v", got, err, want)
		}
	}
}

func TestNewRefusesBadConfigurations(t *testing.T) {
	// The test binary passes for the Go shim, which is told apart by its language.
	self, err := os.Executable()
	check(t, err)
	good := containerd.Config{
		Address: filepath.Join(t.TempDir(), "absent.sock"), Handler: "kata", Shim: self, KataConfig: deployedKata(t, false).Config,
		GuestBinary: self, Name: "node-1", StateDir: t.TempDir(),
	}
	_, err = containerd.New(t.Context(), good)
	check(t, err)
	for want, spoil := range map[string]func(*containerd.Config){
		"sandbox_cgroup_only":    func(c *containerd.Config) { c.KataConfig = stockKata(t, false).Config },
		"each have their own":    func(c *containerd.Config) { c.KataConfig = deployedKata(t, true).Config },
		"give an absolute path":  func(c *containerd.Config) { c.Shim = "shim" },
		"use kata or runc":       func(c *containerd.Config) { c.Handler = "crun" },
		"only for Kata":          func(c *containerd.Config) { c.Handler = "runc" },
		"namespace":              func(c *containerd.Config) { c.Name = "a/b" },
		"install bulkhead-guest": func(c *containerd.Config) { c.GuestBinary += "-absent" },
	} {
		config := good
		spoil(&config)
		_, err := containerd.New(t.Context(), config)
		wantError(t, err, want)
	}
}
