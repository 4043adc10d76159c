package containerd

import (
	"path"
	"path/filepath"
	"strconv"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/pkg/cap"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// ociVersion is the oldest that has all we use.
const ociVersion = "1.0.2"

// containerCapabilities lets root install packages and change users. None reaches the host's clock,
// devices or mounts.
var containerCapabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_NET_BIND_SERVICE",
	"CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
}

// A site is where on the host a container goes.
type site struct {
	netns  string
	cgroup string // the parent of the container's
}

// spec describes a container that runs only our init. Nothing in it comes from a tenant, whose
// command, environment and files go to the guest's service later: Kata takes orders from annotations.
func (r *Runtime) spec(machine vm.Machine, at site) *specs.Spec {
	inert := []string{"nosuid", "nodev", "noexec"}
	s := &specs.Spec{
		Version:  ociVersion,
		Hostname: guestproto.Hostname,
		Root:     &specs.Root{Path: filepath.Join(machine.StateDir, rootDir)},
		Process:  &specs.Process{Cwd: "/"},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc", Options: inert},
			{Destination: "/sys", Type: "sysfs", Source: "sysfs", Options: append([]string{"ro"}, inert...)},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"nosuid", "mode=755", "size=65536k"}},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: []string{"nosuid", "noexec", "newinstance", "gid=5", "mode=0620", "ptmxmode=0666"}},
			{Destination: "/dev/shm", Type: "tmpfs", Source: "shm", Options: []string{"nosuid", "nodev", "mode=1777"}},
			{Destination: guestproto.ContainerInit, Type: "bind", Source: filepath.Join(machine.StateDir, initFile), Options: []string{"bind", "ro"}},
		},
		Linux: &specs.Linux{
			CgroupsPath: path.Join(at.cgroup, "sandbox"),
			// The runtimes add the harmless devices. Kata holds the VMM to this list too.
			Resources: &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: false, Access: "rwm"}}},
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.PIDNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace}, {Type: specs.MountNamespace},
				{Type: specs.NetworkNamespace, Path: at.netns},
			},
		},
	}
	if r.kata != nil {
		fitToKata(s, machine)
	} else {
		fitToRunc(s, machine)
	}
	return s
}

// fitToKata sizes the VM by annotation alone. Any CPU or memory figure among the resources would be
// added to a base, which differs between the shims. The parent cgroup holds the VM to its cores.
func fitToKata(s *specs.Spec, machine vm.Machine) {
	const hypervisor, runtime = "io.katacontainers.config.hypervisor.", "io.katacontainers.config.runtime."
	s.Annotations = map[string]string{
		hypervisor + "default_vcpus":      strconv.Itoa(machine.VCPUs),
		hypervisor + "default_memory":     strconv.Itoa(machine.MemoryMiB),
		runtime + "sandbox_cgroup_only":   "true",
		runtime + "disable_new_netns":     "false",
		runtime + "internetworking_model": "tcfilter",
		runtime + "enable_vcpus_pinning":  "false",
	}
	s.Process.Args = []string{guestproto.ContainerInit, guestproto.OwnKernelArg}
	// The boundary is the VM, and its root may do as it likes in there.
	s.Process.Capabilities = capabilities(cap.Known())
	// The kernel's default of 1024 is too few for package managers and builds.
	s.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 1 << 16, Hard: 1 << 20}}
}

func fitToRunc(s *specs.Spec, machine vm.Machine) {
	s.Process.Args = []string{guestproto.ContainerInit, guestproto.SharedKernelArg}
	s.Process.Capabilities = capabilities(containerCapabilities)
	// Otherwise it inherits the shim's protection from the OOM killer.
	s.Process.OOMScoreAdj = new(0)
	s.Linux.Resources.Memory = &specs.LinuxMemory{Limit: new(int64(machine.MemoryMiB) << 20)}
	s.Linux.ReadonlyPaths = []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
	s.Linux.MaskedPaths = []string{"/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/scsi", "/proc/timer_list", "/sys/firmware"}
	s.Linux.Seccomp = seccomp.DefaultProfile(s)
}

func capabilities(names []string) *specs.LinuxCapabilities {
	return &specs.LinuxCapabilities{Bounding: names, Permitted: names, Effective: names}
}
