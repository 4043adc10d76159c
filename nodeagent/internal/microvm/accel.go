package microvm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm/bootspec"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

const (
	kvmDevice = "/dev/kvm"
	// probeTimeout is many times what a boot takes where KVM works.
	probeTimeout = 15 * time.Second
	// patientProbeTimeout applies when there is no falling back to emulation. KVM on a host that is
	// itself emulated works, but needs longer than probeTimeout.
	patientProbeTimeout = 90 * time.Second
	// probeKillTimeout bounds the wait for a killed probe, which a broken KVM might never let go.
	probeKillTimeout = 5 * time.Second

	verdictFile   = "kvm-probe.json"
	verdictFormat = 1
)

// An accelerator is a way to run the guest's instructions.
type accelerator struct {
	isolation  vm.Isolation
	qemuArgs   []string
	kernelArgs []string
	groups     string // setpriv's option for the VMM's supplementary groups
}

func (r *Runtime) chooseAccelerator(ctx context.Context, wanted, device string) (accelerator, error) {
	if wanted == accelTCG {
		return emulation(), nil
	}
	timeout := probeTimeout
	if wanted == accelKVM {
		timeout = patientProbeTimeout
	}
	accel, err := hardware(device)
	if err == nil {
		err = r.rememberedProbe(ctx, wanted == accelKVM, func() error { return r.probe(ctx, accel, timeout) })
	}
	switch {
	case err == nil:
		return accel, nil
	case ctx.Err() != nil:
		return accelerator{}, ctx.Err()
	case wanted == accelKVM:
		return accelerator{}, fmt.Errorf("KVM is required but unusable: %w", err)
	}
	r.log.Warn().Err(err).Msg("KVM is unusable")
	return emulation(), nil
}

func emulation() accelerator {
	const guestHz = 250
	kHz := measureTSCkHz()
	return accelerator{
		isolation: vm.Emulated,
		qemuArgs:  []string{"-accel", "tcg,tb-size=32", "-cpu", "max"},
		// An emulated guest sees the host's time stamp counter. Left to measure its rate on a busy
		// host, the kernel fails, and then hangs without a word. lpj spares each further CPU the same.
		kernelArgs: []string{fmt.Sprintf("tsc_early_khz=%d", kHz), fmt.Sprintf("lpj=%d", kHz*1000/guestHz), "tsc=reliable"},
		groups:     "--clear-groups",
	}
}

// hardware checks that an unprivileged VMM could open the KVM device.
func hardware(device string) (accelerator, error) {
	accel := accelerator{isolation: vm.KVM, qemuArgs: []string{"-accel", "kvm", "-cpu", "host,-vmx,-svm"}}
	var stat unix.Stat_t
	switch err := unix.Stat(device, &stat); {
	case err != nil:
		return accel, fmt.Errorf("cannot find %s (%w); turn on virtualisation in the firmware, or nested virtualisation on the outer host", device, err)
	case stat.Mode&0o006 == 0o006:
		accel.groups = "--clear-groups"
	case stat.Mode&0o060 == 0o060 && stat.Gid != 0:
		accel.groups = fmt.Sprintf("--groups=%d", stat.Gid)
	default:
		return accel, fmt.Errorf("only root may open %s, and VMMs are unprivileged; run `chgrp kvm %[1]s && chmod 660 %[1]s`", device)
	}
	return accel, nil
}

// A verdict is the result of a probe. It holds until the host reboots.
type verdict struct {
	Format  int    `json:"format"`
	BootID  string `json:"boot_id"`
	Failure string `json:"failure,omitempty"`
}

// rememberedProbe runs probe once per boot of the host, or again after a failure if retry is set.
func (r *Runtime) rememberedProbe(ctx context.Context, retry bool, probe func() error) error {
	bootID, err := host.BootID()
	if err != nil {
		return probe()
	}
	path := filepath.Join(r.dir, verdictFile)
	current := verdict{Format: verdictFormat, BootID: bootID}
	var stored verdict
	if data, err := os.ReadFile(path); err == nil && json.Unmarshal(data, &stored) == nil &&
		stored.Format == current.Format && stored.BootID == current.BootID {
		if stored.Failure == "" {
			return nil
		} else if !retry {
			return fmt.Errorf("%s (remove %s to probe again)", stored.Failure, path)
		}
	}
	failure := probe()
	if ctx.Err() != nil {
		return ctx.Err()
	} else if failure != nil {
		current.Failure = failure.Error()
	}
	data, err := json.Marshal(current)
	if err == nil {
		err = replaceFile(path, data, 0o600)
	}
	if err != nil {
		r.log.Warn().Err(err).Msg("cannot remember the result of the KVM probe")
	}
	return failure
}

// probe boots a machine with no disk or network. On some nested hosts /dev/kvm opens, yet a guest
// spins in it for ever, so nothing less will do.
func (r *Runtime) probe(ctx context.Context, accel accelerator, timeout time.Duration) error {
	dir := filepath.Join(r.dir, "probe")
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // the next probe sweeps what is left

	// The probe has no cgroup by which to find it later, so it must die if we do.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	p, err := r.launch(r.command(accel, 1, minMemoryMiB, bootspec.ProbeArg), launchOptions{
		runDir:        dir,
		maxFileBytes:  maxStderrBytes,
		confine:       func(int) error { return nil },
		dieWithThread: true,
	})
	if err != nil {
		return err
	}
	defer p.Close()

	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("a probe boot did not finish within %s", timeout))
	defer cancel()
	select {
	case <-p.Done():
		if output := p.Console(); !bytes.Contains(output, []byte(bootspec.ProbeMarker)) {
			return vm.WithConsole(errors.New("in a probe boot the VMM "+p.Exit()), output)
		}
		return nil
	case <-ctx.Done():
	}
	_ = p.kill() // It fails only if the process has just gone.
	select {
	case <-p.Done():
		return context.Cause(ctx)
	case <-time.After(probeKillTimeout):
		return fmt.Errorf("%w, and process %d survived SIGKILL", context.Cause(ctx), p.pid)
	}
}
