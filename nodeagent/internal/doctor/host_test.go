package doctor

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// files is a fake host: content by path.
type files map[string]string

func (f files) with(more files) files {
	all := maps.Clone(f)
	maps.Copy(all, more)
	return all
}

func (f files) config(t *testing.T, runtime string) Config {
	t.Helper()
	c := Config{Sysroot: t.TempDir(), Runtime: runtime, DataDir: t.TempDir(), ReservedCPUs: []int{0, 2}}
	for name, content := range f {
		check(t, os.MkdirAll(filepath.Dir(c.path(name)), 0o755))
		check(t, os.WriteFile(c.path(name), []byte(content), 0o644))
	}
	return c
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func want(t *testing.T, got Finding, status Status, part string) {
	t.Helper()
	if got.Status != status || !strings.Contains(got.Message(), part) {
		t.Errorf("got %s: %s\nwant %s, with %q", got.Status, got.Message(), status, part)
	}
}

type hostCase struct {
	name    string
	runtime string
	host    files
	status  Status
	part    string
}

func runCases(t *testing.T, judge func(Config) Finding, cases []hostCase) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) { want(t, judge(c.host.config(t, c.runtime)), c.status, c.part) })
	}
}

var cgroupV2 = files{
	"proc/self/mountinfo":              "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
	"sys/fs/cgroup/cgroup.controllers": "cpuset cpu memory pids\n",
}

func cgroupV1(controllers string) files {
	var mounts strings.Builder
	for name := range strings.FieldsSeq(controllers) {
		fmt.Fprintf(&mounts, "37 36 0:33 / /sys/fs/cgroup/%s rw - cgroup cgroup rw,%[1]s\n", name)
	}
	return files{"proc/self/mountinfo": mounts.String()}
}

const allOfV1 = "cpuset memory pids cpuacct freezer"

func swapOn(device string) files {
	return files{"proc/swaps": "Filename\tType\tSize\tUsed\tPriority\n" + device + "    file\t1024\t0\t-2\n"}
}

func TestCgroups(t *testing.T) {
	runCases(t, Config.cgroups, []hostCase{
		{"v2", "", cgroupV2, OK, "v2"},
		{"v1", "", cgroupV1(allOfV1), OK, "v1"},
		{"v2 without cpuset", "", cgroupV2.with(files{"sys/fs/cgroup/cgroup.controllers": "memory pids"}), Fail, "cgroup_enable=cpuset"},
		{"v1 without a freezer", "", cgroupV1("cpuset memory pids cpuacct"), Fail, "freezer is not mounted"},
		{"none", "", cgroupV1(""), Fail, "mount -t cgroup2"},
	})
}

func TestKSM(t *testing.T) {
	const run, shared = "sys/kernel/mm/ksm/run", "sys/kernel/mm/ksm/pages_shared"
	runCases(t, Config.ksm, []hostCase{
		{"not built", runtimeKata, nil, OK, "cannot merge"},
		{"off", runtimeKata, files{run: "0\n", shared: "0\n"}, OK, "is off"},
		{"on", runtimeKata, files{run: "1\n"}, Warn, "echo 2"},
		{"stopped with pages merged", runtimeKata, files{run: "0\n", shared: "7\n"}, Warn, "7 pages still merged"},
		{"on with runc", runtimeRunc, files{run: "1\n"}, Warn, "can opt in"},
		{"on with microvm", runtimeMicroVM, files{run: "1\n"}, OK, "keeps its VMs out"},
	})
}

func TestSwap(t *testing.T) {
	on, limited := swapOn("/swap.img"), cgroupV2.with(files{"sys/fs/cgroup/init.scope/memory.max": "max"})
	runCases(t, Config.swap, []hostCase{
		{"not built", "", nil, OK, "no swap"},
		{"off", "", files{"proc/swaps": "Filename\tType\tSize\tUsed\tPriority\n"}, OK, "no swap"},
		{"v2", "", limited.with(on).with(files{"sys/fs/cgroup/init.scope/memory.swap.max": "max"}), OK, "allows it none"},
		{"v2 without accounting", "", limited.with(on), Fail, "swapaccount=1"},
		{"v2 with no cgroup yet", "", cgroupV2.with(on), Warn, "not checked"},
		{"v1", "", cgroupV1(allOfV1).with(on), Fail, "(/swap.img), and cgroup v1"},
		{"v1 with zram", "", cgroupV1(allOfV1).with(swapOn("/dev/zram0")), Warn, "swapoff"},
	})
}

