package relay

import (
	"context"
	"crypto/sha256"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// DownloadArtifact implements bulkheadv1connect.ArtifactContentServiceHandler.
func (v *Service) DownloadArtifact(ctx context.Context, request *pb.DownloadArtifactRequest, stream *connect.ServerStream[pb.DownloadArtifactResponse]) error {
	var to pki.Node
	var address string
	artifact, err := state.Query(v.state, func(s *state.State) (*pb.Artifact, error) {
		caller := authz.CallerOf(ctx)
		record, err := caller.Artifact(s, request.GetId())
		if err != nil {
			return nil, err
		}
		if err := checkDownload(caller, request, s.ArtifactState(record, time.Now())); err != nil {
			return nil, err
		}
		node, err := s.Node(record.GetArtifact().GetNode())
		if err == nil {
			to, address = node.Identity(), node.Offer.GetAddress()
		}
		return record.GetArtifact(), err
	})
	if err != nil {
		return err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	store := wireconnect.NewArtifactStoreServiceClient(v.linkTo(to, address).conn, transport.BaseURL, connect.WithReadMaxBytes(maxReplyBytes))
	chunks, err := store.ReadArtifact(ctx, &wire.ReadArtifactRequest{Session: artifact.GetSession(), Digest: artifact.GetDigest()})
	if err != nil {
		return unreadable(artifact, err)
	}
	err = sendVerified(artifact, chunks, func(data []byte) error { return stream.Send(&pb.DownloadArtifactResponse{Data: data}) })
	cancel() // Or Close would wait for a node that goes on sending.
	_ = chunks.Close()
	return err
}

func checkDownload(caller authz.Caller, request *pb.DownloadArtifactRequest, word string) error {
	switch id := request.GetId(); {
	case word == api.ArtifactClean, word == api.ArtifactApproved, word == api.ArtifactFlagged && request.GetForReview() && caller.Reviews():
		return nil
	case word == api.ArtifactFlagged && caller.Reviews():
		return transport.Errorf(connect.CodePermissionDenied, "artifact %s is flagged; look at it with --for-review, and then run `bulkhead artifact approve %[1]s`", id)
	case word == api.ArtifactFlagged:
		return transport.Errorf(connect.CodePermissionDenied, "artifact %s is flagged; it waits for an operator or the tenant's admin to run `bulkhead artifact approve %[1]s`", id)
	case word == api.ArtifactRejected:
		return transport.Errorf(connect.CodePermissionDenied, "artifact %s was rejected; `bulkhead artifact show %[1]s` says by whom", id)
	default:
		return transport.Errorf(connect.CodeFailedPrecondition, "artifact %s has no content, as its state is %q; `bulkhead artifact show %[1]s` says more", id, word)
	}
}

// sendVerified keeps the last chunk back until all of the content is known to be what was scanned and reviewed.
func sendVerified(artifact *pb.Artifact, chunks *connect.ServerStreamForClient[wire.ReadArtifactResponse], send func([]byte) error) error {
	sum, size := sha256.New(), uint64(0)
	var last []byte
	for chunks.Receive() {
		data := chunks.Msg().GetData()
		sum.Write(data)
		if size += uint64(len(data)); size > artifact.GetSizeBytes() || len(data) == 0 {
			break
		}
		if last != nil {
			if err := send(last); err != nil {
				return err
			}
		}
		last = data
	}
	if err := chunks.Err(); err != nil {
		return unreadable(artifact, err)
	}
	if size != artifact.GetSizeBytes() || wire.Digest(sum) != artifact.GetDigest() {
		return transport.Errorf(connect.CodeDataLoss, "what node %s has as artifact %s does not match its digest; examine that node, and run the session again", artifact.GetNode(), artifact.GetId())
	}
	return send(last)
}

// unreadable passes on none of the node's words.
func unreadable(artifact *pb.Artifact, err error) error {
	if connect.CodeOf(err) == connect.CodeNotFound {
		return transport.Errorf(connect.CodeNotFound, "node %s no longer has artifact %s: its store was full, or it was erased; run the session again", artifact.GetNode(), artifact.GetId())
	}
	return transport.Errorf(connect.CodeUnavailable, "cannot read artifact %s from node %s (%s); see `bulkhead node show %[2]s`", artifact.GetId(), artifact.GetNode(), connect.CodeOf(err))
}
