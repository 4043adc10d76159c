package pki

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
)

const (
	gatewayPathPrefix = "/gateway/"

	// BeckonName is the server name that tells a server's call to a gateway from a node's tunnel.
	BeckonName = "beckon.bulkhead.invalid"
)

// Gateway is who a gateway's certificate says that it is, whatever its key.
type Gateway struct {
	Name string
	// Enrolment stands for one join, as a node's does.
	Enrolment string
}

// IssueGateway certifies a gateway's key as spiffe://DOMAIN/gateway/NAME.
func (ca *CA) IssueGateway(gateway Gateway, pub crypto.PublicKey, now time.Time, lifetime time.Duration) (certDER []byte, err error) {
	certDER, err = ca.issueEnrolled(gateway.id, gateway.Enrolment, pub, now, lifetime)
	if err != nil {
		return nil, fmt.Errorf("cannot issue a certificate for gateway %q: %w", gateway.Name, err)
	}
	return certDER, nil
}

// GatewayOf says which gateway a leaf belongs to, if any. The caller must have verified the leaf
// against the cluster's root.
func GatewayOf(leaf *x509.Certificate) (Gateway, bool) {
	holder, ok := enrolledAs(gatewayPathPrefix, leaf)
	return Gateway(holder), ok
}

// NodeToGateway dials one gateway and no other, as the session and destination that svid names.
func NodeToGateway(root *x509.Certificate, gateway Gateway, svid *tls.Certificate) *tls.Config {
	config := gateway.dialer(root, svid)
	config.NextProtos = []string{"http/1.1"}
	return config
}

// ServerToGateway dials one gateway and no other, to beckon it.
func ServerToGateway(root *x509.Certificate, own tls.Certificate, gateway Gateway) *tls.Config {
	config := gateway.dialer(root, &own)
	config.ServerName = BeckonName
	return config
}

func (g Gateway) dialer(root *x509.Certificate, own *tls.Certificate) *tls.Config {
	config := peerConfig(root, g.id)
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own, nil }
	config.VerifyConnection = func(conn tls.ConnectionState) error {
		if peer, _ := GatewayOf(conn.PeerCertificates[0]); peer != g {
			return errors.New("the certificate is that of an earlier gateway of this name")
		}
		return nil
	}
	return config
}

func (g Gateway) id(td spiffeid.TrustDomain) (spiffeid.ID, error) {
	return enrolledID(td, gatewayPathPrefix, g.Name)
}
