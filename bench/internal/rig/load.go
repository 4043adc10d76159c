package rig

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const (
	tenants      = 20
	sessionBatch = 500
	// EmptyPool has no sessions, so that pausing it measures the servers alone.
	EmptyPool = "tenant-00/probe"
)

// PoolName goes round the pools, each of which has a tenant of its own.
func PoolName(i int) string { return fmt.Sprintf("tenant-%02d/agents", i%tenants) }

// Pool describes one whose sessions each take a core of a simulated node.
func Pool(name string) *pb.Pool {
	tenant, pool, _ := strings.Cut(name, "/")
	return &pb.Pool{
		Tenant: tenant, Name: pool, Sensitivity: "internal", Vcpus: 2, Memory: "2GiB",
		Image: "registry.example.test/agent@sha256:" + strings.Repeat("0", 64),
	}
}

func (f *Fleet) applyPools(ctx context.Context) error {
	spec := &pb.Fleet{Pools: []*pb.Pool{Pool(EmptyPool)}}
	for i := range tenants {
		pool := Pool(PoolName(i))
		spec.Pools, spec.Tenants = append(spec.Pools, pool), append(spec.Tenants, &pb.Tenant{Name: pool.GetTenant()})
	}
	_, err := f.Client.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: spec})
	return err
}

// SessionSpec is about 200 bytes long, and brings no files.
func SessionSpec(pool string) *pb.SessionSpec {
	task := strings.ToLower(rand.Text())
	return &pb.SessionSpec{
		Pool: pool, Command: []string{"agent", "run", "--task", task}, User: "someone@example.test",
		Env: map[string]string{"TASK": task, "LOG_LEVEL": "info"}, Labels: map[string]string{"run": "nightly"}, Params: map[string]string{"ticket": "4711"},
	}
}

// Create asks for count sessions in batches, for the tenants in turn. It waits while it is told to slow down.
func (f *Fleet) Create(ctx context.Context, count, firstTenant int) error {
	for tenant := firstTenant; count > 0; tenant++ {
		request := &pb.CreateSessionsRequest{}
		for ; count > 0 && len(request.Sessions) < sessionBatch; count-- {
			request.Sessions = append(request.Sessions, SessionSpec(PoolName(tenant)))
		}
		if err := f.Submit(ctx, request); err != nil {
			return err
		}
	}
	return nil
}

// Submit sends a request again for as long as it is told to slow down.
func (f *Fleet) Submit(ctx context.Context, request *pb.CreateSessionsRequest) error {
	return SlowlyUntil(ctx, func() error {
		_, err := f.Client.Sessions.CreateSessions(ctx, request)
		if err != nil && api.RefusalOf(err).GetReason() != api.RefusalRateLimited {
			return hopeless{err}
		}
		return err
	})
}
