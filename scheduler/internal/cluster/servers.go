package cluster

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	defaultTokenLife = time.Hour
	maxTokenLife     = 24 * time.Hour
	transferTimeout  = 5 * time.Second
)

// Mount adds the server and peer services to mux. Both the local handler and the leader's need them.
func (c *Cluster) Mount(mux *http.ServeMux, options connect.HandlerOption) {
	mux.Handle(bulkheadv1connect.NewServerServiceHandler(serverService{c}, options))
	mux.Handle(wireconnect.NewPeerServiceHandler(peerService{c}, options))
}

type serverService struct{ *Cluster }

func (v serverService) ListServers(ctx context.Context, _ *pb.ListServersRequest) (*pb.ListServersResponse, error) {
	members := v.Raft.Members()
	statuses := v.directory.survey(ctx, members)
	list, led := &pb.ListServersResponse{}, false
	v.state.Read(func(s *state.State) { list.LogVersion, list.Epoch = s.LogVersion(), s.Position().GetEpoch() })
	for _, member := range members {
		status := statuses[member.ID]
		if member.ID == v.config.Self.ID {
			status = v.status()
		}
		server := &pb.Server{
			Name: NameOf(member.ID), Address: v.directory.advertised(member), Voter: member.Voter,
			State: cmp.Or(status.GetState(), api.ServerUnreachable), AppliedIndex: status.GetAppliedIndex(),
			Release: status.GetRelease(), LogVersion: status.GetLogVersion(),
		}
		if status != nil && !member.Voter {
			server.State = api.ServerJoining
		}
		list.Servers, led = append(list.Servers, server), led || server.State == api.ServerLeader
	}
	slices.SortFunc(list.Servers, func(a, b *pb.Server) int { return strings.Compare(a.GetName(), b.GetName()) })
	spare := v.spare(voters(members), statuses)
	list.Quorum, list.Tolerates = led && spare >= 0, uint32(max(spare, 0))
	return list, nil
}

func voters(members []raftstore.Member) []raftstore.Member {
	return slices.DeleteFunc(slices.Clone(members), func(m raftstore.Member) bool { return !m.Voter })
}

// answering keeps this server, and the members that have a status.
func (c *Cluster) answering(members []raftstore.Member, statuses map[string]*wire.StatusResponse) []raftstore.Member {
	return slices.DeleteFunc(slices.Clone(members), func(m raftstore.Member) bool { return m.ID != c.config.Self.ID && statuses[m.ID] == nil })
}

// Spare returns how many more voters answered this server lately than a quorum needs. It asks none of them.
func (c *Cluster) Spare() int { return c.spare(voters(c.Raft.Members()), c.directory.answers()) }

// spare is how many more voters answer than a quorum needs.
func (c *Cluster) spare(voters []raftstore.Member, statuses map[string]*wire.StatusResponse) int {
	return len(c.answering(voters, statuses)) - (len(voters)/2 + 1)
}

func (c *Cluster) member(matches func(raftstore.Member) bool) (raftstore.Member, bool) {
	members := c.Raft.Members()
	if at := slices.IndexFunc(members, matches); at >= 0 {
		return members[at], true
	}
	return raftstore.Member{}, false
}

func (c *Cluster) named(name string) (raftstore.Member, error) {
	member, found := c.member(func(m raftstore.Member) bool { return NameOf(m.ID) == name })
	if !found {
		return member, transport.Errorf(connect.CodeNotFound, "there is no server %.64q; see `bulkhead server members`", name)
	}
	return member, nil
}

// change runs a check of the members, and the change that rests on it, with no other between them.
func (c *Cluster) change(ctx context.Context, checkAndChange func() error) error {
	select {
	case c.changing <- struct{}{}:
		defer func() { <-c.changing }()
		return checkAndChange()
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (v serverService) CreateServerToken(ctx context.Context, request *pb.CreateServerTokenRequest) (*pb.ServerToken, error) {
	life := defaultTokenLife
	if request.GetTtl() != nil {
		life = request.GetTtl().AsDuration()
	}
	if life <= 0 || life > maxTokenLife {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "ttl must be above 0s and at most %s", maxTokenLife)
	}
	token, hash := authz.NewToken("bhs_")
	expires := time.Now().Add(life)
	grant := &wire.ServerGrant{TokenHash: hash, ExpiresUnixNano: expires.UnixNano()}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_AddServerGrant{AddServerGrant: grant}}); err != nil {
		return nil, err
	}
	return &pb.ServerToken{Token: token, ExpiresAt: timestamppb.New(expires)}, nil
}

