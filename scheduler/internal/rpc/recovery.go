package rpc

import (
	"bufio"
	"context"
	"slices"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/backup"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type recoveryService struct{ *Backend }

// Backup holds no lock while it sends, so a slow client delays nothing.
func (v recoveryService) Backup(ctx context.Context, _ *pb.BackupRequest, stream *connect.ServerStream[pb.BackupResponse]) error {
	taken := time.Now()
	if err := v.Raft.ConfirmLeader(ctx); err != nil {
		return err
	}
	chunks := bufio.NewWriterSize(backupWriter{stream}, api.MaxChunkBytes)
	snapshot := v.State.Snapshot()
	defer snapshot.Release()
	if err := backup.Write(chunks, snapshot, taken); err != nil {
		return err
	}
	return chunks.Flush()
}

type backupWriter struct {
	stream *connect.ServerStream[pb.BackupResponse]
}

func (w backupWriter) Write(data []byte) (sent int, err error) {
	for chunk := range slices.Chunk(data, api.MaxChunkBytes) {
		if err := w.stream.Send(&pb.BackupResponse{Data: chunk}); err != nil {
			return sent, err
		}
		sent += len(chunk)
	}
	return sent, nil
}

func (v recoveryService) ConfirmNode(ctx context.Context, request *pb.ConfirmNodeRequest) (*pb.Node, error) {
	nodes, which := nodeService(v), &pb.GetNodeRequest{Name: request.GetName()}
	confirm := &wire.ConfirmNode{Name: request.GetName(), ClaimedBy: request.GetClaimedBy()}
	if _, err := state.Query(v.State, func(s *state.State) (any, error) { return nil, v.checkOwnClaim(s, confirm) }); err != nil {
		return nil, err
	}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ConfirmNode{ConfirmNode: confirm}}); err != nil {
		return nil, err
	}
	return nodes.GetNode(ctx, which)
}

// checkOwnClaim lets a node's word forbid a confirmation. A node may be hostile, so only the operator's makes a claim.
func (v recoveryService) checkOwnClaim(s *state.State, confirm *wire.ConfirmNode) error {
	node, err := s.Node(confirm.GetName())
	if err != nil || node.Revoked || !s.Suspended(node) {
		return err
	}
	recorded := s.DescribeNode(node).GetClaimedBy()
	switch own, heard := v.Presence.ClaimOf(node.Name); {
	case !heard && recorded == "":
		return transport.Errorf(connect.CodeFailedPrecondition,
			"cannot confirm node %s: it has not said which tenant it has run; wait until its agent is in touch, or run `bulkhead node remove %[1]s`", node.Name)
	case own != "" && recorded != "" && own != recorded:
		return transport.Errorf(connect.CodeFailedPrecondition,
			"cannot confirm node %s: it says that it has run tenant %q, and it is claimed by %s; run `bulkhead node revoke %[1]s`", node.Name, own, recorded)
	case own != "" && recorded == "" && own != confirm.GetClaimedBy():
		return transport.Errorf(connect.CodeFailedPrecondition,
			"cannot confirm node %s: it says that it has run tenant %q; name that tenant with --claimed-by, or drain and release the node", node.Name, own)
	}
	return nil
}
