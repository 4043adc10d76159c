package vm_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm/vmtest"
)

func TestAdoptByASecondHost(t *testing.T) {
	n := newNode(t)
	spec := n.spec()
	v := n.boot(spec)
	job := vmtest.Start(t, v, "mkfifo /go; cat /go; seq 4000 >/dev/console; echo printed$((6*7)) >/done; sync; exit 42")
	vmtest.Run(t, v, "until [ -p /go ]; do :; done")
	check(t, v.Freeze(t.Context()))

	n.start(nil)
	if ids, err := n.List(); !slices.Equal(ids, []string{spec.ID}) {
		t.Fatalf("List = %v, %v; want %s", ids, err, spec.ID)
	}
	spec.Image = nil
	v, err := n.Adopt(spec)
	check(t, err)
	if frozen, err := v.Frozen(); !frozen || v.Isolation() != vm.Emulated {
		t.Fatalf("adopted: frozen %v (%v), isolation %q; want frozen and emulated", frozen, err, v.Isolation())
	}
	check(t, v.Thaw())

	// With no node agent there, a guest that prints more than the console's socket holds goes on.
	vmtest.Start(t, v, ": >/go")
	check(t, v.Close())
	testkit.Eventually(t, func() error {
		if !strings.Contains(read(t, filepath.Join(n.config.StateDir, "vms", spec.ID, "scratch.ext4")), "printed42") {
			return errors.New("the guest has not finished printing")
		}
		return nil
	})

	v, err = n.Adopt(spec)
	check(t, err)
	if code, err := v.Guest().Wait(t.Context(), job); code != 42 {
		t.Fatalf("a process from before the restart exited %d (%v), want 42", code, err)
	}

	startFatal(t, v, "poweroff -f")
	wantError(t, ended(t, v), "the VMM exited", "Power down")
	check(t, v.Close())
	if _, err := n.Adopt(spec); !errors.Is(err, vm.ErrGone) {
		t.Errorf("Adopt of an ended VM = %v, want ErrGone", err)
	}
	check(t, n.Destroy(t.Context(), spec.ID))
	n.checkGone(spec.ID)
}

func TestFrozenFromTheStart(t *testing.T) {
	n := newNode(t)
	spec := n.spec()
	v := n.create(spec)
	check(t, v.Freeze(t.Context()))
	booted := make(chan error, 1)
	go func() { booted <- v.Boot(t.Context()) }()

	pid := n.pid(spec.ID)
	check(t, v.Freeze(t.Context()))
	if program, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid)); err != nil || strings.Contains(program, "qemu") {
		t.Errorf("the frozen process is %q (%v), want it held before QEMU", program, err)
	}
	check(t, v.Thaw())
	check(t, <-booted)
}

// An image's own idea of the system's paths must not get in the way of a boot.
func TestAwkwardImageBootsAndAPanicEndsIt(t *testing.T) {
	n := newNode(t)
	busybox := read(t, testkit.NeedCommand(t, "busybox"))
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	for _, header := range []*tar.Header{
		{Name: "bin/sh", Typeflag: tar.TypeReg, Mode: 0o755, Size: int64(len(busybox))},
		{Name: "bin/busybox", Typeflag: tar.TypeLink, Linkname: "bin/sh"},
		{Name: "etc/resolv.conf", Typeflag: tar.TypeSymlink, Linkname: "../run/systemd/resolve/stub-resolv.conf"},
		{Name: "etc/hosts", Typeflag: tar.TypeSymlink, Linkname: "/nowhere/hosts"},
		{Name: "proc", Typeflag: tar.TypeSymlink, Linkname: "/nowhere"},
		{Name: "sys", Typeflag: tar.TypeReg},
	} {
		check(t, archive.WriteHeader(header))
		_, err := archive.Write([]byte(busybox[:header.Size]))
		check(t, err)
	}
	check(t, archive.Close())

	spec := n.spec()
	var err error
	spec.Image, err = n.Unpack(t.Context(), "acme", writeLayout(t, layer.Bytes()))
	check(t, err)
	v := n.boot(spec)
	wantOutput(t, v, "busybox stat -c '%a %F' /tmp /etc/hosts /etc/resolv.conf /sys/block", "1777 directory\n644 regular file\n644 regular file\n755 directory")

	startFatal(t, v, `printf '<0>\033[2Jlast words\n' >/dev/kmsg; echo c >/proc/sysrq-trigger`)
	wantError(t, ended(t, v), "the VMM exited", " ?[2Jlast words", "Kernel panic")
}

