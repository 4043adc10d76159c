package scheduler

import (
	"errors"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/rpc"
)

const maxAccountBytes = 1024

// Exceptions accounts for what a fleet's servers and nodes weaken. The leader's is the one in force.
type Exceptions struct {
	Owner, Purpose string
	// MinIsolationExpires is when MinIsolation goes back to "kvm": never, if zero.
	MinIsolationExpires time.Time
}

func (c *Config) checkExceptions() error {
	if !c.Exceptions.MinIsolationExpires.IsZero() && c.MinIsolation == api.IsolationKVM {
		return errors.New("cannot use --min-isolation-expires: the fleet demands kvm already; leave it out")
	}
	return nil
}

func (c *Config) weakenings() rpc.Settings {
	return rpc.Settings{
		MinIsolation: c.MinIsolation, MinIsolationExpires: c.Exceptions.MinIsolationExpires, Lease: c.Lease, DefaultLease: defaultLease,
		Owner: audit.Printable(c.Exceptions.Owner, maxAccountBytes), Purpose: audit.Printable(c.Exceptions.Purpose, maxAccountBytes),
	}
}
