package state

import (
	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// KeysSequence rises with each change of the signing keys, and with each restore, which may bring back
// older ones. Like the epoch, it is the time of the change in milliseconds where it can be.
func (s *State) KeysSequence() uint64 {
	return max(s.cluster.GetKeysSequence(), s.cluster.GetEpoch())
}

func (s *State) setSigningKeys(command *wire.SetSigningKeys) error {
	if command.GetBaseSequence() != s.KeysSequence() {
		return transport.Errorf(connect.CodeAborted, "the signing keys have changed meanwhile; try again")
	}
	if len(command.GetX509Keys()) == 0 || len(command.GetX509Keys()) != len(command.GetJwtKeys()) {
		return transport.Errorf(connect.CodeInvalidArgument, "the fleet needs signing keys, in pairs")
	}
	sequence := max(s.KeysSequence()+1, uint64(max(s.now, 0)/1e6))
	s.cluster = proto.CloneOf(s.cluster)
	s.cluster.X509Keys, s.cluster.JwtKeys, s.cluster.KeysSequence = command.GetX509Keys(), command.GetJwtKeys(), sequence
	return nil
}

// Accepts reports whether a destination should take a session's identity, if it has not expired.
// It is the test by which a gateway lets the session through.
func (s *State) Accepts(session *Session, tenant, destination string) bool {
	return session.Tenant() == tenant && s.hasEgress(session) && s.fleet.Pools[session.Spec.GetPool()].Grants(destination) && !s.Held(session)
}
