package authz

import (
	"crypto/x509"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Holder names a calling node or gateway among all that hold leases.
func (c Caller) Holder() string {
	if c.Role == Gateway {
		return state.GatewayKey(c.Name)
	}
	return c.Name
}

// Gateway returns the calling gateway, unless it was revoked. A stream asks again at each turn.
func (c Caller) Gateway(s *state.State) (*wire.GatewayRecord, error) {
	gateway, err := s.Gateway(c.Name)
	if err != nil || c.Role != Gateway || gateway.GetRevoked() || state.GatewayIdentity(gateway).Enrolment != c.enrolment {
		return nil, transport.Refuse(connect.CodePermissionDenied, &pb.Refusal{Reason: api.RefusalNodeRevoked},
			"gateway %s was revoked or removed; empty its data directory and join it again with a new token", c.Name)
	}
	return gateway, nil
}

// CheckGateway refuses a calling gateway that may not act for sessions just now. Other callers pass.
func (c Caller) CheckGateway(s *state.State) error {
	if c.Role != Gateway {
		return nil
	}
	gateway, err := c.Gateway(s)
	if gateway.GetSuspended() {
		return transport.Errorf(connect.CodePermissionDenied,
			"gateway %s is suspended, since a restore or recovery may have lost its revocation; an operator can run `bulkhead gateway confirm %[1]s`", c.Name)
	}
	return err
}

func identifyGateway(s *state.State, certified pki.Gateway, leaf *x509.Certificate) (Caller, error) {
	if time.Now().After(leaf.NotAfter) {
		return Caller{Role: Anonymous, Name: certified.Name}, transport.Errorf(connect.CodeUnauthenticated,
			"the certificate of gateway %s has expired; remove the gateway, and join it again with a new token", certified.Name)
	}
	caller := Caller{Role: Gateway, Name: certified.Name, enrolment: certified.Enrolment}
	_, err := caller.Gateway(s)
	return caller, err
}
