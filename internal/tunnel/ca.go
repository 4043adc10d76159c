package tunnel

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"time"

	"k8s.io/utils/lru"

	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
)

const (
	// A guest's clock stands still while it is paused, so every certificate is valid from before
	// the session began. They last long because a pause can, and only that one guest trusts them.
	backdate = 24 * time.Hour
	caYears  = 10

	// A guest that was granted a wildcard can ask for any number of hosts.
	maxCachedLeaves = 64
)

// CA is the authority that one session's guest trusts, and nothing else does. Its key stays on the node.
type CA struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
	keyDER      []byte
	leaves      *lru.Cache
}

// NewCA makes the authority of a session that begins at start.
func NewCA(session string, start time.Time) (*CA, error) {
	certDER, keyDER, err := newRoot(session, start)
	if err != nil {
		return nil, fmt.Errorf("cannot make the session's CA: %w", err)
	}
	return LoadCA(certDER, keyDER)
}

func newRoot(session string, start time.Time) (certDER, keyDER []byte, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"Bulkhead"}, CommonName: fmt.Sprintf("Session %.56s", session)},
		NotBefore:             start.Add(-backdate),
		NotAfter:              start.AddDate(caYears, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
	}
	if certDER, err = x509.CreateCertificate(rand.Reader, template, template, key.Public(), key); err != nil {
		return nil, nil, err
	}
	keyDER, err = x509.MarshalPKCS8PrivateKey(key)
	return certDER, keyDER, err
}

// LoadCA takes what [CA.CertificateDER] and [CA.KeyDER] returned.
func LoadCA(certDER, keyDER []byte) (*CA, error) {
	certificate, key, err := parsePair(certDER, keyDER)
	if err == nil && !certificate.IsCA {
		err = errors.New("the certificate is not a CA's")
	}
	if err != nil {
		return nil, fmt.Errorf("cannot load the session's CA: %w", err)
	}
	return &CA{certificate: certificate, key: key, keyDER: keyDER, leaves: lru.New(maxCachedLeaves)}, nil
}

// parsePair also keeps a node from handing a gateway a key that is slow to sign with.
func parsePair(certDER, keyDER []byte) (*x509.Certificate, *ecdsa.PrivateKey, error) {
	certificate, err := x509.ParseCertificate(certDER)
	if err != nil {
		return nil, nil, err
	}
	key, err := authority.ParseKey(keyDER)
	if err != nil {
		return nil, nil, err
	}
	if !key.PublicKey.Equal(certificate.PublicKey) {
		return nil, nil, errors.New("the key is not the certificate's")
	}
	return certificate, key, nil
}

// CertificateDER returns what the guest must trust.
func (ca *CA) CertificateDER() []byte { return ca.certificate.Raw }

// KeyDER returns the key as PKCS#8.
func (ca *CA) KeyDER() []byte { return ca.keyDER }

// Leaf returns a certificate, with a key of its own, for one host name or address.
func (ca *CA) Leaf(host string) (*tls.Certificate, error) {
	if leaf, ok := ca.leaves.Get(host); ok {
		return leaf.(*tls.Certificate), nil
	}
	leaf, err := ca.sign(host)
	if err != nil {
		return nil, fmt.Errorf("cannot sign a certificate for %.256q: %w", host, err)
	}
	ca.leaves.Add(host, leaf)
	return leaf, nil
}

func (ca *CA) sign(host string) (*tls.Certificate, error) {
	if !plainHost(host) {
		return nil, errors.New("it is not one host's name or address")
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"Bulkhead"}, OrganizationalUnit: []string{"Gateway"}},
		NotBefore:             ca.certificate.NotBefore,
		NotAfter:              ca.certificate.NotAfter,
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.certificate, key.Public(), ca.key)
	if err != nil {
		return nil, err
	}
	parsed, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: parsed}, nil
}
