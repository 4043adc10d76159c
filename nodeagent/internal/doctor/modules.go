package doctor

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"
)

const maxKernelConfigBytes = 4 << 20

// A module is a part of the kernel, with the build option that provides it.
type module struct{ name, option string }

var (
	gateModules      = []module{{"nf_tables", "NF_TABLES"}, {"nft_limit", "NFT_LIMIT"}, {"nft_reject_ipv4", "NFT_REJECT_IPV4"}, {"nfnetlink", "NETFILTER_NETLINK"}}
	tapModules       = []module{{"tun", "TUN"}}
	containerModules = []module{{"loop", "BLK_DEV_LOOP"}, {"overlay", "OVERLAY_FS"}, {"veth", "VETH"}}
	kataModules      = []module{
		{"vhost_vsock", "VHOST_VSOCK"}, {"vhost_net", "VHOST_NET"}, {"xfrm_user", "XFRM_USER"},
		{"sch_ingress", "NET_SCH_INGRESS"}, {"cls_u32", "NET_CLS_U32"}, {"act_mirred", "NET_ACT_MIRRED"},
	}

	neededModules = map[string][]module{
		runtimeMicroVM: slices.Concat(gateModules, tapModules),
		runtimeRunc:    slices.Concat(gateModules, containerModules),
		runtimeKata:    slices.Concat(gateModules, tapModules, containerModules, kataModules),
	}
)

// modules goes by the kernel's lists alone. It opens no device, since that would load a module.
func (c Config) modules() Finding {
	release, _ := c.read("proc/sys/kernel/osrelease")
	builtIn, options := c.moduleList(release, "modules.builtin"), c.kernelOptions(release)
	var onDisk []string
	disabled, _ := c.read("proc/sys/kernel/modules_disabled")
	if disabled != "1" {
		onDisk = c.moduleList(release, "modules.dep")
	}
	var present, loadable, missing []string
	for _, m := range neededModules[c.Runtime] {
		switch {
		case c.exists("sys/module", m.name), slices.Contains(builtIn, m.name), strings.Contains(options, "\nCONFIG_"+m.option+"=y"):
			present = append(present, m.name)
		case slices.Contains(onDisk, m.name):
			loadable = append(loadable, m.name)
		default:
			missing = append(missing, m.name)
		}
	}
	names := strings.Join(missing, " ")
	switch {
	case len(missing) == 0 && len(loadable) == 0:
		return okf("built in or loaded: %s", strings.Join(present, " "))
	case len(missing) == 0:
		return okf("%d built in or loaded, and loadable: %s", len(present), strings.Join(loadable, " "))
	case len(builtIn) == 0 && options == "":
		// A built-in module shows in sysfs only if it has parameters.
		return unchecked(fmt.Errorf("nothing lists what the kernel has built in, and these are not loaded: %s", names)).
			fix("run `modprobe -a %s`", names)
	case disabled == "1":
		return failf("not loaded, and kernel.modules_disabled is set: %s", names).fix("list them in /etc/modules-load.d, and reboot")
	}
	return failf("neither built in nor loadable: %s", names).fix("install the modules of kernel %s, or boot a kernel that has them", release)
}

// moduleList returns the names in a file whose lines start like "kernel/net/sched/cls_u32.ko.xz".
func (c Config) moduleList(release, file string) (names []string) {
	text, _ := c.read("lib/modules", release, file)
	for line := range strings.Lines(text) {
		if file, _, found := strings.Cut(line, ".ko"); found {
			names = append(names, strings.ReplaceAll(path.Base(file), "-", "_"))
		}
	}
	return names
}

// kernelOptions returns the kernel's build configuration, or nothing if the host keeps none.
func (c Config) kernelOptions(release string) string {
	if text, err := readGzip(c.path("proc/config.gz")); err == nil {
		return text
	}
	text, _ := c.read("boot", "config-"+release)
	return text
}

func readGzip(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	plain, err := gzip.NewReader(file)
	if err != nil {
		return "", err
	}
	data, err := io.ReadAll(io.LimitReader(plain, maxKernelConfigBytes))
	return string(data), errors.Join(err, plain.Close())
}