func writeLayout(t *testing.T, layer []byte) (reference string) {
	t.Helper()
	config, err := empty.Image.ConfigFile()
	check(t, err)
	config.OS, config.Architecture = "linux", runtime.GOARCH
	built, err := mutate.ConfigFile(empty.Image, config)
	check(t, err)
	built, err = mutate.AppendLayers(built, static.NewLayer(layer, types.DockerUncompressedLayer))
	check(t, err)
	dir, err := layout.Write(t.TempDir(), empty.Index)
	check(t, err)
	check(t, dir.AppendImage(built))
	digest, err := built.Digest()
	check(t, err)
	return fmt.Sprintf("oci:%s@%s", dir, digest)
}

// alteredRuntime changes the machine on its way to the real runtime.
type alteredRuntime struct {
	vm.Runtime
	alter       func(*vm.Machine)
	overheadMiB int
}

func (r alteredRuntime) OverheadMiB() int { return r.Runtime.OverheadMiB() + r.overheadMiB }

func (r alteredRuntime) Start(ctx context.Context, machine vm.Machine) (vm.Monitor, error) {
	if r.alter != nil {
		r.alter(&machine)
	}
	return r.Runtime.Start(ctx, machine)
}

func TestFailedBootsSayWhy(t *testing.T) {
	n := newNode(t)
	notAnImage := t.TempDir()
	check(t, os.WriteFile(filepath.Join(notAnImage, "root.ext4"), make([]byte, 1<<20), 0o600))
	for name, c := range map[string]struct {
		runtime alteredRuntime
		want    []string
	}{
		"too small":       {alteredRuntime{alter: func(m *vm.Machine) { m.MemoryMiB = 16 }}, []string{"at least 128 MiB"}},
		"QEMU refuses":    {alteredRuntime{alter: func(m *vm.Machine) { m.VCPUs = 100_000 }}, []string{"failed with status 1", "Invalid SMP CPUs"}},
		"out of memory":   {alteredRuntime{overheadMiB: -240}, []string{"ran out of memory"}},
		"the guest fails": {alteredRuntime{alter: func(m *vm.Machine) { m.ImageDir = notAnImage }}, []string{"cannot mount the root file system"}},
	} {
		n.start(func(inner vm.Runtime) vm.Runtime {
			c.runtime.Runtime = inner
			return c.runtime
		})
		v := n.create(n.spec())
		t.Run(name, func(t *testing.T) { wantError(t, v.Boot(t.Context()), c.want...) })
		check(t, v.Destroy(t.Context()))
		n.checkGone(v.ID())
	}
}

