// Package uplink enrols a node or a gateway, and keeps it able to reach the servers: it follows their
// addresses as they change, and replaces its key and certificate before they expire.
package uplink

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

// Config describes a node that has joined.
type Config struct {
	// Enrolment's key, certificate and servers belong to Run for as long as that runs.
	Enrolment *wire.Enrolment
	// Save stores the enrolment whole, or not at all.
	Save func(*wire.Enrolment) error
	// Servers are the configured addresses, as HOST:PORT. They are never forgotten.
	Servers []string
	Log     zerolog.Logger
}

// Link is safe for concurrent use. It implements wireconnect.BeckonServiceHandler.
type Link struct {
	// Sync, Trail and Identity reach whichever server answers.
	Trail    wireconnect.TrailServiceClient
	Sync     wireconnect.SyncServiceClient
	Identity bulkheadv1connect.IdentityServiceClient
	// Approvers is for a gateway.
	Approvers wireconnect.AskServiceClient

	config Config
	root   *x509.Certificate
	own    atomic.Pointer[tls.Certificate]
	client *transport.Client
	// saving guards config.Enrolment.
	saving sync.Mutex

	mu sync.Mutex
	// learnt is sorted. Beckoned is what a leader has offered since the last renewal.
	learnt, beckoned []string
	inTouchUntil     time.Time
	relearnt         chan struct{}
}

// New does not connect until the first call.
func New(config Config) (*Link, error) {
	root, rootErr := x509.ParseCertificate(config.Enrolment.GetRoot())
	own, ownErr := keyPair(config.Enrolment.GetKey(), config.Enrolment.GetCertificate())
	if err := errors.Join(rootErr, ownErr); err != nil {
		return nil, err
	}
	l := &Link{config: config, root: root, learnt: usable(config.Enrolment.GetServers()), relearnt: make(chan struct{}, 1)}
	l.own.Store(own)
	dialer := pki.NodeToServer(root, nil)
	dialer.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return l.own.Load(), nil }
	l.client = transport.NewClient(l.addrs(), dialer)
	l.Sync = wireconnect.NewSyncServiceClient(l.client, transport.BaseURL)
	l.Approvers = wireconnect.NewAskServiceClient(l.client, transport.BaseURL)
	l.Trail = wireconnect.NewTrailServiceClient(l.client, transport.BaseURL)
	l.Identity = bulkheadv1connect.NewIdentityServiceClient(l.client, transport.BaseURL)
	return l, nil
}

// Listener admits the servers only, and shows them the node's latest certificate.
func (l *Link) Listener() *tls.Config { return pki.NodeListener(l.root, l.own.Load) }

// Own returns the latest certificate with its key, which the caller must not change.
func (l *Link) Own() *tls.Certificate { return l.own.Load() }

// Close releases the connections.
func (l *Link) Close() { l.client.Close() }

// Run returns when ctx ends, or when the node is revoked or its certificate has expired.
func (l *Link) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return l.keepRotating(ctx) })
	group.Go(func() error { return l.keepServersSaved(ctx) })
	return group.Wait()
}

// save keeps a change in memory even if it cannot be stored, so that the next one carries it along.
func (l *Link) save(change func(*wire.Enrolment)) error {
	l.saving.Lock()
	defer l.saving.Unlock()
	change(l.config.Enrolment)
	return l.config.Save(l.config.Enrolment)
}
