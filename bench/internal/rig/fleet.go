// Package rig starts what the benchmarks measure: real Bulkhead servers with SIMULATED nodes, and real Nomad agents.
package rig

import (
	"context"
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

// A Fleet is server processes, and the nodes that this process simulates for them.
type Fleet struct {
	Servers []*Server
	// Client is the operator's.
	Client *api.Client
	// Nodes are by name.
	Nodes map[string]*simnode.Node

	root  *x509.Certificate
	token string
	// background runs the nodes.
	background *errgroup.Group
}

// WithFleet founds a fleet in dir, with the pools of PoolName and no nodes, and ends it once use has returned.
// If a node fails, use's context ends. Every server is given the flags.
func WithFleet(ctx context.Context, dir string, servers int, use func(context.Context, *Fleet) error, flags ...string) (err error) {
	f := &Fleet{Nodes: map[string]*simnode.Node{}}
	if f.Servers, err = newServers(dir, servers, flags); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	f.background, ctx = errgroup.WithContext(ctx)
	defer func() {
		cancel()
		err = errors.Join(err, f.background.Wait())
		for _, s := range f.Servers {
			s.Kill()
		}
	}()
	if err := f.found(ctx); err != nil {
		return err
	}
	if err := f.applyPools(ctx); err != nil {
		return err
	}
	return use(ctx, f)
}

// Addresses are those of the servers, in order.
func (f *Fleet) Addresses() (addresses []string) {
	for _, s := range f.Servers {
		addresses = append(addresses, s.Address)
	}
	return addresses
}

// found starts the first server, and has the others join it.
func (f *Fleet) found(ctx context.Context) error {
	first := f.Servers[0]
	if err := first.Start(); err != nil {
		return err
	}
	if err := first.AwaitReady(ctx); err != nil {
		return err
	}
	caFile := filepath.Join(first.Dir, "ca.pem")
	if err := Until(ctx, func() error { return f.connect(caFile, filepath.Join(first.Dir, "operator.token")) }); err != nil {
		return err
	}
	for _, s := range f.Servers[1:] {
		token, err := f.Client.Servers.CreateServerToken(ctx, &pb.CreateServerTokenRequest{})
		if err != nil {
			return err
		}
		if err := os.WriteFile(s.Dir+".token", []byte(token.GetToken()), 0o600); err != nil {
			return err
		}
		if err := s.Start("--addr", first.Address, "--cacert", caFile, "--join-token-file", s.Dir+".token"); err != nil {
			return err
		}
		if err := s.AwaitReady(ctx); err != nil {
			return err
		}
	}
	return f.AwaitMetrics(ctx, scrape.Values{`bulkhead_raft_members{suffrage="voter"}`: float64(len(f.Servers))})
}

func (f *Fleet) connect(caFile, tokenFile string) error {
	ca, caErr := os.ReadFile(caFile)
	token, tokenErr := os.ReadFile(tokenFile)
	certificates, parseErr := pki.ParseCertificates(ca)
	err := errors.Join(caErr, tokenErr, parseErr)
	if err != nil {
		return err
	}
	f.root, f.token = certificates[0], string(token)
	f.Client, err = f.newClient()
	return err
}

// WithClients lends use more clients of the operator's, each with an open connection of its own.
func (f *Fleet) WithClients(ctx context.Context, count int, use func([]*api.Client) error) error {
	var clients []*api.Client
	for range count {
		client, err := f.newClient()
		if err != nil {
			return err
		}
		defer client.Close()
		if _, err := client.Servers.ListServers(ctx, &pb.ListServersRequest{}); err != nil {
			return err
		}
		clients = append(clients, client)
	}
	return use(clients)
}

func (f *Fleet) newClient() (*api.Client, error) {
	roots := x509.NewCertPool()
	roots.AddCert(f.root)
	return api.NewClient(api.Config{Addrs: f.Addresses(), Token: f.token, RootCAs: roots, RetryFor: 2 * time.Minute})
}

// Roles returns the leader and one of its followers. A lone server is both.
func (f *Fleet) Roles(ctx context.Context) (leader, follower *Server, _ error) {
	err := Until(ctx, func() error {
		listed, err := f.Client.Servers.ListServers(ctx, &pb.ListServersRequest{})
		for _, member := range listed.GetServers() {
			for i, s := range f.Servers {
				if member.GetName() == s.Name && member.GetState() == api.ServerLeader && s.PID() != 0 {
					leader, follower = s, f.Servers[(i+1)%len(f.Servers)]
					return nil
				}
			}
		}
		return errors.Join(errors.New("no server leads"), err)
	})
	return leader, follower, err
}

// LeaderMetrics scrapes the leader.
func (f *Fleet) LeaderMetrics(ctx context.Context) (scrape.Values, error) {
	leader, _, err := f.Roles(ctx)
	if err != nil {
		return nil, err
	}
	return scrape.Metrics(ctx, leader.Metrics)
}

// AwaitMetrics returns once the leader has these values.
func (f *Fleet) AwaitMetrics(ctx context.Context, want scrape.Values) error {
	return SlowlyUntil(ctx, func() error {
		values, err := f.LeaderMetrics(ctx)
		if err != nil {
			return err
		}
		return values.Match(want)
	})
}