func TestDestroyFromEveryHalfMadeState(t *testing.T) {
	states := map[string]func(n *node, spec vm.Spec) (pids []int){
		"only a cgroup": func(n *node, spec vm.Spec) []int {
			n.create(spec)
			return nil
		},
		"only a directory": func(n *node, spec vm.Spec) []int {
			check(n.t, os.MkdirAll(filepath.Join(n.config.StateDir, "vms", spec.ID), 0o700))
			return nil
		},
		"an unmounted namespace file": func(n *node, spec vm.Spec) []int {
			dir := filepath.Join(n.config.RunDir, "vms", spec.ID)
			check(n.t, errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, "netns"), nil, 0o600)))
			return nil
		},
		"a gate and no VMM": func(n *node, spec vm.Spec) []int {
			spec.DiskMiB = 1
			wantError(n.t, n.create(spec).Boot(n.t.Context()), "at least")
			return nil
		},
		"a gate and disk, and no cgroup": func(n *node, spec vm.Spec) []int {
			v := n.create(spec)
			check(n.t, n.group(spec.ID).Destroy(n.t.Context()))
			wantError(n.t, v.Boot(n.t.Context()), "cannot start QEMU")
			return nil
		},
		"a frozen launcher": func(n *node, spec vm.Spec) []int {
			v := n.create(spec)
			check(n.t, v.Freeze(n.t.Context()))
			return bootInBackground(n, v)
		},
		"a VMM in mid-boot": func(n *node, spec vm.Spec) []int {
			pids := bootInBackground(n, n.create(spec))
			awaitProgress(n.t, pids[0])
			return pids
		},
	}
	for name, reach := range states {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			spec := n.spec()
			pids := reach(n, spec)
			if ids, err := n.List(); !slices.Equal(ids, []string{spec.ID}) {
				t.Errorf("List = %v, %v; want %s", ids, err, spec.ID)
			}
			check(t, n.Destroy(t.Context(), spec.ID))
			n.checkGone(spec.ID, pids...)
		})
		t.Run(name+", wiped with no runtime", func(t *testing.T) {
			n := newNode(t)
			spec := n.spec()
			pids := reach(n, spec)
			check(t, n.Close())
			check(t, vm.Wipe(t.Context(), n.config))
			for _, pattern := range []string{n.config.RunDir, "/sys/fs/cgroup/" + n.config.Name, "/sys/fs/cgroup/*/" + n.config.Name} {
				if left, _ := filepath.Glob(pattern); len(left) > 0 {
					t.Errorf("left behind: %v", left)
				}
			}
			for _, pid := range pids {
				testkit.Eventually(t, func() error {
					if unix.Kill(pid, 0) == nil {
						return fmt.Errorf("process %d is still there", pid)
					}
					return nil
				})
			}
			n.start(nil)
			n.checkGone(spec.ID)
		})
	}
}

// bootInBackground returns once the VM has a process. The boot must end, by itself, with the VM.
func bootInBackground(n *node, v *vm.VM) []int {
	booted := make(chan error, 1)
	go func() { booted <- v.Boot(context.Background()) }()
	n.t.Cleanup(func() { <-booted })
	return []int{n.pid(v.ID())}
}

func TestBadSpecsAreRefused(t *testing.T) {
	n := newNode(t)
	for _, id := range []string{"", ".", "..", "../images", "a/b", strings.Repeat("a", 65)} {
		spec := n.spec()
		spec.ID = id
		_, createErr := n.Create(spec)
		_, adoptErr := n.Adopt(spec)
		for _, err := range []error{createErr, adoptErr, n.Destroy(t.Context(), id)} {
			wantError(t, err, "as a VM id")
		}
	}
	spec := n.spec()
	if _, err := n.Adopt(spec); !errors.Is(err, vm.ErrGone) {
		t.Errorf("Adopt of an unknown VM = %v, want ErrGone", err)
	}
	_, err := n.Create(vm.Spec{ID: spec.ID})
	wantError(t, err, "needs an image")
	v := n.create(spec)
	_, err = n.Create(spec)
	wantError(t, err, "already exists")
	check(t, v.Destroy(t.Context()))
	wantError(t, v.Boot(t.Context()), "destroyed")
	n.checkGone(spec.ID)
}

// A guest kernel that has to measure its clock on a busy host hangs more often than not.
func TestBootsOnBusyCores(t *testing.T) {
	boots := 2
	if testkit.Long() {
		boots = 20
	}
	n := newNode(t)
	cpus := hostCPUs(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2 * len(cpus)))
	busy, stop := context.WithCancel(t.Context())
	var spinners sync.WaitGroup
	defer spinners.Wait()
	defer stop()
	for _, cpu := range cpus {
		spinners.Go(func() {
			runtime.LockOSThread() // The pinned thread ends with the goroutine.
			var set unix.CPUSet
			set.Set(cpu)
			if err := unix.SchedSetaffinity(0, &set); err != nil {
				t.Error(err)
			}
			for busy.Err() == nil {
				continue
			}
		})
	}
	for i := range boots {
		spec := n.spec()
		spec.CPUs = []int{cpus[i%len(cpus)]}
		v := n.boot(spec)
		wantOutput(t, v, "echo up", "up")
		check(t, v.Destroy(t.Context()))
		n.checkGone(spec.ID)
	}
}
