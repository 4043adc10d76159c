package microvm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm/bootspec"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// Package vm tests whole VMs. The tests here cover what comes before one.

var binDir string

func TestMain(m *testing.M) {
	var err error
	if binDir, err = os.MkdirTemp("", "bulkhead-microvm-test-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(binDir) //nolint:errcheck // the tests are over
	m.Run()
}

var buildGuest = sync.OnceValues(func() (string, error) { return testkit.BuildStatic(binDir, "bulkhead-guest") })

func testConfig(t *testing.T) Config {
	t.Helper()
	if runtime.GOARCH != "amd64" {
		testkit.Missing(t, "an amd64 host")
	}
	testkit.NeedCommand(t, "qemu-system-x86_64")
	assets := testkit.RepoPath(t, "lib", "bulkhead")
	if _, err := os.Stat(filepath.Join(assets, "kernel")); err != nil {
		testkit.Missing(t, "the guest kernel; run `make setup`")
	}
	guest, err := buildGuest()
	check(t, err)
	return Config{AssetDir: assets, GuestBinary: guest, StateDir: t.TempDir(), Accel: accelTCG}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want one with %q", err, part)
	}
}

func TestNewNamesTheFix(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*testing.T, *Config)
		want  string
	}{
		"no QEMU":       {func(t *testing.T, _ *Config) { t.Setenv("PATH", t.TempDir()) }, "qemu-system-x86_64 is missing; run `make setup`"},
		"no kernel":     {func(t *testing.T, c *Config) { c.AssetDir = t.TempDir() }, "run `make setup`"},
		"no guest":      {func(_ *testing.T, c *Config) { c.GuestBinary += "-not" }, "run `make setup`"},
		"dynamic guest": {func(_ *testing.T, c *Config) { c.GuestBinary = "/bin/ls" }, "CGO_ENABLED=0"},
		"odd accel":     {func(_ *testing.T, c *Config) { c.Accel = "hvf" }, "use auto, kvm or tcg"},
		"assets by environment": {func(t *testing.T, c *Config) {
			c.AssetDir = ""
			t.Setenv("BULKHEAD_ASSETS", "/no/such/assets")
		}, "/no/such/assets/kernel/image"},
	} {
		t.Run(name, func(t *testing.T) {
			config := testConfig(t)
			c.spoil(t, &config)
			_, err := New(t.Context(), config)
			wantError(t, err, c.want)
		})
	}
}

func TestInitramfsIsCachedByContent(t *testing.T) {
	config := testConfig(t)
	build := func(guest string) os.FileInfo {
		file, err := openInitramfs(config.StateDir, guest, filepath.Join(config.AssetDir, "kernel", "modules"))
		check(t, err)
		t.Cleanup(func() { check(t, file.Close()) })
		info, err := file.Stat()
		check(t, err)
		return info
	}
	first := build(config.GuestBinary)
	if !os.SameFile(first, build(config.GuestBinary)) {
		t.Error("the same content was written twice")
	}
	guest, err := os.ReadFile(config.GuestBinary)
	check(t, err)
	upgraded := filepath.Join(t.TempDir(), "guest")
	check(t, os.WriteFile(upgraded, append(guest, 0), 0o600))
	second := build(upgraded)
	if left, _ := os.ReadDir(config.StateDir); second.Name() == first.Name() || len(left) != 1 {
		t.Errorf("after an upgrade from %s the cache holds %v", first.Name(), left)
	}
}

func TestLoadOrder(t *testing.T) {
	modules := map[string]module{}
	for name, depends := range map[string][]string{"blk": {"virtio"}, "virtio": {"ring"}, "ring": nil} {
		modules[name] = module{name: name, depends: depends}
	}
	order, err := loadOrder(modules)
	check(t, err)
	if !slices.EqualFunc(order, []string{"ring", "virtio", "blk"}, func(m module, name string) bool { return m.name == name }) {
		t.Errorf("got order %v", order)
	}
	delete(modules, "ring")
	_, err = loadOrder(modules)
	wantError(t, err, "blk, virtio")
}

func TestProbe(t *testing.T) {
	testkit.NeedRoot(t)
	r, err := New(t.Context(), testConfig(t))
	check(t, err)
	check(t, r.probe(t.Context(), r.accel, 3*time.Minute))

	// A machine whose CPU is never started stands in for a KVM that spins.
	name := fmt.Sprintf("bulkhead-stuck-%d", os.Getpid())
	stuck := r.accel
	stuck.qemuArgs = append(slices.Clone(stuck.qemuArgs), "-S", "-name", name)
	wantError(t, r.probe(t.Context(), stuck, 500*time.Millisecond), "did not finish within")
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if command, _ := os.ReadFile(path); strings.Contains(string(command), name) {
			t.Errorf("the probe is still running: %s", path)
		}
	}
	if _, err := os.Stat(filepath.Join(r.dir, "probe")); err == nil {
		t.Error("the probe left its directory")
	}

	broken := r.accel
	broken.qemuArgs = []string{"-accel", "nonesuch"}
	wantError(t, r.probe(t.Context(), broken, 3*time.Minute), "invalid accelerator nonesuch")
}

