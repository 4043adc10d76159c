package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"k8s.io/utils/cpuset"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/doctor"
)

// A Finding is the result of one of Doctor's checks.
type Finding struct {
	Check string `json:"check"`
	// Status is "ok", "warn" or "fail".
	Status string `json:"status"`
	Seen   string `json:"seen"`
	// Fix is empty if there is nothing to do, or if Seen is an error that names the fix itself.
	Fix string `json:"fix,omitempty"`
}

// Failed reports whether the host is unfit by this check.
func (f Finding) Failed() bool { return f.Status == string(doctor.Fail) }

// Message is what was seen, and then the fix.
func (f Finding) Message() string { return doctor.Finding{Seen: f.Seen, Fix: f.Fix}.Message() }

// Doctor judges this host for a node with the given runtime, data directory and CPUs; it ignores
// the rest of config. Without root, what it cannot check is a warning.
func Doctor(ctx context.Context, config Config) (findings []Finding) {
	for _, f := range examine(ctx, config) {
		findings = append(findings, Finding{f.Check, string(f.Status), f.Seen, f.Fix})
	}
	return findings
}

func examine(ctx context.Context, config Config) []doctor.Finding {
	runtime, err := config.resolve()
	// Whoever has yet to install Kata wants the other checks too. That of the shim repeats the error.
	if err != nil && (runtime.Runtime != runtimeKata || !errors.Is(err, fs.ErrNotExist)) {
		return []doctor.Finding{{Check: "runtime", Status: doctor.Fail, Seen: err.Error()}}
	}
	share := doctor.Finding{Check: "capacity", Status: doctor.OK}
	capacity, err := readCapacity("/", config)
	reserved := wire.Convert[int](capacity.GetReserved())
	switch forSessions := len(capacity.GetCpus()) - len(reserved); {
	case err != nil:
		share.Status, share.Seen, reserved = doctor.Fail, err.Error(), config.ReservedCPUs
	case len(reserved) == 0:
		share.Seen = fmt.Sprintf("CPUs for sessions: all %d", forSessions)
	default:
		share.Seen = fmt.Sprintf("CPUs for sessions: %d; reserved for the host: %s", forSessions, cpuset.New(reserved...))
	}
	return append(doctor.Examine(ctx, doctor.Config{
		Runtime: runtime.Runtime, DataDir: config.DataDir, Accel: runtime.Accel, ReservedCPUs: reserved,
		Containerd: runtime.Containerd, KataShim: runtime.KataShim, KataConfig: runtime.KataConfig,
	}), examineScanner(), share)
}
