package state

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// maxGateways bounds every receipt, and every node's renewal.
const maxGateways = 64

// GatewayKey names a gateway wherever nodes are named too. No node's name has a slash.
func GatewayKey(name string) string { return api.PartyGateway + "/" + name }

// PartyKey is the name under which a party owes and confirms receipts.
func PartyKey(party *pb.Party) string {
	if party.GetKind() == api.PartyGateway {
		return GatewayKey(party.GetName())
	}
	return party.GetName()
}

// GatewayIdentity is what a gateway's certificates say.
func GatewayIdentity(gateway *wire.GatewayRecord) pki.Gateway {
	return pki.Gateway{Name: gateway.GetName(), Enrolment: enrolment(gateway.GetJoinedUnixNano(), gateway.GetKeyHash())}
}

// Gateway returns the gateway of this name, or an error for the caller.
func (s *State) Gateway(name string) (*wire.GatewayRecord, error) {
	if gateway := s.gateways[name]; gateway != nil {
		return gateway, nil
	}
	return nil, notFound("gateway", transport.Clip(name, 64), "`bulkhead gateway list` shows the gateways")
}

// Gateways returns the gateways by name.
func (s *State) Gateways() []*wire.GatewayRecord {
	return slices.SortedFunc(maps.Values(s.gateways), func(a, b *wire.GatewayRecord) int { return cmp.Compare(a.GetName(), b.GetName()) })
}

// CheckGatewayJoin is CheckJoin for a gateway.
func (s *State) CheckGatewayJoin(join *wire.JoinNode, now int64) (repeat bool, err error) {
	existing := s.gateways[join.GetName()]
	if existing != nil && !existing.GetRevoked() && bytes.Equal(existing.GetKeyHash(), join.GetKeyHash()) &&
		bytes.Equal(existing.GetTokenHash(), join.GetTokenHash()) && now-existing.GetJoinedUnixNano() < int64(joinRepeatWindow) {
		return true, nil
	}
	switch grant := s.JoinGrant(join.GetTokenHash()); {
	case !grant.GetGateway() || grant.GetExpiresUnixNano() <= now:
		return false, transport.Errorf(connect.CodeUnauthenticated, "the join token is a node's, or is revoked, unknown, used or expired; make another with `bulkhead gateway token`")
	case existing != nil:
		return false, transport.Errorf(connect.CodeAlreadyExists, "a gateway named %s has already joined; choose another name, or run `bulkhead gateway remove %[1]s`", join.GetName())
	case len(s.gateways) >= maxGateways:
		return false, transport.Errorf(connect.CodeResourceExhausted, "the fleet has %d gateways, which is the limit; run `bulkhead gateway remove` for one that is gone", maxGateways)
	}
	return false, nil
}

func (s *State) joinGateway(join *wire.JoinNode) error {
	if repeat, err := s.CheckGatewayJoin(join, s.now); repeat || err != nil {
		return err
	}
	s.spendJoinGrant(s.JoinGrant(join.GetTokenHash()))
	s.putGateway(&wire.GatewayRecord{Name: join.GetName(), KeyHash: join.GetKeyHash(), TokenHash: join.GetTokenHash(), JoinedUnixNano: s.now})
	return nil
}

func (s *State) putGateway(gateway *wire.GatewayRecord) {
	s.gateways[gateway.GetName()] = gateway
	s.changes.gateways = true
}

func (s *State) changeGateway(command *wire.ChangeGateway) error {
	gateway, err := s.Gateway(command.GetName())
	switch {
	case err != nil:
		return err
	case GatewayIdentity(gateway).Enrolment != command.GetEnrolment():
		return transport.Errorf(connect.CodeAborted, "gateway %s was removed meanwhile, and another has taken its name", gateway.GetName())
	case command.GetRemove():
		return s.removeGateway(gateway)
	case gateway.GetRevoked() && !command.GetRevoke():
		return refuse(api.RefusalNodeRevoked, "gateway %s is revoked, and nothing undoes that; run `bulkhead gateway remove %[1]s`, empty its data directory and join it again", gateway.GetName())
	}
	gateway = proto.CloneOf(gateway)
	switch change := command.GetChange().(type) {
	case *wire.ChangeGateway_Address:
		gateway.Address = change.Address
	case *wire.ChangeGateway_Draining:
		gateway.Draining = change.Draining
	case *wire.ChangeGateway_Confirm:
		gateway.Suspended = false
	case *wire.ChangeGateway_Revoke:
		gateway.Revoked = true
	}
	s.putGateway(gateway)
	return nil
}

// removeGateway insists on a revocation, so that no gateway holds a lease that receipts know nothing of.
func (s *State) removeGateway(gateway *wire.GatewayRecord) error {
	if !gateway.GetRevoked() {
		return refuse(api.RefusalInUse, "cannot remove gateway %s: it may still hold a lease; run `bulkhead gateway revoke %[1]s` first", gateway.GetName())
	}
	s.writeOff(GatewayKey(gateway.GetName()))
	delete(s.gateways, gateway.GetName())
	return nil
}

// suspendGateways keeps every secret from a gateway whose revocation a recovery may have lost.
func (s *State) suspendGateways() {
	for _, gateway := range s.Gateways() {
		gateway = proto.CloneOf(gateway)
		gateway.Suspended = true
		s.putGateway(gateway)
	}
}
