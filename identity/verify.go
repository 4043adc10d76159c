package identity

import (
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/svid/jwtsvid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
)

const maxTokenBytes = 16 << 10

// VerifyX509 checks that a chain, leaf first, is a current SVID of one of the tenant's sessions for
// the destination. Two tenants may give destinations the same name, so both must match.
//
// A chain is public. It proves who is calling only if it came from a TLS handshake.
func VerifyX509(chain []*x509.Certificate, bundle *spiffebundle.Bundle, tenant, destination string) (ID, error) {
	id, err := verifyX509(chain, bundle, tenant, destination)
	if err != nil {
		return ID{}, fmt.Errorf("cannot verify X.509-SVID: %w", err)
	}
	return id, nil
}

func verifyX509(chain []*x509.Certificate, bundle *spiffebundle.Bundle, tenant, destination string) (ID, error) {
	if bundle == nil || tenant == "" || destination == "" {
		return ID{}, errors.New("a bundle, a tenant and a destination are required")
	}
	subject, _, err := x509svid.Verify(chain, bundle)
	if err != nil {
		return ID{}, err
	}
	id, err := sessionOf(tenant, subject.String())
	if err != nil {
		return ID{}, err
	}
	if id.destination != destination {
		return ID{}, fmt.Errorf("it is for destination %q, not %q", id.destination, destination)
	}
	return id, nil
}

// VerifyJWT checks that a token is a current SVID of one of the tenant's sessions for the audience,
// which is the destination's origin URL. Any tenant can declare a destination with that URL, so the
// tenant must match too.
func VerifyJWT(token string, bundle *spiffebundle.Bundle, tenant, audience string) (ID, error) {
	id, err := verifyJWT(token, bundle, tenant, audience)
	if err != nil {
		return ID{}, fmt.Errorf("cannot verify JWT-SVID: %w", err)
	}
	return id, nil
}

func verifyJWT(token string, bundle *spiffebundle.Bundle, tenant, audience string) (ID, error) {
	if bundle == nil || tenant == "" || audience == "" {
		return ID{}, errors.New("a bundle, a tenant and an audience are required")
	}
	if len(token) > maxTokenBytes {
		return ID{}, fmt.Errorf("it is longer than %d bytes", maxTokenBytes)
	}
	svid, err := jwtsvid.ParseAndValidate(token, bundle, []string{audience})
	if err != nil {
		return ID{}, err
	}
	// go-spiffe allows a minute's grace, which would stretch the time that a revocation can take.
	if !time.Now().Before(svid.Expiry) {
		return ID{}, errors.New("token has expired")
	}
	// Any other audience could replay the token here.
	if len(svid.Audience) != 1 {
		return ID{}, fmt.Errorf("it has %d audiences, not one", len(svid.Audience))
	}
	id, err := sessionOf(tenant, svid.ID.String())
	if err != nil {
		return ID{}, err
	}
	if id.destination != "" {
		return ID{}, fmt.Errorf("its subject %s is not a bare session", id)
	}
	return id, nil
}

func sessionOf(tenant, subject string) (ID, error) {
	id, err := parse(subject)
	if err != nil {
		return ID{}, fmt.Errorf("%s is not a session: %w", subject, err)
	}
	if id.tenant != tenant {
		return ID{}, fmt.Errorf("it belongs to tenant %q, not %q", id.tenant, tenant)
	}
	return id, nil
}
