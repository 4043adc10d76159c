package rpc

import (
	"context"
	"errors"
	"path"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type fleetService struct{ *Backend }

func (f fleetService) GetFleet(ctx context.Context, _ *pb.GetFleetRequest) (*pb.Fleet, error) {
	current, _ := f.current()
	return fleetFor(authz.CallerOf(ctx), current), nil
}

func (f fleetService) current() (spec *pb.Fleet, revision uint64) {
	f.State.Read(func(s *state.State) {
		var compiled *fleet.Compiled
		compiled, revision = s.Fleet()
		spec = compiled.Spec
	})
	return spec, revision
}

func (f fleetService) Apply(ctx context.Context, request *pb.ApplyRequest) (*pb.FleetChanges, error) {
	if proto.Size(request.GetFleet()) == 0 {
		return nil, invalid("the request has no fleet; to remove everything, delete each tenant")
	}
	changes, err := f.change(ctx, request.GetDryRun(), func(current *pb.Fleet) (*pb.Fleet, error) {
		if caller := authz.CallerOf(ctx); caller.Confined() {
			next, err := mergeForTenant(caller, current, request.GetFleet(), request.GetPrune())
			if err != nil {
				return nil, err
			}
			return next, f.checkReads(caller, current, next)
		}
		merged, err := fleet.Merge(current, request.GetFleet(), request.GetPrune())
		if err != nil {
			return nil, err
		}
		return merged, checkImages(merged)
	})
	if err != nil {
		return nil, err
	}
	changes.Warnings = f.missingSecrets(authz.CallerOf(ctx), request.GetFleet())
	changes.Warnings = append(changes.Warnings, expiredPools(request.GetFleet())...)
	return changes, nil
}

// checkImages keeps tags out, so that every node runs the same bytes and no server talks to a registry.
func checkImages(f *pb.Fleet) error {
	for _, pool := range f.GetPools() {
		image, err := ref.Parse(pool.GetImage())
		switch {
		case err != nil:
		case !image.Pinned():
			err = errors.New("it is not pinned; add its @sha256: digest, or use `bulkhead apply`, which does")
		case image.LayoutPath() != "" && !path.IsAbs(image.LayoutPath()):
			err = errors.New("its path is relative; give the absolute path that it has on the nodes")
		}
		if err != nil {
			return invalid("pool %s/%s: cannot use image %s: %w", pool.GetTenant(), pool.GetName(), pool.GetImage(), err)
		}
	}
	return nil
}

func (f fleetService) DeletePool(ctx context.Context, request *pb.DeletePoolRequest) (*pb.FleetChanges, error) {
	if caller := authz.CallerOf(ctx); !caller.OwnsPool(request.GetPool()) {
		return nil, caller.Outside("pool " + request.GetPool())
	}
	return f.change(ctx, false, func(current *pb.Fleet) (*pb.Fleet, error) {
		return fleet.WithoutPool(current, request.GetPool())
	})
}

func (f fleetService) DeleteTenant(ctx context.Context, request *pb.DeleteTenantRequest) (*pb.FleetChanges, error) {
	return f.change(ctx, false, func(current *pb.Fleet) (*pb.Fleet, error) {
		return fleet.WithoutTenant(current, request.GetTenant(), request.GetCascade())
	})
}

// change derives the next fleet from the present one, and starts over if another change got in first.
func (f fleetService) change(ctx context.Context, dryRun bool, derive func(*pb.Fleet) (*pb.Fleet, error)) (*pb.FleetChanges, error) {
	for {
		current, revision := f.current()
		next, err := derive(current)
		if err != nil {
			return nil, fleetError(err)
		}
		if err := f.check(next); err != nil {
			return nil, err
		}
		changes := &pb.FleetChanges{Changes: fleet.Diff(current, next), DryRun: dryRun}
		if dryRun || proto.Equal(current, next) {
			return changes, nil
		}
		_, err = f.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_SetFleet{SetFleet: &wire.SetFleet{Fleet: next, BaseRevision: revision}}})
		if !errors.Is(err, state.ErrStaleFleet) {
			return changes, err
		}
	}
}

// check lets a dry run fail where the real one would.
func (f fleetService) check(next *pb.Fleet) error {
	compiled, err := fleet.Compile(next)
	if err != nil {
		return fleetError(err)
	}
	f.State.Read(func(s *state.State) { err = s.CheckFleet(compiled) })
	return err
}

func fleetError(err error) error {
	switch {
	case connect.CodeOf(err) != connect.CodeUnknown:
		return err
	case errors.Is(err, fleet.ErrNotFound):
		return connect.NewError(connect.CodeNotFound, err)
	case errors.Is(err, fleet.ErrInUse):
		return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalInUse}, "%w", err)
	}
	return connect.NewError(connect.CodeInvalidArgument, err)
}
