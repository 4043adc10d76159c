// Package issuer signs sessions' X.509-SVIDs and JWT-SVIDs.
//
// It keeps no state and reads no clock. Whether a session is live, and was granted the
// destination, is for the caller to decide first.
package issuer

import (
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
)

// Lifetime is how long an SVID is valid, from its backdated start to its end.
const Lifetime = 5 * time.Minute

const (
	// backdate lets a destination whose clock is behind accept a new SVID.
	backdate = 30 * time.Second
	// refreshHint tells holders of the bundle how often to fetch it again.
	refreshHint = 5 * time.Minute
)

// Issuer signs for one trust domain. It is safe for concurrent use.
type Issuer struct {
	x509   *authority.Authority
	jwt    jose.Signer
	bundle *spiffebundle.Bundle
	name   string
}

// New takes keys from [NewX509Key] and [NewJWTKey].
func New(td spiffeid.TrustDomain, x509Key, jwtKey Key) (*Issuer, error) {
	root, err := authority.Load(x509Key.Certificate, x509Key.Private)
	if err != nil {
		return nil, fmt.Errorf("cannot load the SVID root: %w", err)
	}
	if root.TrustDomain() != td {
		return nil, fmt.Errorf("cannot load the SVID root: it is for trust domain %q, not %q", root.TrustDomain(), td)
	}
	bundle := spiffebundle.FromX509Authorities(td, []*x509.Certificate{root.Root()})
	bundle.SetRefreshHint(refreshHint)

	signer, err := publishJWTKey(bundle, jwtKey)
	if err != nil {
		return nil, fmt.Errorf("cannot load the JWT key: %w", err)
	}
	return &Issuer{x509: root, jwt: signer, bundle: bundle}, nil
}

// Named returns an issuer whose tokens have this URL as their "iss", as OpenID Connect requires.
func (i *Issuer) Named(url string) *Issuer {
	named := *i
	named.name = url
	return &named
}

// publishJWTKey adds a key to the bundle, and returns a signer that uses it.
func publishJWTKey(bundle *spiffebundle.Bundle, key Key) (jose.Signer, error) {
	private, err := authority.ParseKey(key.Private)
	if err != nil {
		return nil, err
	}
	if err := bundle.AddJWTAuthority(key.ID, private.Public()); err != nil {
		return nil, err
	}
	signingKey := jose.SigningKey{Algorithm: jose.ES256, Key: jose.JSONWebKey{Key: private, KeyID: key.ID}}
	return jose.NewSigner(signingKey, new(jose.SignerOptions).WithType("JWT"))
}

// SignX509 certifies a key as that of a session towards one destination.
func (i *Issuer) SignX509(id identity.ID, pub crypto.PublicKey, now time.Time) (*x509.Certificate, error) {
	if id.Destination() == "" {
		return nil, fmt.Errorf("cannot sign an X.509-SVID: %q names no destination", id)
	}
	start, end := validity(now)
	leaf, err := i.x509.Sign(authority.Leaf{ID: id.SPIFFE(), PublicKey: pub, NotBefore: start, NotAfter: end}, now)
	if err != nil {
		return nil, fmt.Errorf("cannot sign an X.509-SVID: %w", err)
	}
	return leaf, nil
}

// SignJWT makes a token with a session as its subject, for one audience.
func (i *Issuer) SignJWT(id identity.ID, audience string, now time.Time) (token string, expires time.Time, err error) {
	start, end := validity(now)
	switch td := i.bundle.TrustDomain(); {
	case id.TrustDomain() != td:
		err = fmt.Errorf("%q is not in trust domain %s", id, td)
	case id.Destination() != "":
		err = fmt.Errorf("%s is not a bare session; a token names its destination as the audience", id)
	case audience == "":
		err = errors.New("the audience is empty")
	default:
		token, err = jwt.Signed(i.jwt).Claims(jwt.Claims{
			Issuer:   i.name,
			Subject:  id.String(),
			Audience: jwt.Audience{audience},
			IssuedAt: jwt.NewNumericDate(start),
			Expiry:   jwt.NewNumericDate(end),
		}).Serialize()
	}
	if err != nil {
		return "", time.Time{}, fmt.Errorf("cannot sign a JWT-SVID: %w", err)
	}
	return token, end, nil
}

// Bundle returns a copy of the public keys that verify the issuer's SVIDs.
func (i *Issuer) Bundle() *spiffebundle.Bundle { return i.bundle.Clone() }

// validity is in whole seconds, which is all that certificates and tokens can hold.
func validity(now time.Time) (start, end time.Time) {
	start = now.Add(-backdate).Truncate(time.Second).UTC()
	return start, start.Add(Lifetime)
}