func TestModules(t *testing.T) {
	var options bytes.Buffer
	packer := gzip.NewWriter(&options)
	const config = "#\nCONFIG_NFT_LIMIT=y\nCONFIG_NF_TABLES=y\nCONFIG_NFT_REJECT_IPV4=y\nCONFIG_NETFILTER_NETLINK=y\nCONFIG_TUN=y\nCONFIG_VETH=m\n"
	fmt.Fprint(packer, config)
	check(t, packer.Close())
	release := files{"proc/sys/kernel/osrelease": "6.1\n"}
	usual := release.with(files{
		"lib/modules/6.1/modules.builtin": "kernel/net/netfilter/nfnetlink.ko\nkernel/net/netfilter/nft_limit.ko\n",
		"lib/modules/6.1/modules.dep":     "kernel/net/nft_reject_ipv4.ko.xz: kernel/net/veth.ko.xz\nkernel/drivers/net/tun.ko.zst:\n",
		"sys/module/nf_tables/refcnt":     "1",
	})
	runCases(t, Config.modules, []hostCase{
		{"built in, loaded and loadable", runtimeMicroVM, usual, OK, "3 built in or loaded, and loadable: nft_reject_ipv4 tun"},
		{"loading is off", runtimeMicroVM, usual.with(files{"proc/sys/kernel/modules_disabled": "1"}), Fail, "is set: nft_reject_ipv4 tun;"},
		{"runc needs more", runtimeRunc, usual, Fail, "loadable: loop overlay veth;"},
		{"Kata needs more still", runtimeKata, usual, Fail, "vhost_vsock vhost_net xfrm_user sch_ingress cls_u32 act_mirred"},
		{"options in /proc", runtimeMicroVM, files{"proc/config.gz": options.String()}, OK, "built in"},
		{"options in /boot", runtimeMicroVM, release.with(files{"boot/config-6.1": config}), OK, "built in"},
		{"built but not installed", runtimeRunc, files{"proc/config.gz": options.String()}, Fail, "veth"},
		{"no lists", runtimeMicroVM, release, Warn, "not checked"},
	})
}

// cpus takes each CPU's siblings.
func cpus(siblings ...string) files {
	all := fmt.Sprintf("0-%d", len(siblings)-1)
	f := files{"sys/devices/system/cpu/online": all, "proc/cpuinfo": "flags\t\t: fpu vmx\n"}
	for id, list := range siblings {
		f[fmt.Sprintf("sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", id)] = list
		f[fmt.Sprintf("sys/devices/system/cpu/cpu%d/topology/core_siblings_list", id)] = all
	}
	return f
}

func TestSMT(t *testing.T) {
	runCases(t, Config.smt, []hostCase{
		{"off", "", cpus("0", "1"), OK, "off"},
		{"on", "", cpus("0,2", "1,3", "0,2", "1,3"), OK, "4 threads on 2 cores"},
		{"in a VM", "", cpus("0", "1").with(files{"proc/cpuinfo": "flags\t\t: fpu hypervisor\n"}), Warn, "is a VM"},
		{"siblings disagree", "", cpus("0,1", "1"), Fail, "cannot"},
	})
}

