package issuer

import (
	"crypto/rand"
	"crypto/x509"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
)

// Key is a P-256 signing key in the form in which it is stored.
type Key struct {
	// ID is unique to the key. For a JWT key it is the "kid" of its tokens and in the bundle.
	ID string
	// Certificate is the root, as DER. A JWT key has none.
	Certificate []byte
	// Private is unencrypted PKCS#8 DER.
	Private []byte
}

// NewX509Key makes a key for signing X.509-SVIDs, with a root that lasts ten years.
func NewX509Key(td spiffeid.TrustDomain, now time.Time) (Key, error) {
	certificate, private, err := authority.NewRoot(td, "Bulkhead SVID root", now)
	if err != nil {
		return Key{}, fmt.Errorf("cannot create the SVID root: %w", err)
	}
	return Key{ID: rand.Text(), Certificate: certificate, Private: private}, nil
}

// NewJWTKey makes a key for signing JWT-SVIDs.
func NewJWTKey() (Key, error) {
	key, err := pki.NewKey()
	if err != nil {
		return Key{}, err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return Key{}, fmt.Errorf("cannot encode the JWT key: %w", err)
	}
	return Key{ID: rand.Text(), Private: private}, nil
}