func TestProbeIsRememberedUntilReboot(t *testing.T) {
	r := &Runtime{dir: t.TempDir()}
	spins := func() error { return errors.New("it spins") }
	works := func() error { return nil }

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, r.rememberedProbe(cancelled, false, works), "canceled")
	wantError(t, r.rememberedProbe(t.Context(), false, spins), "it spins")
	wantError(t, r.rememberedProbe(t.Context(), false, works), "to probe again")
	check(t, r.rememberedProbe(t.Context(), true, works))
	check(t, r.rememberedProbe(t.Context(), false, spins))

	check(t, os.WriteFile(filepath.Join(r.dir, verdictFile), []byte(`{"format":1,"boot_id":"earlier"}`), 0o600))
	wantError(t, r.rememberedProbe(t.Context(), false, spins), "it spins")
}

func TestNothingFallsBackSilently(t *testing.T) {
	var log strings.Builder
	config := testConfig(t)
	config.Log = zerolog.New(&log)
	r := &Runtime{dir: t.TempDir(), log: config.Log}
	missing := filepath.Join(t.TempDir(), "kvm")
	_, err := r.chooseAccelerator(t.Context(), accelKVM, missing)
	wantError(t, err, "KVM is required but unusable")
	accel, err := r.chooseAccelerator(t.Context(), accelAuto, missing)
	check(t, err)
	if accel.isolation != vm.Emulated || !strings.Contains(log.String(), "KVM is unusable") {
		t.Errorf("auto chose %s and logged %q", accel.isolation, &log)
	}

	_, err = New(t.Context(), config)
	check(t, err)
	if !strings.Contains(log.String(), "not a security boundary") {
		t.Errorf("emulation was logged as %q", &log)
	}
}

func TestKVMIsReachedByGroup(t *testing.T) {
	testkit.NeedRoot(t)
	device := filepath.Join(t.TempDir(), "kvm")
	check(t, os.WriteFile(device, nil, 0o600))
	for _, c := range []struct {
		mode   os.FileMode
		gid    int
		groups string
	}{{0o666, 104, "--clear-groups"}, {0o660, 104, "--groups=104"}, {0o660, 0, ""}, {0o600, 104, ""}} {
		check(t, errors.Join(os.Chmod(device, c.mode), os.Chown(device, 0, c.gid)))
		if accel, err := hardware(device); accel.groups != c.groups || (err == nil) != (c.groups != "") {
			t.Errorf("mode %o, group %d: got %q, %v; want %q", c.mode, c.gid, accel.groups, err, c.groups)
		}
	}
}

func TestQEMUNeverRunsUnconfined(t *testing.T) {
	testkit.NeedRoot(t)
	r, err := New(t.Context(), testConfig(t))
	check(t, err)
	var proc string
	qemu := r.command(r.accel, 1, minMemoryMiB, bootspec.ServeArg)
	qemu.add("-S") // Were it started, it would never exit.
	_, err = r.launch(qemu, launchOptions{
		runDir:       t.TempDir(),
		maxFileBytes: maxStderrBytes,
		confine: func(pid int) error {
			proc = fmt.Sprintf("/proc/%d", pid)
			return errors.New("no such cgroup")
		},
	})
	wantError(t, err, "no such cgroup")
	testkit.Eventually(t, func() error {
		if _, err := os.Stat(proc); err == nil {
			return fmt.Errorf("%s is still there", proc)
		}
		return nil
	})
}

func TestOutputIsBounded(t *testing.T) {
	var c console
	for i := range 10_000 {
		c.keep(fmt.Appendf(nil, "line %d\n", i))
	}
	if tail := string(c.tail()); len(tail) != consoleBytes || !strings.HasSuffix(tail, "line 9999\n") {
		t.Errorf("the console holds %d bytes", len(tail))
	}
	stderr, err := boundedFile(maxStderrBytes)
	check(t, err)
	defer stderr.Close()
	if n, err := io.WriteString(stderr, strings.Repeat("x", 2*maxStderrBytes)); err == nil || n > maxStderrBytes {
		t.Errorf("stderr took %d bytes (%v)", n, err)
	}
}

func TestGuestRefusesToRunOnAHost(t *testing.T) {
	guest := exec.Command(testConfig(t).GuestBinary, bootspec.ServeArg)
	if os.Geteuid() == 0 {
		// Should the guard ever break, the guest must not be able to harm this machine.
		root := filepath.Dir(guest.Path)
		guest.Path, guest.Dir = "/bulkhead-guest", "/"
		check(t, os.Chmod(binDir, 0o755))
		guest.SysProcAttr = &syscall.SysProcAttr{Chroot: root, Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	output, _ := guest.CombinedOutput()
	if guest.ProcessState.ExitCode() != 2 || !strings.Contains(string(output), "only as the init") {
		t.Errorf("the guest ended with %v: %s", guest.ProcessState, output)
	}
}
