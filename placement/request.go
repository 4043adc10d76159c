package placement

import (
	"cmp"
	"errors"
	"fmt"
	"math"
)

// Isolation names the unit of hardware that a session shares with no unrelated one.
type Isolation string

// The isolation levels, weakest first.
const (
	IsolateCore  Isolation = "core"
	IsolateCache Isolation = "cache"
	IsolateNode  Isolation = "node"
)

// Validate refuses an unknown isolation level.
func (i Isolation) Validate() error {
	switch i {
	case IsolateCore, IsolateCache, IsolateNode:
		return nil
	}
	return fmt.Errorf("unknown CPU isolation %q: use core, cache or node", string(i))
}

// Request is what one session needs.
type Request struct {
	Session string
	Tenant  string
	// Pool is "tenant/name".
	Pool string
	// Group, if not empty, relates the session to others of its pool, which may share its cores.
	Group string
	// Node, if not empty, is the only node that will do.
	Node        string
	Sensitivity Sensitivity
	// Isolation is IsolateCore if empty.
	Isolation Isolation
	VCPUs     int
	MemoryMiB int
	// Overcommit is how many vCPUs of related sessions may share a hardware thread: 1 if zero.
	Overcommit int
	// Runtimes, if not empty, lists the only runtimes that will do, with a space between them.
	Runtimes string
	// Parks means that the session gives its cores back whenever it is idle. It needs IsolateCore.
	Parks bool
	// Warm means that this is no session but a VM booted ahead. Once parked, it can be claimed by a
	// session of the same pool and size. Of its tenant's quota it uses no session and no vCPUs.
	Warm bool
}

// Placement is where a session runs.
type Placement struct {
	Node string
	// CPUs is the session's cpuset: every thread of some whole cores. A parked session has none.
	CPUs []int
	// Memory adds up to the guest's memory and the node's overhead.
	Memory []Memory
	// WarmVM, if not empty, is the warm VM that the session claims, and whose memory it takes over.
	WarmVM string
}

// maxAmount bounds the numbers in a request, so that no product of two overflows.
const maxAmount = math.MaxInt32

func (r Request) withDefaults() Request {
	r.Isolation = cmp.Or(r.Isolation, IsolateCore)
	r.Overcommit = cmp.Or(r.Overcommit, 1)
	return r
}

func (r *Request) validate() error {
	switch {
	case !isTenant(r.Tenant):
		return fmt.Errorf("%q is not a tenant's name", r.Tenant)
	case r.VCPUs < 1 || r.VCPUs > maxAmount:
		return fmt.Errorf("a size of %d vCPUs is out of range", r.VCPUs)
	case r.MemoryMiB < 1 || r.MemoryMiB > maxAmount:
		return fmt.Errorf("a size of %d MiB is out of range", r.MemoryMiB)
	case r.Overcommit < 1 || r.Overcommit > maxAmount:
		return fmt.Errorf("an overcommit of %d is out of range", r.Overcommit)
	case r.Parks && r.Isolation != IsolateCore:
		return fmt.Errorf("a session with %s isolation cannot park", r.Isolation)
	case r.Warm && r.Group != "":
		return errors.New("a warm VM cannot be in a group")
	}
	return cmp.Or(r.Sensitivity.Validate(), r.Isolation.Validate())
}

// partitions lists where the session may run, most preferred first.
func (r *Request) partitions() [3]Partition {
	return [...]Partition{{r.Sensitivity, r.Tenant}, {r.Sensitivity, Shared}, {r.Sensitivity, Claimable}}
}

// groupKey is equal for related sessions, provided that it has a name. A pool can change while its
// sessions run, so sessions whose terms for sharing differ count as unrelated.
type groupKey struct {
	name, pool, tenant string
	isolation          Isolation
	overcommit         int
	parks, warm        bool
}

func (r *Request) groupKey() groupKey {
	return groupKey{r.Group, r.Pool, r.Tenant, r.Isolation, r.Overcommit, r.Parks, r.Warm}
}
