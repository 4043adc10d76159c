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

// A Finding is the result of one of Doctor's checks. Its Status is "ok", "warn" or "fail".
type Finding = doctor.Finding

// Doctor judges this host for a node with the given runtime, data directory and CPUs; it ignores
// the rest of config. Without root, what it cannot check is a warning.
func Doctor(ctx context.Context, config Config) []Finding {
	runtime, err := config.resolve()
	// Whoever has yet to install Kata wants the other checks too. That of the shim repeats the error.
	if err != nil && (runtime.Runtime != runtimeKata || !errors.Is(err, fs.ErrNotExist)) {
		return []Finding{{Check: "runtime", Status: doctor.Fail, Seen: err.Error()}}
	}
	share := Finding{Check: "capacity", Status: doctor.OK}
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
