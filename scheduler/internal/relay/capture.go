package relay

import (
	"context"
	"sync"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// maxTenantCaptures bounds a tenant's captures and fetches through one server. Each is work for the
// cores that a node keeps for all of its sessions.
const maxTenantCaptures = 2

// Evidence implements bulkheadv1connect.EvidenceServiceHandler. The servers store no part of a capture.
type Evidence struct {
	relay *Service

	mu sync.Mutex
	// streams counts those that are open, by tenant.
	streams map[string]int
}

// Evidence returns the evidence service, which shares this one's connections.
func (v *Service) Evidence() *Evidence { return &Evidence{relay: v, streams: map[string]int{}} }

func (l *link) evidence() bulkheadv1connect.EvidenceServiceClient {
	return bulkheadv1connect.NewEvidenceServiceClient(l.conn, transport.BaseURL, connect.WithReadMaxBytes(maxReplyBytes))
}

// CaptureSession leaves it to the node whether the session is frozen, since a hold may be the node's own.
func (v *Evidence) CaptureSession(ctx context.Context, request *pb.CaptureSessionRequest, stream *connect.ServerStream[pb.CaptureChunk]) error {
	id := request.GetSession()
	l, err := v.relay.reach(ctx, id, capturable)
	if err != nil {
		return err
	}
	return v.pass(ctx, stream,
		func(ctx context.Context) (*chunks, error) { return l.evidence().CaptureSession(ctx, request) },
		func(err error) error { return v.relay.explain(ctx, id, l, err) })
}

func capturable(s *state.State, session *state.Session) (bool, error) {
	switch {
	case session.Ended() && session.Evidence == api.EvidenceKept:
		return false, transport.Errorf(connect.CodeFailedPrecondition, "cannot capture session %s: %s; `bulkhead evidence fetch %[1]s` gets what its node has kept", session.ID, s.Fate(session))
	case session.Ended():
		return false, s.CheckLive(session, "capture")
	case !session.Started():
		return false, transport.Errorf(connect.CodeFailedPrecondition, "cannot capture session %s: its command has not started, so there is nothing of it to capture", session.ID)
	}
	return true, nil
}

// FetchEvidence relays a kept capture as it comes.
func (v *Evidence) FetchEvidence(ctx context.Context, request *pb.EvidenceRequest, stream *connect.ServerStream[pb.CaptureChunk]) error {
	l, err := v.locate(ctx, request)
	if err != nil {
		return err
	}
	return v.pass(ctx, stream, func(ctx context.Context) (*chunks, error) { return l.evidence().FetchEvidence(ctx, request) }, l.explain)
}

type chunks = connect.ServerStreamForClient[pb.CaptureChunk]

func (v *Evidence) pass(ctx context.Context, to *connect.ServerStream[pb.CaptureChunk], open func(context.Context) (*chunks, error), explain func(error) error) error {
	if tenant := authz.CallerOf(ctx).Tenant; tenant != "" {
		defer v.count(tenant, -1)
		if v.count(tenant, +1) > maxTenantCaptures {
			return transport.Errorf(connect.CodeResourceExhausted, "tenant %s has %d captures under way; wait for one to end", tenant, maxTenantCaptures)
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	from, err := open(ctx)
	if err != nil {
		return explain(err)
	}
	for from.Receive() {
		if err := to.Send(from.Msg()); err != nil {
			return err
		}
	}
	defer from.Close()
	return explain(from.Err())
}

func (v *Evidence) count(tenant string, change int) int {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.streams[tenant] += change; v.streams[tenant] == 0 {
		delete(v.streams, tenant)
	}
	return v.streams[tenant]
}

// DeleteEvidence leaves Session.evidence as it is, which says what became of the capture at the time.
func (v *Evidence) DeleteEvidence(ctx context.Context, request *pb.EvidenceRequest) (*pb.Evidence, error) {
	l, err := v.locate(ctx, request)
	if err != nil {
		return nil, err
	}
	deleted, err := l.evidence().DeleteEvidence(ctx, request)
	return deleted, l.explain(err)
}
