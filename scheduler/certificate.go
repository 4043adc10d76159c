package scheduler

import (
	"crypto/tls"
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

// toServer dials any server of the fleet.
func (c *certificate) toServer() *tls.Config {
	config := pki.NodeToServer(c.ca.Certificate(), nil)
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.current(), nil }
	return config
}

func (c *certificate) toNode(node pki.Node) *tls.Config {
	config := pki.ServerToNode(c.ca.Certificate(), *c.current(), node)
	config.Certificates = nil
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.current(), nil }
	return config
}

func (c *certificate) toGateway(gateway pki.Gateway) *tls.Config {
	return pki.ServerToGateway(c.ca.Certificate(), *c.current(), gateway)
}
