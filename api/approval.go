package api

import (
	"context"
	"iter"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
)

// The actions that turn the degraded mode on and off. They have receipts, and a supervision is listed among the holds.
const (
	ActionSupervise   = "supervise"
	ActionUnsupervise = "unsupervise"
)

// The states of an approval.
const (
	ApprovalPending  = "pending"
	ApprovalApproved = "approved"
	ApprovalDenied   = "denied"
	ApprovalExpired  = "expired"
	// ApprovalWithdrawn means that the request ended before anyone had decided, as it does when its session is paused.
	ApprovalWithdrawn = "withdrawn"
)

// The reasons of a Refusal in a supervised pool.
const (
	// RefusalSupervised is for what cannot be put before a person, and so is not done at all.
	RefusalSupervised = "supervised"
	// RefusalNotApproved is for a request that was denied, expired or withdrawn. It was not carried out.
	RefusalNotApproved = "not_approved"
)

// keyedApprovals is as keyedStops.
type keyedApprovals struct{ rpc.ApprovalServiceClient }

func (a keyedApprovals) Supervise(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return a.ApprovalServiceClient.Supervise(ctx, keyedStop(request))
}

func (a keyedApprovals) Unsupervise(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return a.ApprovalServiceClient.Unsupervise(ctx, keyedStop(request))
}

// WatchApprovals is the call of that name, carried on as Watch is. It yields a message with no
// approval each time that it has made contact, and then every request that waits.
func (c *Client) WatchApprovals(ctx context.Context, filter *pb.ApprovalFilter) iter.Seq2[*pb.WatchApprovalsResponse, error] {
	return follow(ctx, &pb.WatchApprovalsRequest{Filter: filter}, c.Approvals.WatchApprovals)
}
