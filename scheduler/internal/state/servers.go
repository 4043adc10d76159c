package state

import (
	"maps"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const maxServerGrants = 64

func (s *State) addServerGrant(grant *wire.ServerGrant) error {
	if len(s.serverGrants) >= maxServerGrants {
		maps.DeleteFunc(s.serverGrants, func(_ string, g *wire.ServerGrant) bool { return g.GetExpiresUnixNano() <= s.now })
	}
	if len(s.serverGrants) >= maxServerGrants {
		return transport.Errorf(connect.CodeResourceExhausted, "%d server tokens have not expired, which is the limit; wait for some to", maxServerGrants)
	}
	s.serverGrants[string(grant.GetTokenHash())] = grant
	return nil
}

// CheckServerGrant lets the server that has used a token use it again, since it may have missed the answer.
func (s *State) CheckServerGrant(use *wire.UseServerGrant, now int64) error {
	grant := s.serverGrants[string(use.GetTokenHash())]
	if grant == nil || grant.GetExpiresUnixNano() <= now || grant.GetUsedBy() != "" && grant.GetUsedBy() != use.GetId() {
		return transport.Errorf(connect.CodeUnauthenticated, "the server token is unknown, used or expired; make another with `bulkhead server token`")
	}
	return nil
}

func (s *State) useServerGrant(use *wire.UseServerGrant) error {
	if err := s.CheckServerGrant(use, s.now); err != nil {
		return err
	}
	grant := proto.CloneOf(s.serverGrants[string(use.GetTokenHash())])
	grant.UsedBy, s.serverGrants[string(use.GetTokenHash())] = use.GetId(), grant
	return nil
}

// LogVersion is the newest version of the log that may be written: every member can apply it.
func (s *State) LogVersion() uint32 {
	if s.cluster == nil { // A new fleet has only its founder.
		return LogVersion
	}
	return max(s.cluster.GetLogVersion(), 1)
}

func (s *State) raiseLogVersion(version uint32) {
	if version > s.LogVersion() {
		s.cluster = proto.CloneOf(s.cluster)
		s.cluster.LogVersion = version
	}
}
