package doctor

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	versionapi "github.com/containerd/containerd/api/services/version/v1"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/containerd"
)

type versionService struct {
	versionapi.UnimplementedVersionServer
	version string
}

func (s versionService) Version(context.Context, *emptypb.Empty) (*versionapi.VersionResponse, error) {
	return &versionapi.VersionResponse{Version: s.version}, nil
}

// serveVersion returns the socket of a containerd that knows nothing but its version.
func serveVersion(t *testing.T, version string) string {
	t.Helper()
	listener, err := net.Listen("unix", filepath.Join(t.TempDir(), "sock"))
	check(t, err)
	server := grpc.NewServer()
	versionapi.RegisterVersionServer(server, versionService{version: version})
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

func TestContainerd(t *testing.T) {
	for _, test := range []struct {
		runtime, version string
		status           Status
		part             string
	}{
		{runtimeKata, "v2.0.1", OK, "v2.0.1 answers"},
		{runtimeKata, "1.7.0", OK, "answers"},
		{runtimeKata, "1.6.20~ds1", Fail, "1.7 or later"},
		{runtimeKata, "nightly", Warn, "cannot tell"},
		{runtimeRunc, "1.6.20~ds1", OK, "answers"},
		{runtimeRunc, "1.4.0", Fail, "too old"},
	} {
		want(t, Config{Runtime: test.runtime, Containerd: serveVersion(t, test.version)}.containerd(t.Context()), test.status, test.part)
	}
	want(t, Config{Containerd: filepath.Join(t.TempDir(), "absent")}.containerd(t.Context()), Fail, "systemctl start")
}

// goodSettings are what a node asks of runtime-rs.
const goodSettings = `
runtime = { hypervisor_name = "qemu", static_sandbox_resource_mgmt = true, sandbox_cgroup_only = true }
hypervisor.qemu = { enable_annotations = ["^default_vcpus$", "^default_memory$"], shared_fs = "virtio-fs" }
agent.kata.health_check_request_timeout_ms = 4294967295
`

// fakeKata has a shim that only tells its version, and no KVM.
func fakeKata(t *testing.T, shim, settings string) Config {
	t.Helper()
	c := files{"shim": "#!/bin/sh\n" + shim, "kata.toml": settings}.config(t, runtimeKata)
	c.KataShim, c.KataConfig, c.Containerd = c.path("shim"), c.path("kata.toml"), serveVersion(t, "2.0.0")
	check(t, os.Chmod(c.KataShim, 0o755))
	return c
}

func examine(t *testing.T, c Config, name string) []Finding {
	return slices.DeleteFunc(Examine(t.Context(), c), func(f Finding) bool { return f.Check != name })
}

func TestShim(t *testing.T) {
	c := fakeKata(t, "echo 'id: io.containerd.kata.v2, version: 4.0.0, commit: abc'", goodSettings)
	want(t, examine(t, c, "kata-shim")[0], OK, "runtime-rs 4.0.0, at")
	want(t, examine(t, fakeKata(t, "exit 3", goodSettings), "kata-shim")[0], Fail, "exit status 3")
	check(t, os.Remove(c.KataShim))
	want(t, examine(t, c, "kata-shim")[0], Fail, "cannot find Kata's shim")
}

func TestAShimThatLetsGuestsWriteToTheirImageFails(t *testing.T) {
	const withImage = `hypervisor.qemu.image = "/guest.img"`
	want(t, examine(t, fakeKata(t, "echo 'version: 4.0.0,'", withImage), "kata-shim")[0], Fail, "write to /guest.img")
	want(t, examine(t, fakeKata(t, "echo 'version: 4.1.0,'", withImage), "kata-shim")[0], OK, "runtime-rs 4.1.0")
}

func TestEachWrongSettingIsAFinding(t *testing.T) {
	want(t, examine(t, fakeKata(t, "", goodSettings), "kata-config")[0], OK, "kata.toml")
	found := examine(t, fakeKata(t, "", strings.ReplaceAll(goodSettings, "true", "false")), "kata-config")
	if len(found) != 2 {
		t.Fatalf("got %v, want two findings", found)
	}
	want(t, found[0], Fail, "static_sandbox_resource_mgmt")
	want(t, found[1], Fail, "sandbox_cgroup_only")
}

func TestSyslog(t *testing.T) {
	c := files{"dev/log": ""}.config(t, runtimeKata)
	want(t, c.syslog(containerd.Kata{}), Fail, "journald")
	want(t, c.syslog(containerd.Kata{Rust: true}), OK, "without it")
	check(t, os.Remove(c.path("dev/log")))
	check(t, unix.Mknod(c.path("dev/log"), unix.S_IFSOCK|0o600, 0))
	want(t, c.syslog(containerd.Kata{}), OK, "/dev/log")
}

func TestPrograms(t *testing.T) {
	c := files{}.config(t, runtimeKata)
	t.Setenv("PATH", c.Sysroot)
	want(t, c.programs(), Fail, "e2fsprogs")
	want(t, Config{Runtime: runtimeMicroVM}.programs(), Fail, "qemu-system-x86_64 is missing")
	for _, name := range []string{"mkfs.ext4", "setpriv", "qemu-system-x86_64"} {
		check(t, os.WriteFile(c.path(name), nil, 0o755))
	}
	want(t, c.programs(), OK, "mkfs.ext4")
	want(t, Config{Runtime: runtimeMicroVM}.programs(), OK, "setpriv")
}

func TestGuestFiles(t *testing.T) {
	c := files{"script": "#!/bin/sh", "dev/kvm": ""}.config(t, runtimeMicroVM)
	c.AssetDir, c.GuestBinary = c.Sysroot, c.path("script")
	want(t, c.guestKernel(), Fail, "make setup")
	want(t, c.guestBinary(), Fail, "not a static")
	if c.kvmTests(t.Context()).boot != nil {
		t.Error("a probe boot is tried without a kernel")
	}

	// The shipped busybox stands in for the guest: it is static too.
	c.AssetDir = testkit.RepoPath(t, "lib", "bulkhead")
	c.GuestBinary = filepath.Join(c.AssetDir, "busybox")
	if _, err := os.Stat(c.GuestBinary); err != nil {
		testkit.Missing(t, "the guest's kernel and busybox; run `make setup`")
	}
	want(t, c.guestKernel(), OK, "kernel/image")
	want(t, c.guestBinary(), OK, "busybox")
}

func TestEveryCheckIsDocumented(t *testing.T) {
	manual, err := os.ReadFile(testkit.RepoPath(t, "docs", "doctor.md"))
	check(t, err)
	c := fakeKata(t, "", goodSettings)
	for _, c.Runtime = range []string{runtimeKata, runtimeMicroVM, runtimeRunc} {
		for _, f := range Examine(t.Context(), c) {
			if !strings.Contains(string(manual), "\n| `"+f.Check+"` |") {
				t.Errorf("docs/doctor.md has no row for %s", f.Check)
			}
		}
	}
}
