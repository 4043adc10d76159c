// Package api is the Go client of a Bulkhead fleet, and the words that its messages use.
// The messages themselves are in bulkhead/v1.
package api

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	// DefaultRetryFor outlasts finding that a server hangs and several rounds of an election.
	DefaultRetryFor  = 15 * time.Second
	maxResponseBytes = 64 << 20
)

// Config says where a fleet's servers are, and how to trust and be trusted by them.
type Config struct {
	// Addrs are the servers, as https://HOST:PORT. The client uses whichever answers.
	Addrs []string
	// Token may end in a newline, as it does in a file.
	Token string
	// RootCAs holds the fleet's CA certificate.
	RootCAs *x509.CertPool
	// TLS replaces RootCAs, for a caller that shows a certificate of its own.
	TLS *tls.Config
	// RetryFor is how long a call keeps trying after its first failure, while no server is available.
	// Zero means DefaultRetryFor, and a negative value turns retries off.
	RetryFor time.Duration
}

// Client is safe for concurrent use.
type Client struct {
	Fleet    bulkheadv1connect.FleetServiceClient
	Sessions bulkheadv1connect.SessionServiceClient
	Guest    bulkheadv1connect.GuestServiceClient
	Stops    bulkheadv1connect.StopServiceClient
	Nodes    bulkheadv1connect.NodeServiceClient
	Identity bulkheadv1connect.IdentityServiceClient
	Tokens   bulkheadv1connect.TokenServiceClient
	Servers  bulkheadv1connect.ServerServiceClient
	Recovery bulkheadv1connect.RecoveryServiceClient
	Gateways bulkheadv1connect.GatewayServiceClient
	Secrets  bulkheadv1connect.SecretServiceClient
	Audit    bulkheadv1connect.AuditServiceClient
	Drills   bulkheadv1connect.DrillServiceClient

	Approvals bulkheadv1connect.ApprovalServiceClient

	Artifacts       bulkheadv1connect.ArtifactServiceClient
	ArtifactContent bulkheadv1connect.ArtifactContentServiceClient

	Evidence   bulkheadv1connect.EvidenceServiceClient
	Exceptions bulkheadv1connect.ExceptionServiceClient
	Usage      bulkheadv1connect.UsageServiceClient

	servers *transport.Client
}

// NewClient checks config. It does not connect until the first call.
func NewClient(config Config) (*Client, error) {
	addrs, err := transport.ParseAddrs(config.Addrs)
	if err != nil {
		return nil, err
	}
	if config.RetryFor == 0 {
		config.RetryFor = DefaultRetryFor
	}
	if config.TLS == nil {
		config.TLS = &tls.Config{RootCAs: config.RootCAs, MinVersion: tls.VersionTLS13}
	}
	servers := transport.NewClient(addrs, config.TLS)
	caller := bearer{servers, strings.TrimSpace(config.Token)}
	options := connect.WithClientOptions(
		connect.WithReadMaxBytes(maxResponseBytes),
		connect.WithInterceptors(retrier{config.RetryFor}),
	)
	return &Client{
		Fleet:    bulkheadv1connect.NewFleetServiceClient(caller, transport.BaseURL, options),
		Sessions: keyedSessions{bulkheadv1connect.NewSessionServiceClient(caller, transport.BaseURL, options)},
		Guest:    keyedGuest{bulkheadv1connect.NewGuestServiceClient(caller, transport.BaseURL, options)},
		Stops:    keyedStops{bulkheadv1connect.NewStopServiceClient(caller, transport.BaseURL, options)},
		Nodes:    bulkheadv1connect.NewNodeServiceClient(caller, transport.BaseURL, options),
		Identity: bulkheadv1connect.NewIdentityServiceClient(caller, transport.BaseURL, options),
		Tokens:   bulkheadv1connect.NewTokenServiceClient(caller, transport.BaseURL, options),
		Servers:  bulkheadv1connect.NewServerServiceClient(caller, transport.BaseURL, options),
		Recovery: bulkheadv1connect.NewRecoveryServiceClient(caller, transport.BaseURL, options),
		Gateways: bulkheadv1connect.NewGatewayServiceClient(caller, transport.BaseURL, options),
		Audit:    bulkheadv1connect.NewAuditServiceClient(caller, transport.BaseURL, options),
		Secrets:  bulkheadv1connect.NewSecretServiceClient(caller, transport.BaseURL, options),
		Drills:   bulkheadv1connect.NewDrillServiceClient(caller, transport.BaseURL, options),
		servers:  servers,

		Approvals: keyedApprovals{bulkheadv1connect.NewApprovalServiceClient(caller, transport.BaseURL, options)},

		Artifacts:       bulkheadv1connect.NewArtifactServiceClient(caller, transport.BaseURL, options),
		ArtifactContent: bulkheadv1connect.NewArtifactContentServiceClient(caller, transport.BaseURL, options),

		Evidence:   bulkheadv1connect.NewEvidenceServiceClient(caller, transport.BaseURL, options),
		Exceptions: bulkheadv1connect.NewExceptionServiceClient(caller, transport.BaseURL, options),
		Usage:      bulkheadv1connect.NewUsageServiceClient(caller, transport.BaseURL, options),
	}, nil
}

// Close releases idle connections. Open streams end with their contexts.
func (c *Client) Close() { c.servers.Close() }

type bearer struct {
	servers *transport.Client
	token   string
}

func (b bearer) Do(request *http.Request) (*http.Response, error) {
	if b.token != "" {
		request.Header.Set("Authorization", "Bearer "+b.token)
	}
	return b.servers.Do(request)
}
