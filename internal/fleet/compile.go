package fleet

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// Compiled is a fleet indexed for look-up. It shares the messages that it was compiled from,
// and neither may be changed afterwards.
type Compiled struct {
	Spec    *pb.Fleet
	Tenants map[string]*Tenant
	Pools   map[string]*Pool // by "tenant/name"
}

// Tenant is a tenant with its quota in numbers.
type Tenant struct {
	Name         string
	Quota        placement.Quota
	Destinations map[string]*pb.Destination // by name, without the tenant
}

// Pool is a pool with its sizes in numbers.
type Pool struct {
	Spec        *pb.Pool
	Name        string // "tenant/name"
	Tenant      string
	Sensitivity placement.Sensitivity
	Isolation   placement.Isolation
	VCPUs       int
	MemoryMiB   int
	DiskMiB     int
	Overcommit  int
	TTL         time.Duration
	// KeepRunning spares the pool's VMs the freeze at the end of their node's lease.
	KeepRunning bool
	Warm        int
	// ParkAfter is zero if the pool's sessions never park.
	ParkAfter time.Duration
}

// Compile indexes a fleet that this or an older release normalised; nil is the empty fleet.
//
// It runs when the log is replayed, where refusing what was once accepted would split the replicas.
// So it applies no limit or default, and fails only on what no release can have written.
func Compile(f *pb.Fleet) (*Compiled, error) {
	if f == nil {
		f = &pb.Fleet{}
	}
	c := &Compiled{
		Spec:    f,
		Tenants: make(map[string]*Tenant, len(f.Tenants)),
		Pools:   make(map[string]*Pool, len(f.Pools)),
	}
	for _, t := range f.Tenants {
		quota, err := compileQuota(t.GetQuota())
		if err != nil {
			return nil, fmt.Errorf("cannot compile tenant %q: %w", t.GetName(), err)
		}
		c.Tenants[t.GetName()] = &Tenant{Name: t.GetName(), Quota: quota, Destinations: map[string]*pb.Destination{}}
	}
	for _, d := range f.Destinations {
		tenant := c.Tenants[d.GetTenant()]
		if tenant == nil {
			return nil, fmt.Errorf("cannot compile destination %q: its tenant is missing", fullName(d))
		}
		tenant.Destinations[d.GetName()] = d
	}
	for _, p := range f.Pools {
		pool, err := CompilePool(p)
		if err != nil {
			return nil, err
		}
		if c.Tenants[pool.Tenant] == nil {
			return nil, fmt.Errorf("cannot compile pool %q: its tenant is missing", pool.Name)
		}
		c.Pools[pool.Name] = pool
	}
	return c, nil
}

func compileQuota(q *pb.Quota) (quota placement.Quota, err error) {
	if q == nil {
		q = &pb.Quota{}
	}
	quota = placement.Quota{
		Sessions:     limit(q.Sessions),
		VCPUs:        limit(q.Vcpus),
		Cores:        limit(q.Cores),
		MemoryMiB:    placement.Unlimited,
		ClaimedNodes: limit(q.ClaimedNodes),
	}
	if q.Memory != nil {
		quota.MemoryMiB, err = storedSize(*q.Memory)
	}
	return quota, err
}

func limit(n *uint32) int {
	if n == nil {
		return placement.Unlimited
	}
	return int(*n)
}

// CompilePool is Compile for one normalised pool.
func CompilePool(p *pb.Pool) (*Pool, error) {
	memory, err := storedSize(p.GetMemory())
	if err != nil {
		return nil, fmt.Errorf("cannot compile pool %q: memory: %w", fullName(p), err)
	}
	disk, err := storedSize(p.GetDisk())
	if err != nil {
		return nil, fmt.Errorf("cannot compile pool %q: disk: %w", fullName(p), err)
	}
	return &Pool{
		Spec:        p,
		Name:        fullName(p),
		Tenant:      p.GetTenant(),
		Sensitivity: placement.Sensitivity(p.GetSensitivity()),
		Isolation:   placement.Isolation(p.GetCpuIsolation()),
		VCPUs:       int(p.GetVcpus()),
		MemoryMiB:   memory,
		DiskMiB:     disk,
		Overcommit:  int(p.GetOvercommit()),
		TTL:         p.GetTtl().AsDuration(),
		KeepRunning: p.GetOnDisconnect() == api.OnDisconnectKeepRunning,
		Warm:        int(p.GetWarm()),
		ParkAfter:   p.GetParkAfter().AsDuration(),
	}, nil
}

// WithKeepRunning returns the pool with that setting: itself, or a copy.
func (p *Pool) WithKeepRunning(keep bool) *Pool {
	if p.KeepRunning == keep {
		return p
	}
	changed := *p
	changed.KeepRunning, changed.Spec = keep, proto.CloneOf(p.Spec)
	changed.Spec.OnDisconnect = api.OnDisconnectFreeze
	if keep {
		changed.Spec.OnDisconnect = api.OnDisconnectKeepRunning
	}
	return &changed
}

// Grants reports whether the pool may use some tool of its tenant's destination of that name.
func (p *Pool) Grants(destination string) bool {
	return slices.ContainsFunc(p.Spec.GetTools(), func(grant string) bool {
		name, _, _ := strings.Cut(grant, "/")
		return name == destination
	})
}
