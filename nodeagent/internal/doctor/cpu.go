package doctor

import (
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

func (c Config) smt() Finding {
	topology, err := host.ReadTopology(c.path())
	if err != nil {
		return failf("%v", err)
	}
	cores := map[int]bool{}
	for _, cpu := range topology.CPUs {
		cores[cpu.Core] = true
	}
	switch {
	case c.virtual():
		return warnf("this host is a VM, so its %d CPUs on %d cores may share real cores in ways that it cannot see", len(topology.CPUs), len(cores)).
			fix("use bare metal, or a VM whose vCPUs are pinned to whole cores and shown with their siblings")
	case len(cores) == len(topology.CPUs):
		return okf("off: each core has one thread")
	}
	return okf("on, with %d threads on %d cores; sessions are given whole cores", len(topology.CPUs), len(cores))
}

func (c Config) virtual() bool {
	info, _ := c.read("proc/cpuinfo")
	for line := range strings.Lines(info) {
		if strings.HasPrefix(line, "flags") {
			return slices.Contains(strings.Fields(line), "hypervisor")
		}
	}
	kind, _ := c.read("sys/hypervisor/type")
	return kind != ""
}

// withinCore are the flaws that leak only what has passed through the attacker's own core. Owning
// the core keeps a running neighbour out of reach, but not what the host handles there.
// Any other flaw, known or not, is taken to reach further.
var withinCore = map[string]bool{
	"gather_data_sampling":   true,
	"mds":                    true,
	"reg_file_data_sampling": true,
	"tsa":                    true,
	"tsx_async_abort":        true,
}

func (c Config) vulnerabilities() Finding {
	const dir = "sys/devices/system/cpu/vulnerabilities"
	entries, err := os.ReadDir(c.path(dir))
	if err != nil {
		return unchecked(err)
	}
	const (
		beyondCore = "unmitigated, and whole cores do not help"
		ownCore    = "unmitigated, and whole cores shield other sessions but not the host"
		unknown    = "in an unknown state"
	)
	open := map[string][]string{}
	var siblings []string
	for _, entry := range entries {
		name := entry.Name()
		text, err := c.read(dir, name)
		if err != nil {
			return unchecked(err)
		}
		text = strings.ToLower(text)
		// A leak to the core's other thread reaches only the same session or a related one.
		rest := strings.NewReplacer("smt vulnerable", "", "smt host state unknown", "").Replace(text)
		switch exposed := strings.Contains(rest, "vulnerable"); {
		case exposed && withinCore[name]:
			open[ownCore] = append(open[ownCore], name)
		case exposed:
			open[beyondCore] = append(open[beyondCore], name)
		case strings.HasPrefix(rest, "unknown"):
			open[unknown] = append(open[unknown], name)
		case rest != text:
			siblings = append(siblings, name)
		}
	}

	var seen []string
	fix := "update the kernel and the microcode, and remove boot options that turn mitigations off"
	if option := c.bootOption("mitigations"); option == "off" || strings.Contains(option, "no_guest_") {
		seen, fix = append(seen, "booted with mitigations="+option), "boot without that option"
	}
	for _, kind := range slices.Backward(slices.Sorted(maps.Keys(open))) {
		seen = append(seen, kind+": "+strings.Join(open[kind], " "))
	}
	switch {
	case len(seen) > 0:
		return warnf("%s", strings.Join(seen, "; ")).fix("%s", fix)
	case len(siblings) > 0:
		return okf("mitigated except between a core's threads, which strangers never share: %s", strings.Join(siblings, " "))
	}
	return okf("the CPU is not affected, or the kernel mitigates")
}

// bootOption returns the last value that the kernel was given for an option.
func (c Config) bootOption(name string) (value string) {
	line, _ := c.read("proc/cmdline")
	for word := range strings.FieldsSeq(line) {
		if word == "--" {
			break // The rest is for init.
		}
		if given, found := strings.CutPrefix(word, name+"="); found {
			value = given
		}
	}
	return value
}
