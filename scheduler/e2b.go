package scheduler

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/e2b"
)

func (c *Config) checkE2B() error {
	if c.E2BListener == nil || !c.E2BPlainHTTP {
		return nil
	}
	if address, ok := c.E2BListener.Addr().(*net.TCPAddr); !ok || !address.IP.IsLoopback() {
		return fmt.Errorf("cannot serve the E2B SDKs in plain HTTP on %s: keys would cross the network unencrypted; use a loopback address, or leave out http://", c.E2BListener.Addr())
	}
	return nil
}

// serveE2B calls this server as any client would, with no certificate, so the endpoint has no rights but its callers'.
func (s *server) serveE2B(ctx context.Context) error {
	host, port, _ := net.SplitHostPort(s.Listener.Addr().String())
	if !isReachable(host) {
		host = "127.0.0.1"
	}
	fleet, err := api.NewClient(api.Config{Addrs: []string{net.JoinHostPort(host, port)}, TLS: pki.NodeToServer(s.ca.Certificate(), nil)})
	if err != nil {
		return err
	}
	defer fleet.Close()
	server := transport.Server{Handler: e2b.Handler(fleet, s.ring), PlainHTTP: s.E2BPlainHTTP, Log: s.Log}
	if !s.E2BPlainHTTP {
		server.TLS = s.certificate.listener()
		server.TLS.ClientAuth = tls.NoClientCert
	}
	s.Log.Info().Stringer("address", s.E2BListener.Addr()).Bool("tls", !s.E2BPlainHTTP).Msg("listening for the E2B SDKs")
	return server.Serve(ctx, s.E2BListener)
}
