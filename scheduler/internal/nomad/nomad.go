// Package nomad is the servers' side of Nomad's API. It establishes whose task a node is asking
// about, and keeps the fleet in step with Nomad's drains and allocations, and Nomad with its revokes.
//
// No stop waits for anything here.
package nomad

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"
)

const (
	// driverName is the task driver's, and nodeAttribute is where it says which node its host is.
	driverName    = "bulkhead"
	nodeAttribute = "driver.bulkhead.node"

	defaultPoll = 2 * time.Second
	minPoll     = 50 * time.Millisecond
	maxPoll     = 5 * time.Minute
	callTimeout = 10 * time.Second
	// maxConnections is well within the 100 that Nomad allows one address.
	maxConnections = 16
)

// Config says how to reach one region of Nomad. The zero Config is a fleet without Nomad: there is no
// default address, and no NOMAD_* variable counts.
type Config struct {
	// Addr is the URL of the HTTP API.
	Addr string
	// TokenFile holds an ACL token's secret. It is read for each call, and so may be replaced.
	TokenFile string
	// CACert, ClientCert and ClientKey are the paths of PEM files. ServerName is the name in Nomad's
	// certificate, if that is not the host of Addr.
	CACert, ClientCert, ClientKey, ServerName string
	// Poll is how often the leader asks for nodes and allocations: two seconds if zero.
	Poll time.Duration
}

// Client asks Nomad.
type Client struct {
	api       *nomadapi.Client
	tokenFile string
	keys      *keySet
	poll      time.Duration
}

// New checks the configuration, and contacts nothing. It returns nil for the zero Config.
func New(config Config) (*Client, error) {
	if config == (Config{}) {
		return nil, nil
	}
	if err := config.check(); err != nil {
		return nil, fmt.Errorf("cannot use Nomad: %w", err)
	}
	transport := &http.Transport{
		TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12}, TLSHandshakeTimeout: callTimeout,
		MaxConnsPerHost: maxConnections, MaxIdleConnsPerHost: maxConnections, IdleConnTimeout: time.Minute,
	}
	// A redirect would take the token elsewhere.
	link := &http.Client{Transport: transport, Timeout: callTimeout, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	err := nomadapi.ConfigureTLS(link, &nomadapi.TLSConfig{
		CACert: config.CACert, ClientCert: config.ClientCert, ClientKey: config.ClientKey, TLSServerName: config.ServerName,
	})
	if err != nil {
		return nil, fmt.Errorf("cannot use --nomad-cacert, --nomad-client-cert or --nomad-client-key: %w", err)
	}
	// Given an address and an HTTP client, this takes nothing from the environment.
	api, err := nomadapi.NewClient(&nomadapi.Config{Address: config.Addr, HttpClient: link})
	if err != nil {
		return nil, err
	}
	c := &Client{api: api, tokenFile: config.TokenFile, poll: cmp.Or(config.Poll, defaultPoll)}
	c.keys = newKeySet(c.fetchKeys)
	if _, err := c.token(); err != nil {
		return nil, err
	}
	return c, nil
}

func (c Config) check() error {
	addr, err := url.Parse(c.Addr)
	if err != nil || addr.Hostname() == "" || addr.User != nil || strings.Trim(addr.RequestURI(), "/") != "" || (addr.Scheme != "https" && addr.Scheme != "http") {
		return errors.New("--nomad-addr must be the URL of its HTTP API, such as https://nomad.example.test:4646")
	}
	ip, _ := netip.ParseAddr(addr.Hostname()) // A name gives the zero address.
	switch plain := addr.Scheme == "http"; {
	case plain && !ip.IsLoopback():
		return errors.New("its signing keys decide the tenant, so plain HTTP is only for a loopback address, such as 127.0.0.1; use https")
	case plain && c.CACert+c.ClientCert+c.ClientKey+c.ServerName != "":
		return errors.New("its TLS settings would be ignored; begin --nomad-addr with https://, or leave them out")
	case c.Poll != 0 && (c.Poll < minPoll || c.Poll > maxPoll):
		return fmt.Errorf("--nomad-poll must be from %s to %s", minPoll, maxPoll)
	case c.TokenFile == "":
		return errors.New("without ACLs anyone could use any tenant's namespace; turn them on, and pass --nomad-token-file")
	}
	return nil
}

// Close drops the idle connections.
func (c *Client) Close() {
	if c != nil {
		c.api.Close()
	}
}

func (c *Client) token() (string, error) {
	content, err := os.ReadFile(c.tokenFile)
	if err != nil {
		return "", fmt.Errorf("cannot read --nomad-token-file: %w", err)
	}
	words := strings.Fields(string(content))
	if len(words) != 1 {
		return "", fmt.Errorf("%s must hold the secret of a Nomad ACL token, and nothing else", c.tokenFile)
	}
	return words[0], nil
}

// query allows no stale answer: only Nomad's leader knows that something does not exist.
func (c *Client) query(ctx context.Context, namespace string) (*nomadapi.QueryOptions, error) {
	token, err := c.token()
	return (&nomadapi.QueryOptions{Namespace: namespace, AuthToken: token}).WithContext(ctx), err
}

// isNotFound reports whether an error is Nomad's own 404 about this, and not that of a proxy.
func isNotFound(err error, what string) bool {
	response, ok := errors.AsType[nomadapi.UnexpectedResponseError](err)
	return ok && response.StatusCode() == http.StatusNotFound && strings.Contains(response.Body(), what+" not found")
}
