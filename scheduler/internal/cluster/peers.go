package cluster

import (
	"context"
	"crypto/tls"
	"fmt"
	"regexp"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/release"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	maxMembers   = 7
	admitTimeout = 10 * time.Second
)

var idPattern = regexp.MustCompile(`^[^.]+\.[a-z2-7]{10}$`)

type peerService struct{ *Cluster }

func (c *Cluster) status() *wire.StatusResponse {
	raft := c.Raft.Status()
	status := &wire.StatusResponse{
		Id: c.config.Self.ID, Address: c.config.Self.Address, State: raft.Role, AppliedIndex: raft.AppliedIndex,
		Release: release.Version(), LogVersion: state.LogVersion,
	}
	c.state.Read(func(s *state.State) { status.Epoch = s.Position().GetEpoch() })
	return status
}

func (v peerService) Status(ctx context.Context, request *wire.StatusRequest) (*wire.StatusResponse, error) {
	v.directory.hear(request.GetId(), request.GetAddress())
	stranger := func() bool {
		_, member := v.member(func(m raftstore.Member) bool { return m.ID == request.GetId() })
		return !member
	}
	status := v.status()
	// The barrier commits any removal that is under way, and fails on a deposed leader.
	status.CallerRemoved = stranger() && v.Raft.Settled(ctx) && stranger()
	return status, nil
}

func (v peerService) ReadIndex(ctx context.Context, _ *wire.ReadIndexRequest) (*wire.ReadIndexResponse, error) {
	if err := v.Raft.ConfirmLeader(ctx); err != nil {
		return nil, err
	}
	return state.Query(v.state, func(s *state.State) (*wire.ReadIndexResponse, error) {
		return &wire.ReadIndexResponse{Index: s.Position().GetIndex()}, nil
	})
}

// Admit checks the token first, so that a stranger learns nothing and cannot grow the log, and
// spends it last, so that a refusal leaves it for another try.
func (v peerService) Admit(ctx context.Context, request *wire.AdmitRequest) (*wire.AdmitResponse, error) {
	use := &wire.UseServerGrant{TokenHash: authz.Hash(request.GetToken()), Id: request.GetId()}
	written, err := state.Query(v.state, func(s *state.State) (uint32, error) {
		return s.LogVersion(), s.CheckServerGrant(use, time.Now().UnixNano())
	})
	if err != nil {
		return nil, err
	}
	name := NameOf(request.GetId())
	if _, err := transport.ParseAddrs([]string{request.GetAddress()}); err != nil || fleet.ValidateName(name) != nil || !idPattern.MatchString(request.GetId()) {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "a server needs a valid id and a HOST:PORT address")
	}
	if request.GetLogVersion() < written {
		return nil, transport.Errorf(connect.CodeFailedPrecondition,
			"the fleet writes version %d of the log, and this server can apply only %d; upgrade it first", written, request.GetLogVersion())
	}
	return v.config.Keys, v.change(ctx, func() error {
		namesake, err := v.named(name)
		repeat := err == nil && namesake.ID == request.GetId()
		switch {
		case repeat:
		case err == nil:
			return transport.Errorf(connect.CodeAlreadyExists, "there is already a server named %s; choose another --name, or run `bulkhead server remove %[1]s`", name)
		case len(v.Raft.Members()) >= maxMembers:
			return transport.Errorf(connect.CodeResourceExhausted, "there are %d servers, which is the limit; remove one first", maxMembers)
		}
		if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_UseServerGrant{UseServerGrant: use}}); err != nil || repeat {
			return err
		}
		return v.Raft.Put(ctx, raftstore.Member{ID: request.GetId(), Address: request.GetAddress()})
	})
}

// Join asks each of the seeds in turn to admit a server, until one does or refuses.
func Join(ctx context.Context, seeds []string, config *tls.Config, self raftstore.Member, token string, log zerolog.Logger) (*wire.AdmitResponse, error) {
	request := &wire.AdmitRequest{Token: token, Id: self.ID, Address: self.Address, LogVersion: state.LogVersion}
	for try := 0; ; try++ {
		seed := seeds[try%len(seeds)]
		line := transport.NewLine(func() string { return seed }, config)
		timed, cancel := context.WithTimeout(ctx, admitTimeout)
		keys, err := wireconnect.NewPeerServiceClient(line, transport.BaseURL, connect.WithReadMaxBytes(2*maxReplyBytes)).Admit(timed, request)
		cancel()
		line.HangUp()
		if err == nil {
			return keys, nil
		}
		if code := connect.CodeOf(err); code != connect.CodeUnavailable && code != connect.CodeDeadlineExceeded {
			return nil, fmt.Errorf("cannot join the fleet at %s: %w", seed, err)
		}
		log.Warn().Err(err).Str("address", seed).Msg("cannot join the fleet yet; check --addr and --cacert")
		if (try+1)%len(seeds) == 0 && !transport.Sleep(ctx, surveyPeriod) {
			return nil, ctx.Err()
		}
	}
}
