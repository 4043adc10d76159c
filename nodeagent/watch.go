package nodeagent

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/doctor"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	// cpuPeriod is short because the kernel moves a VM whose CPUs have all gone onto other cores.
	cpuPeriod     = 100 * time.Millisecond
	healthPeriod  = time.Second
	healthTimeout = 10 * time.Second
)

// checkHealth keeps new work away while a promise cannot hold here. Running sessions carry on.
func (a *agent) checkHealth(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	a.reconciler.SetProblem(errors.Join(doctor.Blockers(doctor.Config{Runtime: a.Runtime, DataDir: a.layout.data}), a.checkRuntime(ctx)))
}

// watchCPUs shrinks the offer when a CPU goes offline, and restores it when its whole core is back.
func (a *agent) watchCPUs(ctx context.Context) {
	full := a.offer.Load()
	transport.Every(ctx, cpuPeriod, func() {
		online, err := host.OnlineCPUs("/")
		if err != nil {
			return // The affinity of each VM is still checked, more slowly.
		}
		offer := proto.CloneOf(full)
		offer.Capacity = onlinePart(full.GetCapacity(), a.offer.Load().GetCapacity(), online)
		if proto.Equal(offer, a.offer.Load()) {
			return
		}
		a.Log.Warn().Ints("online", online).Msg("the host's CPUs have changed")
		a.offer.Store(offer)
		a.reconciler.Reshape(a.shape())
		if err := pinToReserved(offer.GetCapacity()); err != nil {
			a.Log.Warn().Err(err).Msg("cannot keep the agent on its reserved cores")
		}
	})
}

// onlinePart keeps the names that cores and caches had at the start, so that to the servers the
// sessions on other CPUs are where they were. Threads come back one by one, and a session placed on
// the first would be ended by the second, so none is offered again before its siblings are online.
func onlinePart(full, offered *wire.Capacity, online []int) *wire.Capacity {
	offline := func(cpu *wire.CPU) bool { return !slices.Contains(online, int(cpu.GetId())) }
	has := func(c *wire.Capacity, id uint32) bool {
		return slices.ContainsFunc(c.GetCpus(), func(cpu *wire.CPU) bool { return cpu.GetId() == id })
	}
	incomplete := map[uint32]bool{}
	for _, cpu := range full.GetCpus() {
		if offline(cpu) {
			incomplete[cpu.GetCore()] = true
		}
	}
	part := proto.CloneOf(full)
	part.Cpus = slices.DeleteFunc(part.Cpus, func(cpu *wire.CPU) bool {
		return offline(cpu) || incomplete[cpu.GetCore()] && !has(offered, cpu.GetId())
	})
	part.Reserved = slices.DeleteFunc(part.Reserved, func(id uint32) bool { return !has(part, id) })
	return part
}

func pinToReserved(capacity *wire.Capacity) error {
	if len(capacity.GetReserved()) == 0 {
		return nil
	}
	return host.PinProcess(wire.Convert[int](capacity.GetReserved()))
}

func (a *agent) shape() placement.Node {
	return a.offer.Load().GetCapacity().Decode(a.enrolment.GetName(), a.enrolment.GetPartition(), "")
}