func TestVulnerabilities(t *testing.T) {
	flaw := func(name, state string) files {
		return files{"sys/devices/system/cpu/vulnerabilities/" + name: state + "\n"}
	}
	fine := flaw("meltdown", "Not affected").with(flaw("spectre_v2", "Mitigation: Retpolines; BHI: Not affected"))
	runCases(t, Config.vulnerabilities, []hostCase{
		{"mitigated", "", fine, OK, "kernel mitigates"},
		{"only between siblings", "", flaw("mds", "Mitigation: Clear CPU buffers; SMT vulnerable"), OK, "never share: mds"},
		{"L1TF between siblings", "", flaw("l1tf", "Mitigation: PTE Inversion; VMX: conditional cache flushes, SMT vulnerable"), OK, "l1tf"},
		{"L1TF without flushes", "", flaw("l1tf", "Mitigation: PTE Inversion; VMX: vulnerable"), Warn, "do not help: l1tf"},
		{"within a core", "", flaw("mds", "Vulnerable; SMT vulnerable"), Warn, "but not the host: mds"},
		{"across cores", "", flaw("srbds", "Vulnerable: No microcode"), Warn, "do not help: srbds"},
		{"in part", "", flaw("spectre_v2", "Mitigation: Enhanced IBRS; BHI: Vulnerable"), Warn, "do not help: spectre_v2"},
		{"new to us", "", flaw("tomorrow", "Vulnerable"), Warn, "do not help: tomorrow"},
		{"unknown", "", flaw("srbds", "Unknown: Dependent on hypervisor status"), Warn, "unknown state: srbds"},
		{"turned off", "", fine.with(files{"proc/cmdline": "quiet mitigations=off"}), Warn, "mitigations=off"},
		{"turned off for guests", "", fine.with(files{"proc/cmdline": "mitigations=auto,no_guest_host"}), Warn, "no_guest_host"},
		{"turned on again", "", fine.with(files{"proc/cmdline": "mitigations=off mitigations=auto -- mitigations=off"}), OK, ""},
		{"not reported", "", nil, Warn, "not checked"},
	})
}

func task(pid int, name string, flags int, cpus string) files {
	return files{
		fmt.Sprintf("proc/%d/stat", pid):   fmt.Sprintf("%d (%s) S 2 0 0 0 -1 %d 0 0\n", pid, name, flags),
		fmt.Sprintf("proc/%d/status", pid): "Cpus_allowed:\tf\nCpus_allowed_list:\t" + cpus + "\nMems_allowed:\t1\n",
	}
}

func TestKernelThreads(t *testing.T) {
	const free, fixed = flagKernelThread, flagKernelThread | flagFixedCPUs
	tidy := task(2, "kthreadd", free, "0,2").with(task(3, "ksoftirqd/1", fixed, "1")).with(task(4, "vhost-77", free, "1,3")).
		with(task(5, "kworker/R-rcu_gp", fixed, "0-3")).with(task(6, "a) b (c", 0, "0-3"))
	runCases(t, Config.kernelThreads, []hostCase{
		{"tidy", "", tidy, OK, "beyond pinning: ksoftirqd"},
		{"a stray", "", tidy.with(task(9, "kswapd0", free, "0-3")), Warn, "cores: kswapd; tied to each CPU, and beyond pinning: ksoftirqd; move"},
		{"an unbound worker", "", tidy.with(task(9, "kworker/u8:1-events", fixed, "0-3")), Warn, "cores: kworker;"},
		{"hidden", "", task(1, "init", 0, "0-3"), Warn, "not checked"},
	})
}

func TestInterrupts(t *testing.T) {
	c := files{
		"proc/irq/default_smp_affinity": "f",
		"proc/irq/3/smp_affinity_list":  "0-3",
		"proc/irq/24/smp_affinity_list": "0", "proc/irq/24/eth0/x": "",
		"proc/irq/25/smp_affinity_list": "1", "proc/irq/25/nvme0q2/x": "",
	}.config(t, "")
	want(t, c.interrupts(), Warn, "cores: nvme0q2; boot with irqaffinity=0,2")
	check(t, os.Chmod(c.path("proc/irq/25/smp_affinity_list"), 0o444))
	want(t, c.interrupts(), OK, "beyond pinning: nvme0q2")

	c.ReservedCPUs = nil
	want(t, c.interrupts(), Warn, "no core is reserved")
	want(t, c.kernelThreads(), Warn, "no core is reserved")
}

