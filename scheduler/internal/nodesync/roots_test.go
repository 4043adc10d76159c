package nodesync

import (
	"crypto/rand"
	"crypto/x509"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func sure[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestAGatewayTrustsNoOtherCAUnderTheUpstream(t *testing.T) {
	domain, now := spiffeid.RequireTrustDomainFromString("fleet.test"), time.Now()
	id := sure(identity.ParseID(domain.IDString() + "/tenant/acme/pool/main/session/s/dest/tickets"))
	companyKey := sure(pki.NewKey())
	template := &x509.Certificate{IsCA: true, BasicConstraintsValid: true, NotBefore: now.Add(-time.Hour), NotAfter: now.Add(time.Hour)}
	company := sure(x509.ParseCertificate(sure(x509.CreateCertificate(rand.Reader, template, template, companyKey.Public(), companyKey))))
	// newChain returns an SVID, and the new CA under the company's that signed it.
	newChain := func() []*x509.Certificate {
		key := sure(issuer.NewX509Key(domain, now))
		public := sure(authority.ParseKey(key.Private)).Public()
		key.Certificate = sure(x509.CreateCertificate(rand.Reader, sure(x509.ParseCertificate(key.Certificate)), company, public, companyKey))
		signer := sure(issuer.New(domain, key, sure(issuer.NewJWTKey())))
		return []*x509.Certificate{sure(signer.SignX509(id, sure(pki.NewKey()).Public(), now)), sure(x509.ParseCertificate(key.Certificate))}
	}
	own, other := newChain(), newChain()

	bundle := spiffebundle.New(domain)
	for _, der := range svidRoots(&wire.Cluster{X509Keys: []*wire.SigningKey{{Certificate: own[1].Raw, Roots: [][]byte{company.Raw}}}}) {
		bundle.AddX509Authority(sure(x509.ParseCertificate(der)))
	}
	if _, err := identity.VerifyX509(own, bundle, "acme", "tickets"); err != nil {
		t.Errorf("the fleet's own SVID is refused: %v", err)
	}
	if _, err := identity.VerifyX509(other, bundle, "acme", "tickets"); err == nil {
		t.Error("another CA's SVID is accepted")
	}
}
