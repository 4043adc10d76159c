// Package authz decides who is calling and whether they may, by one table, and tells of every call.
package authz

import (
	"cmp"
	"context"
	"crypto/x509"
	"net/http"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Caller is whoever made a request.
type Caller struct {
	Role Role
	// Name is the token's, the node's or the gateway's.
	Name string
	// Tenant and Pools confine a token, where they are set.
	Tenant string
	Pools  []string
	// Expires is zero for a token that does not.
	Expires time.Time

	tokenHash []byte
	suspended bool
	enrolment string
	driver    bool
}

// maxAnonymousBytes is ample for a join, and keeps what a stranger can make the server hold small.
const maxAnonymousBytes = 64 << 10

// call is what Guard, the Limiter and Observe share about one request.
type call struct {
	caller      Caller
	traceparent string
	peer        string
	observed    bool
	// refused is the Limiter's verdict.
	refused error
	// recheck judges the caller again.
	recheck func() error
}

type callKey struct{}

func callOf(ctx context.Context) *call {
	if c, ok := ctx.Value(callKey{}).(*call); ok {
		return c
	}
	return &call{}
}

// CallerOf returns the caller of the request that ctx belongs to.
func CallerOf(ctx context.Context) Caller { return callOf(ctx).caller }

// TraceparentOf returns the request's W3C traceparent, or "" if it has none that is valid.
func TraceparentOf(ctx context.Context) string { return callOf(ctx).traceparent }

// Node returns the calling node, if it is still in good standing. A stream asks again at each turn.
func (c Caller) Node(s *state.State) (*state.Node, error) {
	if node := c.record(s); node != nil && !node.Revoked {
		return node, nil
	}
	return nil, c.revoked()
}

// record compares enrolments, because a removed node's certificate stays valid while its name is reused.
func (c Caller) record(s *state.State) *state.Node {
	if node, err := s.Node(c.Name); err == nil && c.Role != Gateway && node.Identity().Enrolment == c.enrolment {
		return node
	}
	return nil
}

func (c Caller) revoked() error {
	return transport.Refuse(connect.CodePermissionDenied, &pb.Refusal{Reason: api.RefusalNodeRevoked},
		"node %s was revoked or removed; wipe its data directory and join it again with a new token", c.Name)
}

// Guard checks each request afresh, before its body is read, so that a revocation also reaches
// connections that are already open. It ends a call whose token is revoked or expires meanwhile.
func Guard(store *state.Store, emit func(Event), next http.Handler) http.Handler {
	errorWriter := connect.NewErrorWriter()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller, err := judge(store, r)
		if err != nil {
			emit(Event{Procedure: r.URL.Path, Caller: caller, Peer: r.RemoteAddr, Err: err})
			_ = errorWriter.Write(w, r, err) // The caller has hung up if this fails.
			return
		}
		ctx, c := r.Context(), &call{caller: caller, peer: r.RemoteAddr}
		if parent := r.Header.Get(audit.TraceHeader); audit.TraceID(parent) != "" {
			c.traceparent = parent
		}
		c.recheck = func() error {
			_, err := judge(store, r)
			return err
		}
		// A token that revokes itself must still hear that it has.
		if caller.tokenHash != nil && r.URL.Path != bulkheadv1connect.TokenServiceRevokeTokenProcedure {
			var done func()
			ctx, done = escort(store, caller, w, r)
			defer done()
		}
		r = r.WithContext(context.WithValue(ctx, callKey{}, c))
		if caller.Role == Anonymous {
			r.Body = http.MaxBytesReader(w, r.Body, maxAnonymousBytes)
		}
		next.ServeHTTP(w, r)
		// A request that cannot be decoded never reaches an interceptor.
		if !c.observed {
			err := cmp.Or(c.refused, transport.Errorf(connect.CodeInvalidArgument, "cannot read the request"))
			emit(Event{Procedure: r.URL.Path, Caller: caller, Peer: r.RemoteAddr, Err: err})
		}
	})
}

func judge(store *state.Store, r *http.Request) (Caller, error) {
	caller, err := state.Query(store, func(s *state.State) (Caller, error) { return identify(s, r) })
	if err == nil {
		err = permit(caller, r.URL.Path)
		caller.driver = caller.Role == Node && table[r.URL.Path].driver
	}
	return caller, err
}

func identify(s *state.State, r *http.Request) (Caller, error) {
	if r.TLS != nil && len(r.TLS.VerifiedChains) > 0 {
		return identifyNode(s, r.TLS.VerifiedChains[0][0])
	}
	header := r.Header.Get("Authorization")
	if header == "" {
		return Caller{Role: Anonymous}, nil
	}
	if scheme, secret, _ := strings.Cut(header, " "); strings.EqualFold(scheme, "Bearer") {
		return identifyToken(s, Hash(strings.TrimSpace(secret)))
	}
	return Caller{Role: Anonymous}, transport.Errorf(connect.CodeUnauthenticated, "cannot read the Authorization header; write it as `Bearer TOKEN`")
}

func identifyNode(s *state.State, leaf *x509.Certificate) (Caller, error) {
	certified, isNode := pki.NodeOf(leaf)
	if !isNode {
		if pki.IsServer(leaf) {
			return Caller{Role: Server}, nil
		}
		if certified, isGateway := pki.GatewayOf(leaf); isGateway {
			return identifyGateway(s, certified, leaf)
		}
		return Caller{Role: Anonymous}, transport.Errorf(connect.CodeUnauthenticated, "the client certificate is not a node's")
	}
	// The handshake checked this too, but a connection can outlive its certificate.
	if time.Now().After(leaf.NotAfter) {
		return Caller{Role: Anonymous, Name: certified.Name}, transport.Errorf(connect.CodeUnauthenticated,
			"the certificate of node %s has expired; remove the node, and join it again with a new token", certified.Name)
	}
	caller := Caller{Role: revokedNode, Name: certified.Name, enrolment: certified.Enrolment}
	switch node := caller.record(s); {
	case node == nil || node.Revoked && node.Empty():
		return caller, caller.revoked()
	case !node.Revoked:
		caller.Role = Node
	}
	return caller, nil
}

func permit(caller Caller, procedure string) error {
	rule, known := table[procedure]
	allowed := slices.Contains(rule.roles, caller.Role)
	switch {
	case !known:
		return transport.Errorf(connect.CodeUnimplemented, "this server has no such procedure; check its spelling, and the server's version")
	case caller.suspended && !rule.whileSuspended:
		return transport.Errorf(connect.CodePermissionDenied,
			"token %s is suspended, since a restore or recovery may have lost its revocation; an operator can run `bulkhead token confirm %[1]s`", caller.Name)
	case allowed && rule.fleetWide && caller.Confined():
		return caller.Outside("the fleet's nodes and servers")
	case allowed:
		return nil
	case caller.Role == Anonymous:
		return transport.Errorf(connect.CodeUnauthenticated, "this call needs a token; set BULKHEAD_TOKEN, or send `Authorization: Bearer TOKEN`")
	case caller.Role == revokedNode:
		return caller.revoked()
	}
	return transport.Errorf(connect.CodePermissionDenied, "the role %q may not call %s", caller.Role, procedure)
}
