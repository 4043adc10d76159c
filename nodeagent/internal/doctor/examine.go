package doctor

import "context"

// Examine runs every check that applies to the runtime. It changes no setting of the host and may
// run beside a node. A probe boot can take a quarter of a minute.
func Examine(ctx context.Context, c Config) []Finding {
	var findings []Finding
	add := func(check string, f Finding) {
		f.Check = check
		findings = append(findings, f)
	}
	add("runtime", c.runtime())
	if c.Runtime != runtimeMicroVM {
		add("containerd", c.containerd(ctx))
	}
	if c.Runtime == runtimeKata {
		kata, shim := c.shim(ctx)
		add("kata-shim", shim)
		if shim.Status != Fail {
			for _, f := range kataConfig(kata) {
				add("kata-config", f)
			}
			add("syslog", c.syslog(kata))
		}
	}
	add("programs", c.programs())
	if c.Runtime == runtimeMicroVM {
		add("guest-kernel", c.guestKernel())
	}
	add("guest-binary", c.guestBinary())
	if c.Runtime != runtimeRunc {
		add("kvm", c.kvm(c.kvmTests(ctx)))
	}
	add("cgroups", c.cgroups())
	add("modules", c.modules())
	add("ksm", c.ksm())
	add("swap", c.swap())
	add("smt", c.smt())
	add("cpu-flaws", c.vulnerabilities())
	add("kernel-threads", c.kernelThreads())
	add("interrupts", c.interrupts())
	add("data-dir", c.dataDir())
	return findings
}
