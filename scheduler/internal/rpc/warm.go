package rpc

import (
	"context"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func (v sessionService) ListWarmPools(ctx context.Context, request *pb.ListWarmPoolsRequest) (*pb.ListWarmPoolsResponse, error) {
	caller, name := authz.CallerOf(ctx), request.GetPool()
	if name != "" && !caller.OwnsPool(name) {
		return nil, caller.Outside("pool " + name)
	}
	pools := v.Dispatcher.WarmPools(caller, name)
	if name != "" && len(pools) == 0 {
		if _, err := state.Query(v.State, func(s *state.State) (*fleet.Pool, error) { return s.Pool(name) }); err != nil {
			return nil, err
		}
	}
	return &pb.ListWarmPoolsResponse{Pools: pools}, nil
}
