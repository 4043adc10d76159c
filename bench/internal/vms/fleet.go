package vms

import (
	"context"
	"fmt"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
)

// tenant comes with the fleet.
const tenant = "demo"

type fleet struct{ *devfleet.Fleet }

func newPool(tenant, name string) *pb.Pool {
	return &pb.Pool{Tenant: tenant, Name: name, Sensitivity: "internal", Image: busybox, Vcpus: 1, Memory: "128MiB"}
}

func nameOf(pool *pb.Pool) string { return pool.GetTenant() + "/" + pool.GetName() }

func (f fleet) apply(ctx context.Context, pool *pb.Pool, tenants ...*pb.Tenant) error {
	_, err := f.Client.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: &pb.Fleet{Tenants: tenants, Pools: []*pb.Pool{pool}}})
	return err
}

func (f fleet) create(ctx context.Context, spec *pb.SessionSpec) (id string, _ error) {
	created, err := f.Sessions.CreateSessions(ctx, &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{spec}})
	if err != nil {
		return "", err
	}
	return created.GetSessions()[0].GetId(), nil
}

// await returns once all the sessions have been seen in that state.
func (f fleet) await(ctx context.Context, state string, ids ...string) error {
	left := slices.Clone(ids)
	for update, err := range f.Watch(ctx, &pb.SessionFilter{Ids: ids}) {
		if err != nil {
			return err
		}
		for _, session := range update.GetSessions() {
			if session.GetState() == state {
				left = slices.DeleteFunc(left, func(id string) bool { return id == session.GetId() })
			} else if api.Ended(session.GetState()) {
				return fmt.Errorf("session %s is %s, not %s: %s", session.GetId(), session.GetState(), state, session.GetReason())
			}
		}
		if len(left) == 0 {
			break
		}
	}
	return nil
}
