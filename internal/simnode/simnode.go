// Package simnode is a SIMULATED node, for tests and benchmarks. Its side of the protocol is real:
// it joins with a token, and follows, renews and reports over mTLS with the node agent's own client.
// It has no VMs: a session starts, freezes and ends in an instant, as an entry in a map.
//
// Unlike a real node it does not check placements, so that an observer sees the servers' mistakes.
// It also keeps to the servers that it is given, never renews its certificate, and cannot be released.
package simnode

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	// Runtime is the runtime that a simulated node reports.
	Runtime = "simulated"
	// nowhere is the node's address. It has no guests to serve, and nothing can listen on port 0.
	nowhere = "127.0.0.1:0"
)

// Config describes a simulated node.
type Config struct {
	Name string
	// Servers are the fleet's servers, each HOST:PORT.
	Servers []string
	// Root is the fleet's CA certificate.
	Root      *x509.Certificate
	JoinToken string
	Topology  Topology
	// Isolation is what the node claims to give: "kvm" if empty.
	Isolation string
	// Observe, if set, is told of each event in order. It must not block for long, or call the node.
	Observe func(Event)
	// BootWarm, if set, may fail the boot of a pool's warm VM. The same rules apply to it.
	BootWarm func(pool string) error
	Log      zerolog.Logger
}

// Node has joined a fleet.
type Node struct {
	config   Config
	own      tls.Certificate
	sessions *sessions
}

// Join trades the token for a certificate. It keeps trying until a server answers or ctx ends.
func Join(ctx context.Context, config Config) (*Node, error) {
	config.Isolation = cmp.Or(config.Isolation, api.IsolationKVM)
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	csr, err := pki.NewCSR(key)
	if err != nil {
		return nil, err
	}
	link := transport.NewClient(config.Servers, pki.NodeToServer(config.Root, nil))
	defer link.Close()
	servers := wireconnect.NewSyncServiceClient(link, transport.BaseURL)

	n := &Node{config: config, sessions: newSessions(config)}
	var refusal error
	err = lease.RetryCall(ctx, n.config.Log, "join", func(ctx context.Context) error {
		response, err := servers.Join(ctx, &wire.JoinRequest{Token: config.JoinToken, Name: config.Name, Csr: csr})
		if code := connect.CodeOf(err); connect.IsWireError(err) && code != connect.CodeUnavailable && code != connect.CodeDeadlineExceeded {
			refusal = err
			return nil
		}
		n.sessions.claimable = response.GetPartition().GetTenancy() == placement.Claimable
		n.own = tls.Certificate{Certificate: [][]byte{response.GetCertificate()}, PrivateKey: key}
		return err
	})
	if err = cmp.Or(err, refusal); err != nil {
		return nil, fmt.Errorf("simulated node %s cannot join: %w", config.Name, err)
	}
	return n, nil
}

// Run is the node's agent. It returns nil when ctx ends, or why the servers refuse the node.
// The sessions outlive it, and freeze when the lease ends; a later Run takes them up again, but no warm VM.
// That one may be given other servers, in place of those in the Config.
func (n *Node) Run(ctx context.Context, servers ...string) error {
	if len(servers) == 0 {
		servers = n.config.Servers
	}
	n.sessions.loseWarm()
	link := transport.NewClient(servers, pki.NodeToServer(n.config.Root, &n.own))
	defer link.Close()
	err := n.run(ctx, wireconnect.NewSyncServiceClient(link, transport.BaseURL))
	if lease.Revoked(err) {
		n.sessions.destroyAll()
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (n *Node) run(ctx context.Context, servers wireconnect.SyncServiceClient) error {
	if err := n.register(ctx, servers); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return lease.Run(ctx, lease.Config{
			Servers: servers, Holder: n.sessions, Seen: n.sessions.seen(), Describe: n.sessions.describe, Log: n.config.Log,
		})
	})
	group.Go(func() error { return n.keepReporting(ctx, servers) })
	return group.Wait()
}

func (n *Node) register(ctx context.Context, servers wireconnect.SyncServiceClient) error {
	offer := &wire.RegisterRequest{Address: nowhere, Runtime: Runtime, Isolation: n.config.Isolation, Capacity: n.config.Topology.capacity()}
	var problem string
	err := lease.RetryCall(ctx, n.config.Log, "register", func(ctx context.Context) error {
		response, err := servers.Register(ctx, offer)
		problem = response.GetProblem()
		return err
	})
	if problem != "" {
		return fmt.Errorf("the servers refuse the offer of simulated node %s: %s", n.config.Name, problem)
	}
	return err
}

func (n *Node) keepReporting(ctx context.Context, servers wireconnect.SyncServiceClient) error {
	for {
		select {
		case <-n.sessions.news:
		case <-ctx.Done():
			return ctx.Err()
		}
		err := lease.RetryCall(ctx, n.config.Log, "report", func(ctx context.Context) error {
			_, err := servers.Report(ctx, n.sessions.report())
			return err
		})
		if err != nil {
			return err
		}
	}
}

// Exit finishes a running session's command, which otherwise runs until it is stopped.
// It reports whether the session was running.
func (n *Node) Exit(session string, code int32) bool { return n.sessions.exit(session, code) }

// Count returns how many sessions run on the node, and how many more are frozen or parked.
func (n *Node) Count() (running, frozen int) { return n.sessions.count() }
