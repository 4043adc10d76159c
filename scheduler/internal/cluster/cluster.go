// Package cluster makes several servers one. It carries Raft over the API's own port, keeps track of
// where each server is, takes every call to the leader, and admits and removes servers.
//
// A server is known by its id, never by its address. Whoever dials one names the id in the TLS
// handshake, and any other server refuses, so addresses can change or be reused without harm.
package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/internal/random"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Config describes one server of a cluster.
type Config struct {
	Dir string
	// Self has the server's id, from NewID, and the address at which the others reach it.
	Self raftstore.Member
	// Found makes a directory that has no log a cluster of one.
	Found bool
	// Seeds are further addresses at which to look for the other servers.
	Seeds []string
	// ListenTLS is the listener's. DialTLS accepts any server, and shows this one's certificate.
	ListenTLS, DialTLS *tls.Config
	// Keys are what a server is given when it is admitted.
	Keys *wire.AdmitResponse
	// Lease is how long calls that this server answers itself go on while it knows no leader.
	Lease time.Duration
	Timer raftstore.Timer
	Log   zerolog.Logger
}

// Cluster is one server's part in a cluster.
type Cluster struct {
	Raft *raftstore.Store

	config    Config
	state     *state.Store
	directory *directory
	network   *network
	router    *router
	// changing lets one change of membership be checked and made at a time.
	changing chan struct{}
}

// NewID returns an id for a server of this name. Its random part keeps a server that has lost its
// log, and so forgotten its votes, from passing for its earlier self.
func NewID(name string) string { return name + "." + random.Text(10) }

// NameOf returns the name in a server's id.
func NameOf(id string) string {
	name, _, _ := strings.Cut(id, ".")
	return name
}

// Open loads the latest snapshot into target. Run must follow.
func Open(config Config, target *state.Store) (*Cluster, error) {
	c := &Cluster{config: config, state: target, directory: newDirectory(config), changing: make(chan struct{}, 1)}
	c.network = newNetwork(config, c.directory)
	peers := c.network.transport()
	member := raftstore.Config{Dir: config.Dir, ID: raftID(config.Self), Transport: peers, Timer: config.Timer, Log: config.Log}
	if config.Found {
		member.Founders = founders(config.Self)
	}
	var err error
	if c.Raft, err = raftstore.Open(member, target); err != nil {
		return nil, errors.Join(err, peers.Close())
	}
	c.router = newRouter(c)
	return c, nil
}

// Work is what a server does with its cluster.
type Work struct {
	// Local answers the calls that need no leader's memory: those of the guest, server and peer services.
	Local http.Handler
	// Documents are public, and are served by path from this server's own state.
	Documents map[string]http.Handler
	// Lead is called for each term that this server leads, with a context that ends with the term.
	// Until it calls serve, no call reaches the leader. An error stops the server.
	Lead func(term context.Context, serve func(http.Handler)) error
	// Serve answers on the server's listener.
	Serve func(context.Context, transport.Server) error
}

// Run takes part in the cluster until ctx ends. It then hands over its leadership, lets calls
// finish, and returns nil.
func (c *Cluster) Run(ctx context.Context, work Work) error {
	// The parts outlive ctx, since leaving well needs them all.
	alive, stop := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stop(nil)
	group, running := errgroup.WithContext(alive)
	group.Go(func() error {
		return c.Raft.Run(running, func(term context.Context) {
			if err := c.lead(term, work); err != nil && term.Err() == nil {
				stop(err)
			}
		})
	})
	group.Go(func() error {
		return work.Serve(running, transport.Server{
			TLS: c.network.listenTLS(), Handler: c.router.handler(work), Log: c.config.Log,
			Protocols: map[string]func(*tls.Conn){raftProtocol: c.network.serve}, Linger: linger,
		})
	})
	group.Go(func() error { return c.watchPeers(running) })
	group.Go(func() error {
		c.router.followLeader(running)
		return nil
	})

	select {
	case <-ctx.Done():
		c.handOver(running)
		c.router.drain()
		stop(nil)
	case <-running.Done():
	}
	err := group.Wait()
	c.directory.close()
	if cause := context.Cause(alive); err == nil && !errors.Is(cause, context.Canceled) {
		return cause
	}
	return err
}

func (c *Cluster) lead(term context.Context, work Work) error {
	group, leading := errgroup.WithContext(term)
	group.Go(func() error {
		return work.Lead(leading, func(handler http.Handler) {
			c.router.install(term, handler)
			group.Go(func() error {
				c.steward(leading)
				return nil
			})
		})
	})
	return group.Wait()
}

// Addresses returns where each voter now is.
func (c *Cluster) Addresses() (addresses []string) {
	for _, member := range c.Raft.Members() {
		if member.Voter {
			addresses = append(addresses, c.directory.advertised(member))
		}
	}
	return addresses
}

// CatchUp returns once the state holds every write that was acknowledged before the call.
func (c *Cluster) CatchUp(ctx context.Context) error { return c.router.catchUp(ctx) }

// LineToLeader returns nil if this server leads. The line is hung up when the leader changes.
func (c *Cluster) LineToLeader(ctx context.Context) (*transport.Line, error) {
	to, err := c.router.toLeader(ctx)
	if err != nil {
		return nil, err
	}
	return to.line, nil
}
