package pki

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/spiffetls/tlsconfig"

	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
)

// NodeToServer dials any server of the cluster. A node that is still joining passes nil for own.
func NodeToServer(root *x509.Certificate, own *tls.Certificate) *tls.Config {
	config := peerConfig(root, serverID)
	if own != nil {
		config.Certificates = []tls.Certificate{*own}
	}
	return config
}

// ServerToNode dials one node and no other, whoever has its address.
func ServerToNode(root *x509.Certificate, own tls.Certificate, node Node) *tls.Config {
	config := peerConfig(root, func(td spiffeid.TrustDomain) (spiffeid.ID, error) { return nodeID(td, node.Name) })
	config.Certificates = []tls.Certificate{own}
	config.VerifyConnection = func(conn tls.ConnectionState) error {
		if peer, _ := NodeOf(conn.PeerCertificates[0]); peer != node {
			return errors.New("the certificate is that of an earlier node of this name")
		}
		return nil
	}
	return config
}

// NodeListener admits the cluster's servers only, so no node can reach another's sessions.
// Every handshake calls own.
func NodeListener(root *x509.Certificate, own func() *tls.Certificate) *tls.Config {
	config := peerConfig(root, serverID)
	config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return own(), nil }
	config.ClientAuth = tls.RequireAnyClientCert
	// A resumed session would skip VerifyPeerCertificate.
	config.SessionTicketsDisabled = true
	return config
}

// ServerListener serves clients, which bring a token, and nodes, which bring a certificate. One
// that is given must chain to the root, and then shows in the connection's VerifiedChains.
// Every handshake calls own, so a renewed certificate takes effect at once.
func ServerListener(root *x509.Certificate, own func() *tls.Certificate) *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(root)
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		NextProtos: []string{"h2", "http/1.1"},
		ClientAuth: tls.VerifyClientCertIfGiven,
		ClientCAs:  roots,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			if certificate := own(); certificate != nil {
				return certificate, nil
			}
			return nil, errors.New("cannot serve TLS: the server has no certificate yet")
		},
	}
}

// A namer gives the ID that a peer must have in a trust domain.
type namer func(spiffeid.TrustDomain) (spiffeid.ID, error)

// peerConfig accepts one SPIFFE ID in the root's trust domain. If there is no such ID, every
// handshake fails and says why.
func peerConfig(root *x509.Certificate, peerID namer) *tls.Config {
	verify, err := peerVerifier(root, peerID)
	if err != nil {
		verify = func([][]byte, [][]*x509.Certificate) error { return fmt.Errorf("cannot verify the peer: %w", err) }
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13,
		NextProtos: []string{"h2"},
		// This turns off the check by host name. VerifyPeerCertificate checks the chain and the ID.
		InsecureSkipVerify:    true,
		VerifyPeerCertificate: verify,
	}
}

func peerVerifier(root *x509.Certificate, peerID namer) (func([][]byte, [][]*x509.Certificate) error, error) {
	td, err := authority.TrustDomain(root)
	if err != nil {
		return nil, err
	}
	peer, err := peerID(td)
	if err != nil {
		return nil, err
	}
	roots := x509bundle.FromX509Authorities(td, []*x509.Certificate{root})
	return tlsconfig.VerifyPeerCertificate(roots, tlsconfig.AuthorizeID(peer)), nil
}
