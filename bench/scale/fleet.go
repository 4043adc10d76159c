package main

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

// These are the servers' defaults, which the steps count on.
const (
	lease = 10 * time.Second
	// keptEntries is how much of the log a snapshot leaves.
	keptEntries = 2048
)

// fleet is what is being measured.
type fleet struct {
	report
	size    size
	servers []*server
	root    *x509.Certificate
	client  *api.Client
	nodes   *nodes
	// background runs the nodes. The first to fail ends every step.
	background *errgroup.Group
}

func (f *fleet) addresses() (addresses []string) {
	for _, s := range f.servers {
		addresses = append(addresses, s.address)
	}
	return addresses
}

// found starts the first server, and has the others join it.
func (f *fleet) found(ctx context.Context) error {
	first := f.servers[0]
	if err := first.start(); err != nil {
		return err
	}
	if err := first.awaitReady(ctx); err != nil {
		return err
	}
	caFile := filepath.Join(first.dir, "ca.pem")
	if err := until(ctx, func() error { return f.connect(caFile, filepath.Join(first.dir, "operator.token")) }); err != nil {
		return err
	}
	for _, s := range f.servers[1:] {
		token, err := f.client.Servers.CreateServerToken(ctx, &pb.CreateServerTokenRequest{})
		if err != nil {
			return err
		}
		if err := os.WriteFile(s.dir+".token", []byte(token.GetToken()), 0o600); err != nil {
			return err
		}
		if err := s.start("--addr", first.address, "--cacert", caFile, "--join-token-file", s.dir+".token"); err != nil {
			return err
		}
		if err := s.awaitReady(ctx); err != nil {
			return err
		}
	}
	return f.awaitMetrics(ctx, scrape.Values{`bulkhead_raft_members{suffrage="voter"}`: float64(len(f.servers))})
}

func (f *fleet) connect(caFile, tokenFile string) error {
	ca, caErr := os.ReadFile(caFile)
	token, tokenErr := os.ReadFile(tokenFile)
	certificates, parseErr := pki.ParseCertificates(ca)
	err := errors.Join(caErr, tokenErr, parseErr)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	f.root = certificates[0]
	roots.AddCert(f.root)
	f.client, err = api.NewClient(api.Config{Addrs: f.addresses(), Token: string(token), RootCAs: roots, RetryFor: 2 * time.Minute})
	return err
}

// roles returns the leader and one of its followers.
func (f *fleet) roles(ctx context.Context) (leader, follower *server, _ error) {
	err := until(ctx, func() error {
		listed, err := f.client.Servers.ListServers(ctx, &pb.ListServersRequest{})
		for _, member := range listed.GetServers() {
			for i, s := range f.servers {
				if member.GetName() == s.name && member.GetState() == api.ServerLeader && s.process != nil {
					leader, follower = s, f.servers[(i+1)%len(f.servers)]
					return nil
				}
			}
		}
		return errors.Join(errors.New("no server leads"), err)
	})
	return leader, follower, err
}

func (f *fleet) leaderMetrics(ctx context.Context) (scrape.Values, error) {
	leader, _, err := f.roles(ctx)
	if err != nil {
		return nil, err
	}
	return scrape.Metrics(ctx, leader.metrics)
}

func (f *fleet) awaitMetrics(ctx context.Context, want scrape.Values) error {
	return slowlyUntil(ctx, func() error {
		values, err := f.leaderMetrics(ctx)
		if err != nil {
			return err
		}
		return values.Match(want)
	})
}

// awaitFull returns once the nodes and the leader agree that every core runs a session.
func (f *fleet) awaitFull(ctx context.Context) error {
	if err := f.nodes.await(ctx, f.size.sessions, 0); err != nil {
		return err
	}
	return f.awaitMetrics(ctx, scrape.Values{
		`bulkhead_fleet_sessions{state="running"}`: float64(f.size.sessions), `bulkhead_fleet_nodes{state="ready"}`: float64(f.size.nodes),
	})
}

// hopeless is a failure that waiting will not mend.
type hopeless struct{ error }

// until is for what is being timed, and slowlyUntil for checks that are costly.
func until(ctx context.Context, check func() error) error {
	return poll(ctx, 20*time.Millisecond, check)
}

func slowlyUntil(ctx context.Context, check func() error) error {
	return poll(ctx, 250*time.Millisecond, check)
}

func poll(ctx context.Context, period time.Duration, check func() error) error {
	for {
		err := check()
		if err == nil || errors.As(err, new(hopeless)) {
			return err
		}
		select {
		case <-time.After(period):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}
