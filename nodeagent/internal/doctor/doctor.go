// Package doctor judges whether a host can run sessions and keep the promises made about them.
//
// A check fails if sessions cannot run or lose a protection that the node claims to give, and warns
// of what only weakens isolation. What could not be checked is a warning too, never ok.
package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// The values of Config.Runtime.
const (
	runtimeKata    = "kata"
	runtimeMicroVM = "microvm"
	runtimeRunc    = "runc"
)

// Config describes the node to judge.
type Config struct {
	// Sysroot holds sys, proc, dev and lib/modules. The default is /. Other paths are not under it.
	Sysroot string
	// Runtime is "kata", "microvm" or "runc", never "auto".
	Runtime string
	// DataDir need not exist yet.
	DataDir string

	// Blockers needs none of the following.

	Accel                            string
	Containerd, KataShim, KataConfig string
	// AssetDir and GuestBinary default as in microvm.Config.
	AssetDir, GuestBinary string
	// ReservedCPUs is every thread of the cores that are kept for the host.
	ReservedCPUs []int
}

// Status is the verdict of a check.
type Status string

// The verdicts, from best to worst.
const (
	OK   Status = "ok"
	Warn Status = "warn"
	Fail Status = "fail"
)

// A Finding is the result of one check.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Seen   string `json:"seen"`
	// Fix is empty if there is nothing to do, or if Seen is an error that names the fix itself.
	Fix string `json:"fix,omitempty"`
}

// Failed reports whether the host is unfit by this check.
func (f Finding) Failed() bool { return f.Status == Fail }

// Message is what was seen, and then the fix.
func (f Finding) Message() string {
	if f.Fix == "" {
		return f.Seen
	}
	return f.Seen + "; " + f.Fix
}

func okf(format string, args ...any) Finding {
	return Finding{Status: OK, Seen: fmt.Sprintf(format, args...)}
}

func warnf(format string, args ...any) Finding {
	return Finding{Status: Warn, Seen: fmt.Sprintf(format, args...)}
}

func failf(format string, args ...any) Finding {
	return Finding{Status: Fail, Seen: fmt.Sprintf(format, args...)}
}

func (f Finding) fix(format string, args ...any) Finding {
	f.Fix = fmt.Sprintf(format, args...)
	return f
}

func unchecked(cause error) Finding {
	f := warnf("not checked: %v", cause)
	if errors.Is(cause, os.ErrPermission) {
		return f.fix("run as root")
	}
	return f
}

// Blockers returns why the node must take no new work, or nil. It only reads a few small files, so
// it can run at every lease renewal.
func Blockers(c Config) error {
	findings := []Finding{c.cgroups(), c.dataDir()}
	if c.Runtime == runtimeKata {
		findings = append(findings, c.kvmDevice())
	}
	var reasons []string
	for _, f := range findings {
		if f.Failed() {
			reasons = append(reasons, f.Message())
		}
	}
	if len(reasons) == 0 {
		return nil
	}
	return errors.New(strings.Join(reasons, "; also, "))
}

func (c Config) path(elements ...string) string {
	return filepath.Join(cmp.Or(c.Sysroot, "/"), filepath.Join(elements...))
}

func (c Config) read(elements ...string) (string, error) {
	data, err := os.ReadFile(c.path(elements...))
	return strings.TrimSpace(string(data)), err
}

func (c Config) exists(elements ...string) bool {
	_, err := os.Stat(c.path(elements...))
	return err == nil
}
