// Package egress is a session's way out of its gate. It gives each granted name a stand-in address,
// and tunnels connections to those to a gateway. It forwards no query, dials nothing but gateways, and
// never looks inside a connection.
//
// Only what is granted has a listener, so the kernel refuses the rest, as it does everything when no
// agent is running.
package egress

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"sync/atomic"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

// Identities has the sessions' X.509-SVIDs.
type Identities interface {
	X509(ctx context.Context, session, destination string) (*tls.Certificate, error)
	Forget(session string)
}

// Config describes one node's egress.
type Config struct {
	// Root is the fleet's CA certificate, by which gateways are known.
	Root       *x509.Certificate
	Identities Identities
	// Record is given each refusal, at a limited rate for each session.
	Record func(Refusal)
	// Audit is given the same refusals, and the lookups and connections that were allowed.
	Audit audit.Recorder
	// Observer, if set, is asked for each session's as the session is bound.
	Observer func(session string) Observer
}

// Service is a reconcile.Listener.
type Service struct {
	Config
	gateways gateways
	flows    atomic.Int64
	refusals atomic.Uint64
}

// New knows of no gateway until Learn.
func New(config Config) *Service {
	config.Audit = audit.OrDiscard(config.Audit)
	return &Service{Config: config}
}

// Learn takes the gateways from a renewal of the lease. Open tunnels stay where they are.
func (s *Service) Learn(grant *wire.RenewResponse) { s.gateways.learn(grant.GetGateways()) }

// Stats is for the node's monitors.
type Stats struct {
	Gateways, Connections int
	// Refusals counts those that were not recorded too.
	Refusals uint64
}

// Stats covers all sessions.
func (s *Service) Stats() Stats {
	return Stats{Gateways: s.gateways.count(), Connections: int(s.flows.Load()), Refusals: s.refusals.Load()}
}

// Bind makes a new session's CA, and begins to answer in its gate.
func (s *Service) Bind(bound reconcile.Bound) (reconcile.Follower, error) {
	ca, err := authorityOf(bound.Run)
	if err != nil {
		return nil, err
	}
	session, err := startSession(s, bound, ca)
	if err != nil {
		return nil, err
	}
	return session, nil
}

func authorityOf(run *wire.Run) (*tunnel.CA, error) {
	if run.GetCaCertificate() != nil {
		return tunnel.LoadCA(run.GetCaCertificate(), run.GetCaKey())
	}
	ca, err := tunnel.NewCA(run.GetAssignment().GetSession(), time.Now())
	if err != nil {
		return nil, err
	}
	run.CaCertificate, run.CaKey = ca.CertificateDER(), ca.KeyDER()
	return ca, nil
}
