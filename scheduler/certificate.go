package scheduler

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

const certificateRenewal = 24 * time.Hour

// certificate is the server's own. Its key is never stored: the server signs a new one daily.
type certificate struct {
	ca    *pki.CA
	hosts []string

	mu     sync.Mutex
	latest *tls.Certificate
	issued time.Time
}

func newCertificate(ca *pki.CA, hosts []string) (*certificate, error) {
	c := &certificate{ca: ca, hosts: hosts}
	return c, c.renew()
}

func (c *certificate) renew() error {
	issued, err := c.ca.IssueServer(c.hosts, time.Now())
	if err == nil {
		c.latest, c.issued = &issued, time.Now()
	}
	return err
}

func (c *certificate) current() *tls.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.issued) > certificateRenewal {
		_ = c.renew() // The old one lasts a year, and the next handshake tries again.
	}
	return c.latest
}

func (c *certificate) listener() *tls.Config {
	return pki.ServerListener(c.ca.Certificate(), c.current)
}

// toNode also checks the key, because a removed node's certificate stays valid while its name is reused.
func (c *certificate) toNode(node string, keyHash []byte) *tls.Config {
	config := pki.ServerToNode(c.ca.Certificate(), *c.current(), node)
	config.Certificates = nil
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.current(), nil }
	config.VerifyConnection = func(conn tls.ConnectionState) error {
		if hash, err := pki.KeyHash(conn.PeerCertificates[0].PublicKey); err != nil || !bytes.Equal(hash, keyHash) {
			return errors.New("the certificate is that of an earlier node of this name")
		}
		return nil
	}
	return config
}

var dnsName = regexp.MustCompile(`^(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*$`)

func isHost(host string) bool { return net.ParseIP(host) != nil || dnsName.MatchString(host) }

func (s *server) hosts() []string {
	hosts := append([]string{"localhost", "127.0.0.1", "::1"}, s.Hosts...)
	if name, err := os.Hostname(); err == nil && isHost(name) {
		hosts = append(hosts, name)
	}
	if address, ok := s.Listener.Addr().(*net.TCPAddr); ok && !address.IP.IsUnspecified() {
		hosts = append(hosts, address.IP.String())
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}