func TestKVM(t *testing.T) {
	boots := kvmTests{boot: func() error { return nil }}
	hangs := kvmTests{boot: func() error { return errors.New("it hung") }}
	creates := func(err error) kvmTests {
		return kvmTests{create: func(string) error { return err }, whyNoBoot: "no QEMU"}
	}
	c := files{"dev/kvm": ""}.config(t, runtimeKata)
	want(t, c.kvm(boots), OK, "booted")
	want(t, c.kvm(hangs), Fail, "it hung")
	want(t, c.kvm(creates(nil)), Warn, "weaker than a boot")
	want(t, c.kvm(creates(unix.EACCES)), Warn, "run as root")
	want(t, c.kvm(kvmTests{create: createVM}), Fail, "as KVM")
	want(t, files{}.config(t, runtimeKata).kvm(boots), Fail, "no /dev/kvm")

	c.Runtime = runtimeMicroVM
	want(t, c.kvm(hangs), Warn, "will be emulated")
	c.Accel = "kvm"
	want(t, c.kvm(hangs), Fail, "it hung")
	c.Accel = "tcg"
	want(t, c.kvm(boots), Warn, "not used")
}

func TestDisk(t *testing.T) {
	for _, test := range []struct {
		disk   host.Disk
		status Status
		part   string
	}{
		{host.Disk{Bytes: 1 << 40, FreeBytes: lowFreeMiB << 20}, OK, "10 GiB"},
		{host.Disk{Bytes: 1 << 40, FreeBytes: minFreeMiB << 20}, Warn, "only 256 MiB"},
		{host.Disk{Bytes: 1 << 40, FreeBytes: minFreeMiB<<20 - 1}, Fail, "less than 256 MiB"},
		{host.Disk{Bytes: 1 << 40, FreeBytes: lowFreeMiB << 20, Inodes: 1 << 20, FreeInodes: minFreeInodes - 1}, Fail, "inodes"},
		{host.Disk{Bytes: 1 << 40, FreeBytes: lowFreeMiB << 20, ReadOnly: true}, Fail, "read-only"},
		{host.Disk{Bytes: 1 << 40, FreeBytes: lowFreeMiB << 20, InMemory: true}, Warn, "in memory"},
		{host.Disk{InMemory: true}, Warn, "in memory"},
	} {
		want(t, judgeDisk("/data", test.disk), test.status, test.part)
	}
}

func wantBlocked(t *testing.T, c Config, part string) {
	t.Helper()
	if err := Blockers(c); err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want a blocker with %q", err, part)
	}
}

func TestWhatOnlyWeakensDoesNotBlock(t *testing.T) {
	weak := cgroupV1(allOfV1).with(swapOn("/swap.img")).with(files{
		"sys/kernel/mm/ksm/run": "1", "proc/cmdline": "mitigations=off", "proc/cpuinfo": "flags : hypervisor",
	})
	check(t, Blockers(weak.config(t, runtimeMicroVM)))
	check(t, Blockers(weak.with(files{"dev/kvm": ""}).config(t, runtimeKata)))

	wantBlocked(t, weak.config(t, runtimeKata), "no /dev/kvm")
	wantBlocked(t, cgroupV1("memory").config(t, runtimeMicroVM), "cpuset is not mounted")
}

func TestFullDiskBlocksUntilSpaceIsFreed(t *testing.T) {
	testkit.NeedRoot(t)
	c := cgroupV2.config(t, runtimeMicroVM)
	disk := c.DataDir
	check(t, unix.Mount("test", disk, "tmpfs", 0, fmt.Sprintf("size=%dm", minFreeMiB+1)))
	t.Cleanup(func() { check(t, unix.Unmount(disk, 0)) })
	c.DataDir = filepath.Join(disk, "not", "made", "yet")
	check(t, Blockers(c))

	ballast := filepath.Join(disk, "ballast")
	check(t, os.WriteFile(ballast, make([]byte, 2<<20), 0o600))
	wantBlocked(t, c, "less than 256 MiB free")
	check(t, os.Remove(ballast))
	check(t, Blockers(c))
}
