package containerd

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

var (
	testMachine = vm.Machine{ID: "vm-1", VCPUs: 4, MemoryMiB: 3072, DiskMiB: 64, StateDir: "/state/vm-1"}
	testSite    = site{netns: "/run/vm-1/netns", cgroup: "/node/vm-1/vm"}
)

func TestKataSpecHasOnlyOurWords(t *testing.T) {
	s := (&Runtime{kata: &Kata{}}).spec(testMachine, testSite)
	want := map[string]string{
		"io.katacontainers.config.hypervisor.default_vcpus":      "4",
		"io.katacontainers.config.hypervisor.default_memory":     "3072",
		"io.katacontainers.config.runtime.sandbox_cgroup_only":   "true",
		"io.katacontainers.config.runtime.disable_new_netns":     "false",
		"io.katacontainers.config.runtime.internetworking_model": "tcfilter",
		"io.katacontainers.config.runtime.enable_vcpus_pinning":  "false",
	}
	if diff := cmp.Diff(want, s.Annotations); diff != "" {
		t.Errorf("annotations (-want +got):\n%s", diff)
	}
	if !slices.Equal(s.Process.Args, []string{"/dev/bulkhead-guest", "container"}) || len(s.Process.Env) > 0 {
		t.Errorf("the container runs %q with %q, want only our init", s.Process.Args, s.Process.Env)
	}
	if r := s.Linux.Resources; r.CPU != nil || r.Memory != nil {
		t.Errorf("the resources are %+v, which Kata would add to the VM's size", r)
	}
	if !slices.Contains(s.Process.Capabilities.Effective, "CAP_SYS_TIME") {
		t.Error("the guest cannot set its clock after a pause")
	}
	if !slices.Contains(s.Linux.Namespaces, specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: testSite.netns}) {
		t.Errorf("the namespaces are %v, without the gate's", s.Linux.Namespaces)
	}
	if s.Linux.CgroupsPath != "/node/vm-1/vm/sandbox" {
		t.Errorf("the cgroup is %s, want one inside the freezable child", s.Linux.CgroupsPath)
	}
}

func TestRuncSpecKeepsTheHostsClockAndTheMemoryLimit(t *testing.T) {
	s := new(Runtime).spec(testMachine, testSite)
	for _, capability := range []string{"CAP_SYS_TIME", "CAP_SYS_ADMIN", "CAP_SYS_MODULE", "CAP_NET_ADMIN", "CAP_MKNOD"} {
		if slices.Contains(s.Process.Capabilities.Bounding, capability) {
			t.Errorf("the container has %s", capability)
		}
	}
	if limit := *s.Linux.Resources.Memory.Limit; limit != 3072<<20 {
		t.Errorf("the memory limit is %d bytes", limit)
	}
	if len(s.Annotations) > 0 || s.Linux.Seccomp == nil {
		t.Errorf("the container has the annotations %v and the seccomp filter %v", s.Annotations, s.Linux.Seccomp)
	}
}

func TestCheckVersion(t *testing.T) {
	for version, ok := range map[string]bool{
		"1.6.20~ds1": true, "v2.4.2": true, "2.0.0": true, "devel": true, "1.5.18": false, "v1.4.3": false,
	} {
		if err := checkVersion(version); (err == nil) != ok {
			t.Errorf("checkVersion(%q) = %v", version, err)
		}
	}
}
