package capture

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

// Service implements bulkheadv1connect.EvidenceServiceHandler for the servers, which decide who may call it.
type Service struct {
	Sessions reconcile.Freezer
	Store    *Store
}

// CaptureSession writes nothing on the node, so it works when the disk is full.
func (v Service) CaptureSession(ctx context.Context, request *pb.CaptureSessionRequest, stream *connect.ServerStream[pb.CaptureChunk]) error {
	id := request.GetSession()
	session, err := v.Sessions.Frozen(id)
	if err == nil {
		var manifest *pb.CaptureManifest
		manifest, err = take(ctx, session, stream.Send)
		v.Store.record(about(session.Assignment), "read", manifest.GetFiles(), err)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, reconcile.ErrNoGuest):
		return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalNotRunning}, "%w", err)
	case errors.Is(err, reconcile.ErrNotHeld):
		return transport.Errorf(connect.CodeFailedPrecondition, "cannot capture session %s: %w; run `bulkhead session pause %[1]s` first", id, err)
	case errors.Is(err, reconcile.ErrThawed):
		return transport.Errorf(connect.CodeAborted, "cannot capture session %s: %w; run `bulkhead session pause %[1]s`, and capture it again", id, err)
	case errors.Is(err, reconcile.ErrEnded):
		return transport.Errorf(connect.CodeAborted, "cannot capture session %s: %w; `bulkhead session show %[1]s` says why", id, err)
	}
	return transport.Errorf(connect.CodeFailedPrecondition, "cannot capture session %s: %w", id, err)
}

// ListEvidence leaves filtering and sorting to the servers.
func (v Service) ListEvidence(context.Context, *pb.ListEvidenceRequest) (*pb.ListEvidenceResponse, error) {
	return &pb.ListEvidenceResponse{Evidence: v.Store.list()}, nil
}

func notKept(session string) error {
	return transport.Errorf(connect.CodeNotFound, "the node keeps no evidence of session %.64q; `bulkhead evidence list` shows what it has", session)
}

// FetchEvidence sends the chunks as they were written. It is the client that checks them.
func (v Service) FetchEvidence(_ context.Context, request *pb.EvidenceRequest, stream *connect.ServerStream[pb.CaptureChunk]) error {
	id := request.GetSession()
	if v.Store.find(id) == nil {
		return notKept(id)
	}
	unreadable := func(err error) error {
		return transport.Errorf(connect.CodeDataLoss, "the node cannot read the evidence of session %s: %w", id, err)
	}
	file, err := os.Open(v.Store.path(id, chunksSuffix))
	if err != nil {
		return unreadable(err)
	}
	defer file.Close()
	for chunks := bufio.NewReader(file); ; {
		chunk := &pb.CaptureChunk{}
		if err := protodelim.UnmarshalFrom(chunks, chunk); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return unreadable(err)
		}
		if err := stream.Send(chunk); err != nil {
			return err
		}
	}
}

// DeleteEvidence unlinks the files without overwriting them.
func (v Service) DeleteEvidence(_ context.Context, request *pb.EvidenceRequest) (*pb.Evidence, error) {
	whole := v.Store.find(request.GetSession())
	if whole == nil {
		return nil, notKept(request.GetSession())
	}
	return whole.GetEvidence(), v.Store.remove(whole, "erase")
}
