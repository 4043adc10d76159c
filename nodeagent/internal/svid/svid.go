// Package svid asks the servers for the identities of a node's sessions, and keeps them for a while.
// Each X.509-SVID has a key of its own, which is only ever in memory.
package svid

import (
	"context"
	"crypto/tls"
	"fmt"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

const (
	// keptFor leaves whoever is handed an SVID half of its five minutes.
	keptFor = 2 * time.Minute
	// attemptTimeout lets a call get past a server that hangs.
	attemptTimeout = 2 * time.Second
	retryPause     = 200 * time.Millisecond
)

// Source is safe for concurrent use. Its calls outlast a change of leader, until their context ends.
type Source struct {
	servers bulkheadv1connect.IdentityServiceClient
	bundle  *kept[*spiffebundle.Bundle]

	mu       sync.Mutex
	sessions map[string]map[string]*identity // by session, then destination
}

type identity struct {
	x509 *kept[*tls.Certificate]
	jwt  *kept[string]
}

// New asks for nothing until it is needed.
func New(servers bulkheadv1connect.IdentityServiceClient) *Source {
	return &Source{servers: servers, bundle: newKept[*spiffebundle.Bundle](), sessions: map[string]map[string]*identity{}}
}

func (s *Source) identityOf(session, destination string) *identity {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sessions[session] == nil {
		s.sessions[session] = map[string]*identity{}
	}
	if s.sessions[session][destination] == nil {
		s.sessions[session][destination] = &identity{newKept[*tls.Certificate](), newKept[string]()}
	}
	return s.sessions[session][destination]
}

// Forget drops a session's identities, even those that are on their way. It never waits.
func (s *Source) Forget(session string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, session)
}

// X509 returns the same pointer until it has a newer SVID. The caller must not change it.
func (s *Source) X509(ctx context.Context, session, destination string) (*tls.Certificate, error) {
	return s.identityOf(session, destination).x509.get(ctx, func(ctx context.Context) (*tls.Certificate, time.Duration, error) {
		key, err := pki.NewKey()
		if err != nil {
			return nil, 0, err
		}
		csr, err := pki.NewCSR(key)
		if err != nil {
			return nil, 0, err
		}
		issued, err := s.servers.IssueX509SVID(ctx, &pb.IssueX509SVIDRequest{Session: session, Destination: destination, Csr: string(csr)})
		if err != nil {
			return nil, 0, err
		}
		chain, err := pki.ParseCertificates([]byte(issued.GetChain()))
		if err != nil {
			return nil, 0, fmt.Errorf("cannot read the SVID: %w", err)
		}
		svid := &tls.Certificate{PrivateKey: key, Leaf: chain[0]}
		for _, certificate := range chain {
			svid.Certificate = append(svid.Certificate, certificate.Raw)
		}
		return svid, min(keptFor, chain[0].NotAfter.Sub(chain[0].NotBefore)/2), nil
	})
}

// JWT returns a token whose audience is the destination's origin.
func (s *Source) JWT(ctx context.Context, session, destination string) (string, error) {
	return s.identityOf(session, destination).jwt.get(ctx, func(ctx context.Context) (string, time.Duration, error) {
		issued, err := s.servers.IssueJWTSVID(ctx, &pb.IssueJWTSVIDRequest{Session: session, Destination: destination})
		return issued.GetToken(), keptFor, err
	})
}

// Bundle is fetched again as often as it says to. The caller must not change it.
func (s *Source) Bundle(ctx context.Context) (*spiffebundle.Bundle, error) {
	return s.bundle.get(ctx, func(ctx context.Context) (*spiffebundle.Bundle, time.Duration, error) {
		published, err := s.servers.GetBundle(ctx, &pb.GetBundleRequest{})
		if err != nil {
			return nil, 0, err
		}
		domain, err := spiffeid.TrustDomainFromString(published.GetTrustDomain())
		if err != nil {
			return nil, 0, err
		}
		bundle, err := spiffebundle.Parse(domain, []byte(published.GetSpiffeBundle()))
		if err != nil {
			return nil, 0, err
		}
		if hint, ok := bundle.RefreshHint(); ok {
			return bundle, min(hint, keptFor), nil
		}
		return bundle, keptFor, nil
	})
}

// kept is a value that one caller at a time fetches for all.
type kept[T any] struct {
	turn  chan struct{}
	value T
	until time.Time
}

func newKept[T any]() *kept[T] { return &kept[T]{turn: make(chan struct{}, 1)} }

func (k *kept[T]) get(ctx context.Context, fetch func(context.Context) (T, time.Duration, error)) (none T, _ error) {
	select {
	case k.turn <- struct{}{}:
		defer func() { <-k.turn }()
	case <-ctx.Done():
		return none, ctx.Err()
	}
	for !time.Now().Before(k.until) {
		asked := time.Now()
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		value, keep, err := fetch(attempt)
		cancel()
		if err == nil {
			k.value, k.until = value, asked.Add(keep)
			break
		}
		if code := connect.CodeOf(err); code != connect.CodeUnavailable && code != connect.CodeDeadlineExceeded {
			return none, err
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return none, err
		}
	}
	return k.value, nil
}
