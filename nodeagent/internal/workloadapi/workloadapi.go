// Package workloadapi serves the standard SPIFFE Workload API for each session: on a socket that only
// the host's root can use, and in the session's gate if its pool has opted in.
//
// A caller is known by the listener that accepted it, and is asked for no credential.
package workloadapi

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/unixsock"
)

// What one session may cost its node.
const (
	maxConnections  = 16 // on each of its listeners
	maxStreams      = 16 // on each connection
	maxMessageBytes = 32 << 10
	callsPerSecond  = 20
	callBurst       = 100
)

// farewell is how long callers have to be told that their identity is withdrawn.
const farewell = 250 * time.Millisecond

const endpointVariable = "SPIFFE_ENDPOINT_SOCKET="

var guestEndpoint = netip.AddrPortFrom(guestproto.GateAddr, 8081)

// Identities has the sessions' SVIDs, and the keys that verify them.
type Identities interface {
	X509(ctx context.Context, session, destination string) (*tls.Certificate, error)
	JWT(ctx context.Context, session, destination string) (string, error)
	Bundle(ctx context.Context) (*spiffebundle.Bundle, error)
	Forget(session string)
}

// Service is a reconcile.Listener.
type Service struct{ Identities Identities }

// SocketName is that of a session's socket, in its VM's directory.
func SocketName(session string) string { return session + ".sock" }

// Bind begins to listen. The guest gets an endpoint only if its pool had opted in when it started.
func (v Service) Bind(bound reconcile.Bound) (reconcile.Follower, error) {
	assignment := bound.Run.GetAssignment()
	s := &session{id: assignment.GetSession(), identities: v.Identities, calls: rate.NewLimiter(callsPerSecond, callBurst)}
	s.Change(assignment, false)

	host, err := unixsock.Listen(filepath.Join(bound.Dir, SocketName(s.id)))
	if err != nil {
		return nil, fmt.Errorf("cannot serve the Workload API: %w", err)
	}
	s.serve(host, false)
	if !assignment.GetWorkloadApi() {
		return s, nil
	}
	guest, err := bound.Gate.Listen(guestEndpoint)
	if err != nil {
		s.End()
		return nil, fmt.Errorf("cannot serve the Workload API: %w", err)
	}
	s.serve(guest, true)
	if !slices.ContainsFunc(bound.Run.GetEnv(), func(line string) bool { return strings.HasPrefix(line, endpointVariable) }) {
		bound.Run.Env = append(bound.Run.Env, endpointVariable+"tcp://"+guestEndpoint.String())
	}
	return s, nil
}

// session follows one session's life.
type session struct {
	id         string
	identities Identities
	calls      *rate.Limiter
	servers    []*grpc.Server
	serving    sync.WaitGroup

	mu       sync.Mutex
	standing *standing
}

// standing is what a session is entitled to, until it is over.
type standing struct {
	open, inGuest bool
	spiffeID      string
	grants        []*wire.Grant
	over          chan struct{}
}

func (s *session) serve(listener net.Listener, guest bool) {
	e := &endpoint{session: s, guest: guest}
	server := grpc.NewServer(
		grpc.MaxConcurrentStreams(maxStreams), grpc.MaxRecvMsgSize(maxMessageBytes), grpc.MaxHeaderListSize(maxMessageBytes),
		grpc.ReadBufferSize(0), grpc.WaitForHandlers(true),
		grpc.UnaryInterceptor(e.admitUnary), grpc.StreamInterceptor(e.admitStream),
	)
	workload.RegisterSpiffeWorkloadAPIServer(server, e)
	s.servers = append(s.servers, server)
	s.serving.Go(func() { _ = server.Serve(netutil.LimitListener(hangingUp(listener), maxConnections)) }) // It ends with End.
}

func (s *session) present() *standing {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.standing
}

func (s *session) Change(assignment *wire.Assignment, open bool) (settle func()) {
	next := &standing{open, assignment.GetWorkloadApi(), assignment.GetSpiffeId(), assignment.GetGrants(), make(chan struct{})}
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := s.standing; last != nil {
		sameGrants := slices.EqualFunc(last.grants, next.grants, func(a, b *wire.Grant) bool { return proto.Equal(a, b) })
		if sameGrants && last.open == next.open && last.inGuest == next.inGuest {
			return nil
		}
		if !sameGrants || !open {
			s.identities.Forget(s.id)
		}
		close(last.over)
	}
	s.standing = next
	return nil
}

func (s *session) End() {
	var stopping sync.WaitGroup
	for _, server := range s.servers {
		stopping.Go(server.GracefulStop) // Its listener hangs up on whoever outstays the farewell.
	}
	stopping.Wait()
	s.serving.Wait()
	s.identities.Forget(s.id)
}
