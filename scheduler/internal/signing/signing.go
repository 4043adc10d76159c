// Package signing keeps the keys that sign sessions' identities: it makes them, replaces them in
// turn, and publishes their public halves.
//
// A key is published for three refresh hints before it signs, and for as long after as its SVIDs last,
// so whoever refreshes the bundle when it says to never meets a key that it lacks.
package signing

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// What keys are sealed for.
const (
	PurposeX509 = "X.509-SVID root"
	PurposeJWT  = "JWT-SVID key"
)

const hintsAhead = 3

// Config should be the same on every server.
type Config struct {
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

// Complete fills in the defaults, and refuses what could not work.
func (c *Config) Complete() error {
	c.RotateEvery, c.RefreshHint = cmp.Or(c.RotateEvery, 24*time.Hour), cmp.Or(c.RefreshHint, 5*time.Minute)
	c.IssuerURL = strings.TrimSuffix(c.IssuerURL, "/")
	issuerURL, err := url.Parse(c.IssuerURL)
	switch {
	case c.RefreshHint < time.Second || c.RefreshHint%time.Second != 0:
		return fmt.Errorf("cannot refresh the bundle every %s: give whole seconds, at least one", c.RefreshHint)
	case c.RotateEvery < max(2*c.publishAhead(), issuer.Lifetime):
		return fmt.Errorf("cannot rotate keys every %s: that must be at least %d refreshes of the bundle, and %s", c.RotateEvery, 2*hintsAhead, issuer.Lifetime)
	case c.IssuerURL != "" && (err != nil || issuerURL.Scheme != "https" || issuerURL.Host == "" || strings.ContainsAny(c.IssuerURL, "?#@")):
		return fmt.Errorf("cannot use issuer %q: write it as https://HOST[:PORT][/PATH]", c.IssuerURL)
	case (c.SPIREServer == "") != (c.SPIREAgent == ""):
		return errors.New("SPIRE as the upstream CA needs both its server's address and its agent's socket")
	case c.SPIREServer != "" && c.UpstreamCommand != "":
		return errors.New("there can be one upstream CA: SPIRE, or a command")
	}
	return nil
}

func (c *Config) publishAhead() time.Duration { return hintsAhead * c.RefreshHint }

func (c *Config) hasUpstream() bool { return c.UpstreamCommand != "" || c.SPIREServer != "" }

// Keys reads the signing keys from one server's state.
type Keys struct {
	config Config
	state  *state.Store
	ring   *keyring.Keyring
	domain spiffeid.TrustDomain

	mu     sync.Mutex
	latest *Set
}

// Set is the keys at one moment. Nothing in it may be changed.
type Set struct {
	Issuer *issuer.Issuer
	// Chain is the PEM that follows each X.509-SVID, if there is an upstream CA.
	Chain     string
	Bundle    *spiffebundle.Bundle
	Published *pb.Bundle

	sequence uint64
	pairs    []pair
}

type pair struct{ x509, jwt *wire.SigningKey }

// NewKeys takes a configuration that is complete.
func NewKeys(config Config, store *state.Store, ring *keyring.Keyring, domain spiffeid.TrustDomain) *Keys {
	return &Keys{config: config, state: store, ring: ring, domain: domain}
}

// Current returns the same Set until the keys change.
func (k *Keys) Current() (*Set, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	var cluster *wire.Cluster
	set := &Set{Bundle: spiffebundle.New(k.domain)}
	k.state.Read(func(s *state.State) { cluster, set.sequence = s.Cluster(), s.KeysSequence() })
	if k.latest != nil && k.latest.sequence == set.sequence {
		return k.latest, nil
	}
	if len(cluster.GetX509Keys()) == 0 {
		return nil, errors.New("the fleet has no signing keys yet")
	}
	for i, x509Key := range cluster.GetX509Keys() {
		if err := k.add(set, pair{x509Key, cluster.GetJwtKeys()[i]}); err != nil {
			return nil, err
		}
	}
	set.Bundle.SetRefreshHint(k.config.RefreshHint)
	set.Bundle.SetSequenceNumber(set.sequence)
	roots, rootsErr := set.Bundle.X509Bundle().Marshal()
	document, documentErr := set.Bundle.Marshal()
	if err := errors.Join(rootsErr, documentErr); err != nil {
		return nil, err
	}
	set.Published = &pb.Bundle{TrustDomain: k.domain.Name(), X509Roots: string(roots), SpiffeBundle: string(document)}
	k.latest = set
	return set, nil
}

// add publishes a pair, and makes it the signer if it is the first.
func (k *Keys) add(set *Set, p pair) error {
	x509Key, x509Err := k.unseal(PurposeX509, p.x509)
	jwtKey, jwtErr := k.unseal(PurposeJWT, p.jwt)
	if err := errors.Join(x509Err, jwtErr); err != nil {
		return err
	}
	signer, err := issuer.New(k.domain, x509Key, jwtKey)
	if err != nil {
		return err
	}
	roots, chain := p.x509.GetRoots(), slices.Concat([][]byte{p.x509.GetCertificate()}, p.x509.GetIntermediates())
	if len(roots) == 0 {
		roots, chain = chain, nil
	}
	if set.pairs = append(set.pairs, p); set.Issuer == nil {
		set.Issuer = signer.Named(k.config.IssuerURL)
		for _, der := range chain {
			set.Chain += string(pki.EncodeCertificate(der))
		}
	}
	for _, der := range roots {
		root, err := x509.ParseCertificate(der)
		if err != nil {
			return err
		}
		set.Bundle.AddX509Authority(root)
	}
	public, _ := signer.Bundle().FindJWTAuthority(jwtKey.ID)
	return set.Bundle.AddJWTAuthority(jwtKey.ID, public)
}

func (k *Keys) unseal(purpose string, key *wire.SigningKey) (issuer.Key, error) {
	private, err := k.ring.Unseal(purpose, key.GetSealedBy(), key.GetSealed())
	return issuer.Key{ID: key.GetId(), Certificate: key.GetCertificate(), Private: private}, err
}

func (k *Keys) seal(purpose string, key issuer.Key, now time.Time) *wire.SigningKey {
	sealedBy, sealed := k.ring.Seal(purpose, key.Private)
	return &wire.SigningKey{Id: key.ID, Certificate: key.Certificate, SealedBy: sealedBy, Sealed: sealed, CreatedUnixNano: now.UnixNano()}
}

// Generate makes a sealed pair of keys, and has the upstream CA certify one if there is such a CA.
func (k *Keys) Generate(ctx context.Context) (x509Key, jwtKey *wire.SigningKey, err error) {
	now := time.Now()
	forX509, x509Err := issuer.NewX509Key(k.domain, now)
	forJWT, jwtErr := issuer.NewJWTKey()
	if err := errors.Join(x509Err, jwtErr); err != nil {
		return nil, nil, err
	}
	x509Key, jwtKey = k.seal(PurposeX509, forX509, now), k.seal(PurposeJWT, forJWT, now)
	if !k.config.hasUpstream() {
		return x509Key, jwtKey, nil
	}
	private, err := authority.ParseKey(forX509.Private)
	if err != nil {
		return nil, nil, err
	}
	if err := k.certifyUpstream(ctx, private, x509Key, forX509, forJWT); err != nil {
		return nil, nil, fmt.Errorf("the upstream CA did not certify a signing key: %w", err)
	}
	return x509Key, jwtKey, nil
}
