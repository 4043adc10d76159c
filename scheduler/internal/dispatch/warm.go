package dispatch

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// coresPerBoot leaves most of a node's cores to sessions while its warm VMs boot.
	coresPerBoot = 4
	// A pool whose warm VM failed to boot on a node tries there again after a wait that doubles.
	firstWarmRetry = time.Second
	maxWarmRetry   = 2 * time.Minute
)

func newWarmID() string { return "w-" + random.Text(20) }

// warmRetries has the time at which this leader first saw each failure. A new failure is a new message.
type warmRetries map[*wire.WarmFailure]time.Time

func (w warmRetries) due(failure *wire.WarmFailure, now time.Time) bool {
	if failure == nil {
		return true
	}
	if w[failure].IsZero() {
		w[failure] = now
	}
	return now.Sub(w[failure]) >= min(firstWarmRetry<<min(failure.GetCount()-1, 16), maxWarmRetry)
}

func (d *Dispatcher) shortfalls(s *state.State, now time.Time) (shortfalls []queue.Shortfall) {
	maps.DeleteFunc(d.warmRetries, func(_ *wire.WarmFailure, seen time.Time) bool { return now.Sub(seen) > 2*maxWarmRetry })
	for pool, missing := range s.WarmPools() {
		if missing <= 0 {
			continue
		}
		request, err := s.WarmRequest(pool, "")
		if err != nil {
			continue
		}
		shortfalls = append(shortfalls, queue.Shortfall{Request: request, Missing: missing, Boots: func(name string) int {
			node, err := s.Node(name)
			if err != nil || !d.warmRetries.due(node.WarmFailure(pool.Name), now) {
				return 0
			}
			capacity, _ := s.Placer().Capacity(name)
			return max(capacity.Cores/coresPerBoot, 1) - node.Booting()
		}})
	}
	// Those with the least of what they want go first.
	pools, _ := s.Fleet()
	lacks := func(f queue.Shortfall) float64 { return float64(f.Missing) / float64(pools.Pools[f.Request.Pool].Warm) }
	slices.SortStableFunc(shortfalls, func(a, b queue.Shortfall) int { return cmp.Compare(lacks(b), lacks(a)) })
	return shortfalls
}

// WarmPools describes those of the caller's pools that want warm VMs or still have any: all, or only one.
func (d *Dispatcher) WarmPools(caller authz.Caller, only string) []*pb.WarmPool {
	asked := func(pool string) bool { return caller.OwnsPool(pool) && (only == "" || pool == only) }
	byName := map[string]*pb.WarmPool{}
	var short []*fleet.Pool
	d.state.Read(func(s *state.State) {
		for pool, missing := range s.WarmPools() {
			if !asked(pool.Name) {
				continue
			}
			byName[pool.Name] = &pb.WarmPool{Pool: pool.Name, Wanted: uint32(pool.Warm)}
			if missing > 0 {
				short = append(short, pool)
			}
		}
		for _, vm := range s.WarmVMs() {
			if name := vm.Pool.Name; asked(name) {
				byName[name] = cmp.Or(byName[name], &pb.WarmPool{Pool: name})
				byName[name].Vms = append(byName[name].Vms, vm.Describe())
			}
		}
	})
	// Each explanation visits every node, and a stop must not wait for all of them.
	for _, pool := range short {
		d.state.Read(func(s *state.State) { byName[pool.Name].Problem = d.explainShortfall(s, caller, pool) })
	}
	return slices.SortedFunc(maps.Values(byName), func(a, b *pb.WarmPool) int { return cmp.Compare(a.GetPool(), b.GetPool()) })
}

func (d *Dispatcher) explainShortfall(s *state.State, caller authz.Caller, pool *fleet.Pool) string {
	request, err := s.WarmRequest(pool, "")
	if holds := api.RefusalOf(err).GetHolds(); len(holds) > 0 {
		return describeHold(caller, holds[0])
	} else if refusal, ok := errors.AsType[*connect.Error](err); ok {
		return refusal.Message()
	}
	explanation := &pb.Explanation{}
	if addObstacles(explanation, s.Placer().Explain(request, d.exclude(s))); len(explanation.GetObstacles()) > 0 {
		return strings.Join(causesOf(explanation), ". ")
	}
	// A node remembers a failure until its next boot succeeds, so this may be old, and comes last.
	for _, node := range s.Nodes() {
		if failure := node.WarmFailure(pool.Name); failure != nil {
			return fmt.Sprintf("the last one failed on node %s: %s", node.Name, failure.GetReason())
		}
	}
	return ""
}
