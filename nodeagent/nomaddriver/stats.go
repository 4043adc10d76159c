package nomaddriver

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const minStatsPeriod = 100 * time.Millisecond

// stats reports what the host's cgroup has counted, the VMM's own share included. The guest is not asked.
func (d *driver) stats(ctx context.Context, request *plugpb.StatsRequest, send func(*plugpb.StatsReply) error) error {
	t, err := d.task(request.GetId())
	if err != nil {
		return err
	}
	d.mu.Lock()
	m := &meter{node: &d.node, session: t.session, mhz: d.mhz}
	d.mu.Unlock()
	ticker := time.NewTicker(max(request.GetInterval().AsDuration(), minStatsPeriod))
	defer ticker.Stop()
	for {
		usage, err := m.read()
		if err == nil {
			err = send(&plugpb.StatsReply{Stats: &plugpb.Stats{Id: request.GetId(), Time: timestamppb.Now(), Usage: usage}})
		}
		// There is nothing to report before the VM has booted, nor after it is destroyed.
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return nil
		}
	}
}

// meter turns a session's counters into rates.
type meter struct {
	node    *node
	session string
	mhz     float64

	group  *cgroup.Group
	readAt time.Time
	used   time.Duration
}

func (m *meter) read() (_ *plugpb.Usage, err error) {
	if m.group == nil {
		if m.group, err = m.node.cgroupOf(m.session); err != nil {
			return nil, err
		}
	}
	used, cpuErr := m.group.CPUTime()
	memory, memoryErr := m.group.Memory()
	if err := errors.Join(cpuErr, memoryErr); err != nil {
		return nil, err
	}
	now, threads := time.Now(), 0.0
	if !m.readAt.IsZero() {
		threads = float64(used-m.used) / float64(now.Sub(m.readAt))
	}
	m.readAt, m.used = now, used
	return &plugpb.Usage{
		Cpu: &plugpb.Usage_Cpu{
			Percent: 100 * threads, Mhz: m.mhz * threads,
			Measured: []plugpb.CpuMeasure{plugpb.CpuMeasure_CPU_MEASURE_PERCENT, plugpb.CpuMeasure_CPU_MEASURE_MHZ},
		},
		Memory: &plugpb.Usage_Memory{
			Rss: uint64(memory.Anonymous), Cache: uint64(memory.Cache), Total: uint64(memory.Total),
			Measured: []plugpb.MemoryMeasure{plugpb.MemoryMeasure_MEMORY_MEASURE_RSS, plugpb.MemoryMeasure_MEMORY_MEASURE_CACHE, plugpb.MemoryMeasure_MEMORY_MEASURE_TOTAL},
		},
	}, nil
}
