// Package authority makes SPIFFE roots and signs leaves with them. It is the certificate profile
// that the cluster's CA and the SVID issuer have in common; each has a root of its own.
package authority

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"net/url"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
)

const (
	organization = "Bulkhead"

	// A root lasts long because nothing rotates the cluster's yet.
	rootYears    = 10
	rootBackdate = time.Hour

	maxTrustDomainBytes = 255
)

// Authority is a root certificate with its key.
type Authority struct {
	root        *x509.Certificate
	key         crypto.Signer
	trustDomain spiffeid.TrustDomain
}

// Leaf is what to certify.
type Leaf struct {
	ID                  spiffeid.ID
	PublicKey           crypto.PublicKey
	DNSNames            []string
	IPAddresses         []net.IP
	NotBefore, NotAfter time.Time
	// Serial is the subject's serial number, which tells apart the holders of one ID.
	Serial string
}

// NewRoot makes a self-signed P-256 root, and returns it and its PKCS#8 key as DER.
func NewRoot(td spiffeid.TrustDomain, commonName string, now time.Time) (certDER, keyDER []byte, err error) {
	if td.IsZero() || len(td.Name()) > maxTrustDomainBytes {
		return nil, nil, fmt.Errorf("a trust domain has 1 to %d bytes", maxTrustDomainBytes)
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{
		// Verifiers look roots up by subject, so no two may share one.
		Subject:               pkix.Name{Organization: []string{organization}, CommonName: commonName, SerialNumber: rand.Text()},
		URIs:                  []*url.URL{td.ID().URL()},
		NotBefore:             now.Add(-rootBackdate),
		NotAfter:              now.AddDate(rootYears, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}
	if certDER, err = x509.CreateCertificate(rand.Reader, template, template, key.Public(), key); err != nil {
		return nil, nil, err
	}
	if keyDER, err = x509.MarshalPKCS8PrivateKey(key); err != nil {
		return nil, nil, err
	}
	return certDER, keyDER, nil
}

// Load takes what [NewRoot] returned, and checks that the two belong together.
func Load(certDER, keyDER []byte) (*Authority, error) {
	root, err := x509.ParseCertificate(certDER)
	if err != nil {
		return nil, err
	}
	td, err := TrustDomain(root)
	if err != nil {
		return nil, err
	}
	key, err := ParseKey(keyDER)
	if err != nil {
		return nil, err
	}
	if !key.PublicKey.Equal(root.PublicKey) {
		return nil, errors.New("the key is not the certificate's")
	}
	return &Authority{root: root, key: key, trustDomain: td}, nil
}

// TrustDomain returns the domain that a root signs for.
func TrustDomain(root *x509.Certificate) (spiffeid.TrustDomain, error) {
	if root == nil || !root.IsCA || root.KeyUsage&x509.KeyUsageCertSign == 0 {
		return spiffeid.TrustDomain{}, errors.New("the certificate is not a CA's")
	}
	id, err := x509svid.IDFromCert(root)
	if err != nil || id.Path() != "" {
		return spiffeid.TrustDomain{}, errors.New("the CA certificate names no SPIFFE trust domain")
	}
	return id.TrustDomain(), nil
}

// Root returns the root certificate, which the caller must not change.
func (a *Authority) Root() *x509.Certificate { return a.root }

// TrustDomain returns the only domain that the authority signs for.
func (a *Authority) TrustDomain() spiffeid.TrustDomain { return a.trustDomain }

// Sign makes an X.509-SVID for both server and client authentication. It ends no later than the root.
func (a *Authority) Sign(leaf Leaf, now time.Time) (*x509.Certificate, error) {
	if !leaf.ID.MemberOf(a.trustDomain) {
		return nil, fmt.Errorf("%s is not in trust domain %s", leaf.ID, a.trustDomain)
	}
	if err := CheckKey(leaf.PublicKey); err != nil {
		return nil, err
	}
	if now.Before(a.root.NotBefore) || now.After(a.root.NotAfter) {
		return nil, fmt.Errorf("the root is valid only from %s to %s; check the clock",
			a.root.NotBefore.Format(time.RFC3339), a.root.NotAfter.Format(time.RFC3339))
	}
	if leaf.NotAfter.After(a.root.NotAfter) {
		leaf.NotAfter = a.root.NotAfter
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		// No common name: curl and OpenSSL take it for a host name when a leaf has no other, so a
		// node named like a server could pass for it.
		Subject:               pkix.Name{Organization: []string{organization}, SerialNumber: leaf.Serial},
		URIs:                  []*url.URL{leaf.ID.URL()},
		DNSNames:              leaf.DNSNames,
		IPAddresses:           leaf.IPAddresses,
		NotBefore:             leaf.NotBefore,
		NotAfter:              leaf.NotAfter,
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		BasicConstraintsValid: true,
	}, a.root, leaf.PublicKey, a.key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}
