package rpc

import (
	"cmp"
	"context"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func (v stopService) GetReceipt(ctx context.Context, request *pb.GetReceiptRequest) (*pb.Receipt, error) {
	record, err := state.Query(v.State, func(s *state.State) (*wire.ReceiptRecord, error) {
		if record := s.Receipt(request.GetId()); record != nil && authz.CallerOf(ctx).Owns(s, fleet.ScopeOf(record.GetHome())) {
			return record, nil
		}
		return nil, transport.Errorf(connect.CodeNotFound,
			"there is no receipt %.64q; `bulkhead receipt list` shows those that are kept, and `bulkhead hold list` what is still held", request.GetId())
	})
	if err != nil {
		return nil, err
	}
	return v.await(ctx, record, request.GetWait())
}

// await fails if it is cut short and was given no limit: such a caller takes an unconfirmed answer
// to mean that the deadline has passed.
func (v stopService) await(ctx context.Context, record *wire.ReceiptRecord, wait *durationpb.Duration) (*pb.Receipt, error) {
	if wait != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, wait.AsDuration())
		defer cancel()
	}
	receipt, err := v.Receipts.Await(ctx, record)
	if err != nil && wait == nil {
		return nil, transport.Errorf(connect.CodeUnavailable,
			"the %s is recorded as receipt %s, but this server stopped waiting for its confirmations; ask again", receipt.GetAction(), receipt.GetId())
	}
	return veilAsker(authz.CallerOf(ctx), record, receipt), nil
}

// veilAsker shows a tenant as much of who asked for a stop as it would see of their hold.
func veilAsker(caller authz.Caller, record *wire.ReceiptRecord, receipt *pb.Receipt) *pb.Receipt {
	if caller.Confined() {
		seen := state.ForTenants(&pb.Hold{Scope: receipt.GetScope(), Kind: record.GetKind(), Who: receipt.GetWho(), Reason: receipt.GetReason()})
		receipt.Who, receipt.Reason = seen.GetWho(), seen.GetReason()
	}
	return receipt
}

func (v stopService) ListReceipts(ctx context.Context, request *pb.ListReceiptsRequest) (*pb.ListReceiptsResponse, error) {
	before, err := parsePageToken(request.GetPageToken())
	if err := cmp.Or(checkScopeFilter(request.GetScope()), err); err != nil {
		return nil, err
	}
	caller := authz.CallerOf(ctx)
	var records []*wire.ReceiptRecord
	v.State.Read(func(s *state.State) {
		for record := range s.Receipts() {
			if (before == 0 || record.GetSequence() < before) && passesScopeFilter(request.GetScope(), record.GetHead().GetScope()) &&
				caller.Owns(s, fleet.ScopeOf(record.GetHome())) {
				records = append(records, record)
			}
		}
	})
	slices.SortFunc(records, func(a, b *wire.ReceiptRecord) int { return cmp.Compare(b.GetSequence(), a.GetSequence()) })

	page, size := &pb.ListReceiptsResponse{}, 0
	for _, record := range records {
		if len(page.Receipts) == pageSize(request.GetPageSize()) || size >= maxPageBytes {
			page.NextPageToken = pageToken(before)
			break
		}
		receipt := veilAsker(caller, record, v.Receipts.Summary(record))
		page.Receipts, size, before = append(page.Receipts, receipt), size+proto.Size(receipt), record.GetSequence()
	}
	return page, nil
}
