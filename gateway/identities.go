package gateway

import (
	"context"
	"crypto/tls"
	"maps"
	"slices"
	"sync"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// svidMargin is the least life that an SVID has left when it is used, for slow requests and clocks that run apart.
	svidMargin  = time.Minute
	sweepPeriod = time.Minute
)

// identities asks the servers for the SVIDs that the proxy shows to origins, and keeps them until they
// are about to expire or their session is held.
type identities struct {
	servers bulkheadv1connect.IdentityServiceClient

	mu sync.Mutex
	// places has every session that may use the gateway, and svids those that have needed one lately.
	places map[string]place
	svids  map[string]map[svidKey]*svid
	held   map[fleet.Scope]bool
	// origins are the destinations' URLs, which are the audiences of JWTs.
	origins map[string]string
	swept   time.Time
}

type place struct{ pool, node string }

type svidKey struct {
	destination string
	x509        bool
}

// svid is being fetched until ready closes, and is never changed after that.
type svid struct {
	ready       chan struct{}
	token       string
	certificate *tls.Certificate
	expires     time.Time
	err         error
}

func (s *svid) spent() bool {
	select {
	case <-s.ready:
		return s.err != nil || time.Until(s.expires) < svidMargin
	default:
		return false
	}
}

func newIdentities(servers bulkheadv1connect.IdentityServiceClient) *identities {
	return &identities{servers: servers, places: map[string]place{}, svids: map[string]map[svidKey]*svid{}}
}

// JWT returns a session's JWT-SVID for a destination.
func (i *identities) JWT(ctx context.Context, session, destination string) (string, error) {
	got, err := i.get(ctx, session, svidKey{destination: destination}, func(ctx context.Context, into *svid) error {
		issued, err := i.servers.IssueJWTSVID(ctx, &pb.IssueJWTSVIDRequest{Session: session, Destination: destination})
		into.token, into.expires = issued.GetToken(), issued.GetExpiresAt().AsTime()
		return err
	})
	if err != nil {
		return "", err
	}
	return got.token, nil
}

// X509 returns a session's X.509-SVID for a destination, with a key that was made for it alone.
func (i *identities) X509(ctx context.Context, session, destination string) (*tls.Certificate, error) {
	got, err := i.get(ctx, session, svidKey{destination: destination, x509: true}, func(ctx context.Context, into *svid) (err error) {
		if into.certificate, err = i.issueX509(ctx, session, destination); err == nil {
			into.expires = into.certificate.Leaf.NotAfter
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return got.certificate, nil
}

func (i *identities) issueX509(ctx context.Context, session, destination string) (*tls.Certificate, error) {
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	csr, err := pki.NewCSR(key)
	if err != nil {
		return nil, err
	}
	issued, err := i.servers.IssueX509SVID(ctx, &pb.IssueX509SVIDRequest{Session: session, Destination: destination, Csr: string(csr)})
	if err != nil {
		return nil, err
	}
	chain, err := pki.ParseCertificates([]byte(issued.GetChain()))
	if err != nil {
		return nil, err
	}
	certificate := &tls.Certificate{PrivateKey: key, Leaf: chain[0]}
	for _, link := range chain {
		certificate.Certificate = append(certificate.Certificate, link.Raw)
	}
	return certificate, nil
}

// get lets concurrent requests share one call, which does not end with the first of them.
func (i *identities) get(ctx context.Context, session string, key svidKey, fetch func(context.Context, *svid) error) (*svid, error) {
	i.mu.Lock()
	i.sweep()
	entry := i.svids[session][key]
	if entry == nil || entry.spent() {
		entry = &svid{ready: make(chan struct{})}
		if i.svids[session] == nil {
			i.svids[session] = map[svidKey]*svid{}
		}
		i.svids[session][key] = entry
		go func() {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lease.CallTimeout)
			defer cancel()
			entry.err = fetch(ctx, entry)
			close(entry.ready)
		}()
	}
	i.mu.Unlock()
	select {
	case <-entry.ready:
		return entry, entry.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// sweep needs the lock.
func (i *identities) sweep() {
	if time.Since(i.swept) < sweepPeriod {
		return
	}
	i.swept = time.Now()
	maps.DeleteFunc(i.svids, func(_ string, svids map[svidKey]*svid) bool {
		maps.DeleteFunc(svids, func(_ svidKey, entry *svid) bool { return entry.spent() })
		return len(svids) == 0
	})
}

// apply drops the SVIDs of whatever an update holds or ends. Relying parties may have heard that they are revoked.
func (i *identities) apply(update *wire.FollowResponse) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if update.GetSnapshot() {
		clear(i.places)
	}
	// Before a snapshot a hold may have come and gone, and new roots may mean that a key was withdrawn.
	if update.GetSnapshot() || len(update.GetEgress().GetX509Roots()) > 0 {
		clear(i.svids)
	}
	for _, session := range update.GetEgress().GetSessions() {
		i.places[session.GetId()] = place{session.GetPool(), session.GetNode()}
		delete(i.svids, session.GetId())
	}
	for _, id := range update.GetEgress().GetRemovedSessions() {
		delete(i.places, id)
		delete(i.svids, id)
	}
	if policy := update.GetEgress().GetPolicy(); policy != nil {
		i.applyOrigins(policy)
	}

	held, grown := map[fleet.Scope]bool{}, false
	for _, scope := range update.GetHeld() {
		held[fleet.ScopeOf(scope)], grown = true, grown || !i.held[fleet.ScopeOf(scope)]
	}
	if i.held = held; grown {
		maps.DeleteFunc(i.svids, func(session string, _ map[svidKey]*svid) bool {
			scopes := fleet.ScopesOver(session, i.places[session].pool, i.places[session].node)
			return slices.ContainsFunc(scopes[:], func(scope fleet.Scope) bool { return held[scope] })
		})
	}
}

// applyOrigins keeps a JWT for a destination's former URL from being sent to its new one.
func (i *identities) applyOrigins(policy *wire.EgressPolicy) {
	origins := map[string]string{}
	for _, destination := range policy.GetDestinations() {
		origins[destination.GetTenant()+"/"+destination.GetName()] = destination.GetUrl()
	}
	moved := map[string]bool{}
	for name, origin := range i.origins {
		if origins[name] != origin {
			moved[fleet.TenantOf(name)] = true
		}
	}
	if i.origins = origins; len(moved) > 0 {
		maps.DeleteFunc(i.svids, func(session string, _ map[svidKey]*svid) bool { return moved[fleet.TenantOf(i.places[session].pool)] })
	}
}
