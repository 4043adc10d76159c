package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/containerd"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm"
)

const (
	// The oldest containerd that Kata supports.
	kataMajor, kataMinor = 1, 7

	shimTimeout = 30 * time.Second
)

var (
	shimVersion = regexp.MustCompile(`version: ([^\s,]+)`)
	// writesToImage matches the versions of runtime-rs that attach the guests' image as a writable disk.
	writesToImage = regexp.MustCompile(`^(3|4\.0)\.`)
)

func (c Config) runtime() Finding {
	switch {
	case c.Runtime == runtimeRunc:
		return warnf("runc, whose sessions share the host's kernel and need --insecure-runtime").fix("use kata or microvm for anything but tests")
	case c.Runtime == runtimeMicroVM && runtime.GOARCH != "amd64":
		return failf("microvm supports only amd64, and this host is %s", runtime.GOARCH).fix("install Kata")
	}
	return okf("%s", c.Runtime)
}

func (c Config) containerd(ctx context.Context) Finding {
	address := cmp.Or(c.Containerd, containerd.DefaultAddress)
	version, err := containerd.Version(ctx, address)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return unchecked(&fs.PathError{Op: "connect to", Path: address, Err: fs.ErrPermission})
	case err != nil:
		return failf("%v", err)
	case c.Runtime != runtimeKata:
		return okf("%s answers at %s", version, address)
	}
	var major, minor int
	if _, err := fmt.Sscanf(strings.TrimPrefix(version, "v"), "%d.%d", &major, &minor); err != nil {
		return warnf("cannot tell whether version %q is %d.%d or later, as Kata needs", version, kataMajor, kataMinor).fix("install a release")
	}
	if major < kataMajor || major == kataMajor && minor < kataMinor {
		return failf("%s is older than Kata supports", version).fix("install containerd %d.%d or later", kataMajor, kataMinor)
	}
	return okf("%s answers at %s", version, address)
}

// shim runs the shim, since a file can be there and still be for another CPU or C library.
func (c Config) shim(ctx context.Context) (containerd.Kata, Finding) {
	kata, err := containerd.ResolveKata(c.KataShim, c.KataConfig)
	if err != nil {
		return kata, failf("%v", err)
	}
	ctx, cancel := context.WithTimeout(ctx, shimTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, kata.Shim, "--version")
	command.WaitDelay = time.Second
	output, err := command.Output()
	switch {
	case errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0:
		return kata, unchecked(err)
	case err != nil:
		return kata, failf("cannot run %s: %v", kata.Shim, err).fix("install Kata again, or choose another --kata-shim")
	}
	kind, version := "the Go shim", "of unknown version"
	if kata.Rust {
		kind = "runtime-rs"
	}
	if match := shimVersion.FindSubmatch(output); match != nil {
		version = string(match[1])
	}
	// A configuration that cannot be read is the next check's finding.
	if image, _ := kata.GuestImage(); kata.Rust && image != "" && writesToImage.MatchString(version) {
		return kata, failf("runtime-rs %s lets a guest write to %s, which every guest boots from", version, image).fix("install Kata 4.1 or later")
	}
	return kata, okf("%s %s, at %s", kind, version, kata.Shim)
}

// kataConfig has one finding for each setting to change.
func kataConfig(kata containerd.Kata) (findings []Finding) {
	for _, err := range containerd.CheckKataConfig(kata) {
		if errors.Is(err, fs.ErrPermission) {
			findings = append(findings, unchecked(err))
		} else {
			findings = append(findings, failf("%v", err))
		}
	}
	if len(findings) == 0 {
		return []Finding{okf("%s has the settings that a node needs", kata.Config)}
	}
	return findings
}

// syslog looks where Go's log/syslog does, and sends nothing.
func (c Config) syslog(kata containerd.Kata) Finding {
	if kata.Rust {
		return okf("runtime-rs starts without it")
	}
	for _, path := range []string{"/dev/log", "/var/run/syslog", "/var/run/log"} {
		if info, err := os.Stat(c.path(path)); err == nil && info.Mode().Type() == fs.ModeSocket {
			return okf("%s is a socket", path)
		}
	}
	return failf("there is no socket at /dev/log, and without it the Go shim starts no VM").fix("start systemd-journald or rsyslog")
}

func (c Config) programs() Finding {
	if c.Runtime == runtimeMicroVM {
		if err := microvm.CheckPrograms(); err != nil {
			return failf("%s", strings.ReplaceAll(err.Error(), "\n", "; "))
		}
		return okf("qemu-system-x86_64, setpriv and mkfs.ext4 are installed")
	}
	for _, candidate := range []string{"mkfs.ext4", c.path("usr/sbin/mkfs.ext4"), c.path("sbin/mkfs.ext4")} {
		if _, err := exec.LookPath(candidate); err == nil {
			return okf("mkfs.ext4 is installed")
		}
	}
	return failf("mkfs.ext4 is missing").fix("install the package e2fsprogs")
}

func (c Config) microvm() microvm.Config {
	return microvm.Config{AssetDir: c.AssetDir, GuestBinary: c.GuestBinary, StateDir: c.DataDir, Accel: c.Accel}
}

func (c Config) guestKernel() Finding { return usableFile(microvm.CheckKernel(c.microvm())) }

func (c Config) guestBinary() Finding {
	if runtime.GOARCH != "amd64" {
		return unchecked(errors.New("only an amd64 program can be judged"))
	}
	return usableFile(microvm.CheckGuest(c.microvm()))
}

func usableFile(path string, err error) Finding {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return unchecked(&fs.PathError{Op: "read", Path: path, Err: fs.ErrPermission})
	case err != nil:
		return failf("%v", err)
	}
	return okf("%s", path)
}

// kvmTests borrows microvm's probe boot for Kata too, where its files are at hand.
func (c Config) kvmTests(ctx context.Context) kvmTests {
	tests := kvmTests{create: createVM}
	_, noKernel := microvm.CheckKernel(c.microvm())
	_, noGuest := microvm.CheckGuest(c.microvm())
	switch {
	case os.Geteuid() != 0:
		tests.whyNoBoot = "run as root for a probe boot"
	case errors.Join(microvm.CheckPrograms(), noKernel, noGuest) != nil:
		tests.whyNoBoot = "run `make setup` for a probe boot, or start a session"
	case c.Runtime == runtimeKata && onlyForRoot(c.path("dev/kvm")):
		// Kata's VMM is root, and the probe's is not.
		tests.whyNoBoot = "run `chgrp kvm /dev/kvm && chmod 660 /dev/kvm` for a probe boot, or start a session"
	default:
		tests.boot = func() error { return microvm.ProbeKVM(ctx, c.microvm()) }
	}
	return tests
}
