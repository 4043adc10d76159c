// Package pki is the cluster's own certificate authority, and the TLS between servers and nodes.
//
// Its root is not the one that signs sessions' SVIDs, so no session can pass as a node or a server.
// Servers are spiffe://DOMAIN/server, nodes spiffe://DOMAIN/node/NAME, and gateways spiffe://DOMAIN/gateway/NAME.
package pki

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
)

const (
	serverPath     = "/server"
	nodePathPrefix = "/node/"

	serverLifetime = 365 * 24 * time.Hour
	// leafBackdate lets a peer whose clock is behind accept a new certificate.
	leafBackdate = time.Hour

	maxHostBytes = 253
)

var hostPattern = regexp.MustCompile(`^(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*$`)

// CA signs the certificates of servers and nodes. It is safe for concurrent use.
type CA struct {
	authority *authority.Authority
}

// NewCA makes a root that lasts ten years, and returns it and its PKCS#8 key as DER.
func NewCA(td spiffeid.TrustDomain, now time.Time) (certDER, keyDER []byte, err error) {
	certDER, keyDER, err = authority.NewRoot(td, "Bulkhead cluster CA", now)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot create the cluster's CA: %w", err)
	}
	return certDER, keyDER, nil
}

// LoadCA takes what [NewCA] returned.
func LoadCA(certDER, keyDER []byte) (*CA, error) {
	loaded, err := authority.Load(certDER, keyDER)
	if err != nil {
		return nil, fmt.Errorf("cannot load the cluster's CA: %w", err)
	}
	return &CA{loaded}, nil
}

// Certificate returns the root, which the caller must not change.
func (ca *CA) Certificate() *x509.Certificate { return ca.authority.Root() }

// TrustDomain is the root's.
func (ca *CA) TrustDomain() spiffeid.TrustDomain { return ca.authority.TrustDomain() }

// IssueServer makes a key, and a certificate for a server that clients reach by the given DNS
// names and IP addresses. It lasts a year.
func (ca *CA) IssueServer(hosts []string, now time.Time) (tls.Certificate, error) {
	certificate, err := ca.issueServer(hosts, now)
	if err != nil {
		return tls.Certificate{}, fmt.Errorf("cannot issue the server's certificate: %w", err)
	}
	return certificate, nil
}

func (ca *CA) issueServer(hosts []string, now time.Time) (tls.Certificate, error) {
	id, err := serverID(ca.authority.TrustDomain())
	if err != nil {
		return tls.Certificate{}, err
	}
	key, err := NewKey()
	if err != nil {
		return tls.Certificate{}, err
	}
	leaf := newLeaf(id, key.Public(), now, serverLifetime)
	for _, host := range slices.Compact(slices.Sorted(slices.Values(hosts))) {
		name := strings.TrimSuffix(host, ".")
		if address, err := netip.ParseAddr(host); err == nil {
			leaf.IPAddresses = append(leaf.IPAddresses, address.AsSlice())
		} else if len(name) <= maxHostBytes && hostPattern.MatchString(name) {
			leaf.DNSNames = append(leaf.DNSNames, strings.ToLower(name))
		} else {
			return tls.Certificate{}, fmt.Errorf("%q is neither a DNS name nor an IP address; give it without scheme or port", host)
		}
	}
	signed, err := ca.authority.Sign(leaf, now)
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.Certificate{Certificate: [][]byte{signed.Raw}, PrivateKey: key, Leaf: signed}, nil
}

// Node is who a node's certificate says that it is, whatever its key.
type Node struct {
	Name string
	// Enrolment stands for one join. A removed node's certificate stays valid while its name is reused.
	Enrolment string
}

// IssueNode certifies a node's key. The certificate has no host name, so no client takes the node for a server.
func (ca *CA) IssueNode(node Node, pub crypto.PublicKey, now time.Time, lifetime time.Duration) (certDER []byte, err error) {
	certDER, err = ca.issueEnrolled(func(td spiffeid.TrustDomain) (spiffeid.ID, error) { return nodeID(td, node.Name) }, node.Enrolment, pub, now, lifetime)
	if err != nil {
		return nil, fmt.Errorf("cannot issue a certificate for node %q: %w", node.Name, err)
	}
	return certDER, nil
}

func (ca *CA) issueEnrolled(name namer, enrolment string, pub crypto.PublicKey, now time.Time, lifetime time.Duration) ([]byte, error) {
	id, err := name(ca.authority.TrustDomain())
	if err != nil {
		return nil, err
	}
	leaf := newLeaf(id, pub, now, lifetime)
	leaf.Serial = enrolment
	signed, err := ca.authority.Sign(leaf, now)
	if err != nil {
		return nil, err
	}
	return signed.Raw, nil
}

// NodeOf says which node a leaf belongs to, if any. The caller must have verified the leaf
// against the cluster's root.
func NodeOf(leaf *x509.Certificate) (Node, bool) { return enrolledAs(nodePathPrefix, leaf) }

func enrolledAs(pathPrefix string, leaf *x509.Certificate) (Node, bool) {
	if leaf == nil || leaf.IsCA {
		return Node{}, false
	}
	id, err := x509svid.IDFromCert(leaf)
	if err != nil {
		return Node{}, false
	}
	name, ok := strings.CutPrefix(id.Path(), pathPrefix)
	if !ok || strings.Contains(name, "/") {
		return Node{}, false
	}
	return Node{Name: name, Enrolment: leaf.Subject.SerialNumber}, true
}

// Lifetime returns how long a leaf had to run when it was issued, and at least a second.
func Lifetime(leaf *x509.Certificate) time.Duration {
	return max(leaf.NotAfter.Sub(leaf.NotBefore)-leafBackdate, time.Second)
}

// IsServer reports whether a leaf is a server's. The caller must have verified it against the cluster's root.
func IsServer(leaf *x509.Certificate) bool {
	id, err := x509svid.IDFromCert(leaf)
	return err == nil && !leaf.IsCA && id.Path() == serverPath
}

func newLeaf(id spiffeid.ID, pub crypto.PublicKey, now time.Time, lifetime time.Duration) authority.Leaf {
	return authority.Leaf{ID: id, PublicKey: pub, NotBefore: now.Add(-leafBackdate), NotAfter: now.Add(lifetime)}
}

func serverID(td spiffeid.TrustDomain) (spiffeid.ID, error) {
	return spiffeid.FromPath(td, serverPath)
}

func nodeID(td spiffeid.TrustDomain, name string) (spiffeid.ID, error) {
	return enrolledID(td, nodePathPrefix, name)
}

func enrolledID(td spiffeid.TrustDomain, pathPrefix, name string) (spiffeid.ID, error) {
	if err := spiffeid.ValidatePathSegment(name); err != nil {
		return spiffeid.ID{}, err
	}
	return spiffeid.FromPath(td, pathPrefix+name)
}
