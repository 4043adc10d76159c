package rpc

import (
	"context"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func (v approvalService) Supervise(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	ticket := newTicket(authz.CallerOf(ctx), api.ActionSupervise, request)
	add := &wire.AddHold{Ticket: ticket, Hold: &pb.Hold{
		Id: newID("h-"), Scope: fleet.ScopeOf(request.GetScope()).Proto(), Kind: ticket.GetKind(), Who: ticket.GetWho(), Reason: ticket.GetReason(),
	}}
	return v.changeSupervision(ctx, request, ticket, &wire.Command{Kind: &wire.Command_Supervise{Supervise: add}})
}

func (v approvalService) Unsupervise(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	caller := authz.CallerOf(ctx)
	lift := &wire.LiftHolds{Scope: fleet.ScopeOf(request.GetScope()).Proto(), Ticket: newTicket(caller, api.ActionUnsupervise, request), Kinds: caller.Lifts()}
	return v.changeSupervision(ctx, request, lift.GetTicket(), &wire.Command{Kind: &wire.Command_Unsupervise{Unsupervise: lift}})
}

func (v approvalService) changeSupervision(ctx context.Context, request *pb.StopRequest, ticket *wire.Ticket, command *wire.Command) (*pb.Receipt, error) {
	understood := &pb.StopRequest{Scope: request.GetScope(), Reason: request.GetReason(), Wait: request.GetWait(), IdempotencyKey: request.GetIdempotencyKey()}
	if !proto.Equal(request, understood) {
		return nil, invalid("supervision takes only scope, reason, wait and idempotency_key, so nothing was changed; leave out the rest")
	}
	return stopService(v).stop(ctx, request, ticket, command)
}

// checkReads keeps a tenant admin from emptying an operator's supervision by calling every tool a read.
func (f fleetService) checkReads(caller authz.Caller, current, next *pb.Fleet) error {
	var supervisions []*wire.HoldRecord
	f.State.Read(func(s *state.State) { supervisions = s.Supervisions() })
	for _, record := range supervisions {
		pool := record.GetHold().GetScope().GetName()
		if !caller.OwnsPool(pool) || slices.Contains(caller.Lifts(), record.GetHold().GetKind()) {
			continue
		}
		before, after := readsOf(current, pool), readsOf(next, pool)
		for _, grant := range slices.Sorted(maps.Keys(after)) {
			if !proto.Equal(before[grant], after[grant]) {
				return operatorOnly("add or change a read, such as " + grant + ", while an operator supervises pool " + pool)
			}
		}
	}
	return nil
}

// readsOf returns, for each of a pool's grants that is a read, that tool and where it leads.
func readsOf(f *pb.Fleet, pool string) map[string]*pb.Destination {
	reads := map[string]*pb.Destination{}
	at := slices.IndexFunc(f.GetPools(), func(p *pb.Pool) bool { return poolName(p) == pool })
	if at < 0 {
		return reads
	}
	for _, destination := range f.GetDestinations() {
		if destination.GetTenant() != fleet.TenantOf(pool) {
			continue
		}
		for _, tool := range destination.GetTools() {
			if grant := destination.GetName() + "/" + tool.GetName(); tool.GetRead() && slices.Contains(f.GetPools()[at].GetTools(), grant) {
				reads[grant] = &pb.Destination{Url: destination.GetUrl(), Tools: []*pb.Tool{tool}}
			}
		}
	}
	return reads
}