func (v serverService) RemoveServer(ctx context.Context, request *pb.RemoveServerRequest) (*pb.RemoveServerResponse, error) {
	return &pb.RemoveServerResponse{}, v.change(ctx, func() error {
		leaving, err := v.named(request.GetName())
		if err != nil {
			return err
		}
		members := v.Raft.Members()
		staying := slices.DeleteFunc(voters(members), func(m raftstore.Member) bool { return m.ID == leaving.ID })
		if len(staying) == 0 {
			return transport.Errorf(connect.CodeFailedPrecondition, "cannot remove %s: it is the only server with a vote; add another first", request.GetName())
		}
		if statuses := v.directory.survey(ctx, members); v.spare(staying, statuses) < 0 {
			return transport.Errorf(connect.CodeFailedPrecondition,
				"cannot remove %s: only %d of the %d voters that would remain answer, which is no quorum; first bring back or remove those that do not",
				request.GetName(), len(v.answering(staying, statuses)), len(staying))
		}
		return v.Raft.Remove(ctx, leaving.ID)
	})
}

func (v serverService) TransferLeadership(ctx context.Context, request *pb.TransferLeadershipRequest) (*pb.TransferLeadershipResponse, error) {
	heirs := v.heirs(v.directory.survey(ctx, v.Raft.Members()))
	if request.GetName() != "" {
		heir, err := v.named(request.GetName())
		if err != nil {
			return nil, err
		}
		if heir.ID == v.config.Self.ID {
			return &pb.TransferLeadershipResponse{Leader: request.GetName()}, nil
		}
		if heirs = slices.DeleteFunc(heirs, func(m raftstore.Member) bool { return m.ID != heir.ID }); len(heirs) == 0 {
			return nil, transport.Errorf(connect.CodeFailedPrecondition, "cannot make %s the leader: it has no vote yet, or does not answer; see `bulkhead server members`", request.GetName())
		}
	}
	if len(heirs) == 0 {
		return nil, transport.Errorf(connect.CodeFailedPrecondition, "cannot hand over leadership: no other server with a vote answers; see `bulkhead server members`")
	}
	// The call's own context ends with the term that it is to end.
	leader, err := v.transfer(context.WithoutCancel(ctx), heirs[0])
	if err != nil {
		return nil, transport.Errorf(connect.CodeAborted, "%s did not take over (%w); try again", NameOf(heirs[0].ID), err)
	}
	return &pb.TransferLeadershipResponse{Leader: NameOf(leader)}, nil
}

// heirs are the other voters that answer, the furthest along first.
func (c *Cluster) heirs(statuses map[string]*wire.StatusResponse) []raftstore.Member {
	heirs := slices.DeleteFunc(voters(c.Raft.Members()), func(m raftstore.Member) bool { return statuses[m.ID] == nil })
	slices.SortStableFunc(heirs, func(a, b raftstore.Member) int {
		return cmp.Compare(statuses[b.ID].GetAppliedIndex(), statuses[a.ID].GetAppliedIndex())
	})
	return heirs
}

// transfer returns who leads afterwards, which an election may make another than the heir.
func (c *Cluster) transfer(ctx context.Context, heir raftstore.Member) (leader string, err error) {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	if err := c.Raft.Transfer(ctx, heir); err != nil {
		return "", err
	}
	for {
		leader, changed := c.Raft.Leader()
		if leader == c.config.Self.ID {
			return "", errors.New("it lost the election")
		}
		if leader != "" {
			return leader, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
}

// handOver spares the cluster the wait for an election, if this server leads.
func (c *Cluster) handOver(ctx context.Context) {
	heirs := c.heirs(c.directory.answers())
	// Those that have come back since the latest survey are worth a try too.
	for _, voter := range voters(c.Raft.Members()) {
		if voter.ID != c.config.Self.ID && !slices.Contains(heirs, voter) {
			heirs = append(heirs, voter)
		}
	}
	for _, heir := range heirs {
		if leader, _ := c.Raft.Leader(); leader != c.config.Self.ID {
			return
		}
		_, err := c.transfer(ctx, heir)
		c.config.Log.Err(err).Str("to", NameOf(heir.ID)).Msg("handing over leadership")
	}
}
