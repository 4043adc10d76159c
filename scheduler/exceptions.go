package scheduler

import (
	"errors"
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/rpc"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/signing"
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
		MinIsolation: c.MinIsolation, MinIsolationExpires: c.Exceptions.MinIsolationExpires, Lasting: c.lastingWeakenings(),
		Owner: audit.Printable(c.Exceptions.Owner, maxAccountBytes), Purpose: audit.Printable(c.Exceptions.Purpose, maxAccountBytes),
	}
}

// lastingWeakenings compares a completed Config with the defaults, which are valid.
func (c *Config) lastingWeakenings() (found []rpc.Weakening) {
	add := func(applies bool, kind, setting string, set, usual any) {
		if applies {
			found = append(found, rpc.Weakening{Kind: kind, Detail: fmt.Sprintf("%s %v, and not %v", setting, set, usual)})
		}
	}
	var keys signing.Config
	_ = keys.Complete()
	certificates, _ := nodesync.CertificateLifetime(0)
	trail := DefaultAuditLimits()
	add(c.Lease > defaultLease, api.ExceptionLongLease, "a node that is cut off runs on for", c.Lease, defaultLease)
	add(c.NodeCertificateLifetime > certificates, api.ExceptionLongLivedKeys, "a node's certificate lasts", c.NodeCertificateLifetime, certificates)
	add(c.Signing.RotateEvery > keys.RotateEvery, api.ExceptionLongLivedKeys, "a key signs identities for", c.Signing.RotateEvery, keys.RotateEvery)
	add(c.Signing.RefreshHint > keys.RefreshHint, api.ExceptionLongLivedKeys, "verifiers refresh their keys every", c.Signing.RefreshHint, keys.RefreshHint)
	add(c.AuditLimits.Age < trail.Age, api.ExceptionShortAudit, "audit records are kept for", c.AuditLimits.Age, trail.Age)
	add(c.AuditLimits.Bytes < trail.Bytes, api.ExceptionShortAudit, "the audit trail is limited to", fleet.FormatSize(c.AuditLimits.Bytes>>20), fleet.FormatSize(trail.Bytes>>20))
	return found
}
