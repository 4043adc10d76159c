package scheduler

import (
	"cmp"
	"time"

	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/signing"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/webhook"
)

// The groups of settings in a Config. Each converts to its twin in an internal package, which so stays private.

// AuditLimits say how much of the audit trail the servers keep, and for how long after it arrived.
// The leader's count. A zero is given its default.
type AuditLimits struct {
	Bytes int
	Age   time.Duration
}

// DefaultAuditLimits returns those defaults.
func DefaultAuditLimits() AuditLimits {
	return AuditLimits{Bytes: auditstore.DefaultBytes, Age: auditstore.DefaultAge}
}

// TenantLimits are what one server allows each tenant's tokens together. A zero is given its default.
type TenantLimits struct {
	CallsPerSecond int
	// OpenCalls counts streams, and other calls that have yet to be answered.
	OpenCalls int
	// BytesPerSecond slows the reading of requests, and refuses none.
	BytesPerSecond int
	// RequestBytes bounds each request but those that stream.
	RequestBytes int
	// StopsPerSecond is kept apart from the rest, for each role and each kind of stop.
	StopsPerSecond int
}

// DefaultTenantLimits returns those defaults.
func DefaultTenantLimits() TenantLimits { return TenantLimits(authz.DefaultLimits()) }

// Signing says how the keys that sign sessions' identities are made, replaced and published. It should be the
// same on every server.
type Signing struct {
	// RotateEvery is how long a key signs: a day if zero.
	RotateEvery time.Duration
	// RefreshHint is how often holders of the bundle are told to fetch it: five minutes if zero.
	RefreshHint time.Duration
	// IssuerURL is the "iss" of JWT-SVIDs, and where the discovery document is reached. With none, there is no such document.
	IssuerURL string
	// UpstreamCommand is a program that has a company's CA sign each X.509 key.
	UpstreamCommand string
	// SPIREServer, a HOST:PORT, signs them instead. SPIREAgent is the Workload API by which this server is known to it.
	SPIREServer, SPIREAgent string
}

// Nomad says how to reach the region of Nomad whose tasks are admitted. The zero value is a fleet without Nomad:
// there is no default address, and no NOMAD_* variable counts.
type Nomad struct {
	// Addr is the URL of the HTTP API.
	Addr string
	// TokenFile holds an ACL token's secret. It is read for each call, and so may be replaced.
	TokenFile string
	// CACert, ClientCert and ClientKey are the paths of PEM files. ServerName is the name in Nomad's
	// certificate, if that is not the host of Addr.
	CACert, ClientCert, ClientKey, ServerName string
	// Poll is how often the leader asks for nodes and allocations: two seconds if zero.
	Poll time.Duration
}

// Webhook says where the operator is told of trips. With no URL, nobody is.
type Webhook struct {
	URL string
	// Secret signs each delivery.
	Secret []byte
}

func (c *Config) completeGroups() error {
	return cmp.Or(
		(*auditstore.Limits)(&c.AuditLimits).Complete(),
		(*authz.Limits)(&c.TenantLimits).Complete(maxRequestBytes),
		(*signing.Config)(&c.Signing).Complete(),
		webhook.Config(c.Webhook).Check(),
	)
}
