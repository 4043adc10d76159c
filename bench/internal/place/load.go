package place

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

const (
	coresPerNode = 32
	sampleGap    = 20 * time.Millisecond
	// serverTimeout bounds the life of one fresh server.
	serverTimeout = 5 * time.Minute
)

type sizes struct{ nodes, samples, clients, singles, bulk int }

// commandOf gives each create a command of its own.
func commandOf(serial int64) []string {
	return []string{"/bin/agent", "--task", fmt.Sprint("task-", serial)}
}

// A scheduler is fresh servers with their nodes, and clients that have connected.
type scheduler interface {
	// create has one client ask for count placements in one request, and returns once that is acknowledged.
	create(ctx context.Context, client, count int) error
	// placeOne creates one, and returns once it has heard that it is placed.
	placeOne(ctx context.Context) error
	// awaitPlaced returns once nothing that was acknowledged still waits.
	awaitPlaced(ctx context.Context) error
	// settle returns once the servers have done all that follows from so many placements.
	settle(ctx context.Context, placed int) error
	// countPlaced looks at everything that was created.
	countPlaced(ctx context.Context) (int, error)
	// profile runs work, under the profiler if that was asked for.
	profile(ctx context.Context, name string, work func() error) error
	// LiveHeap has the servers collect their garbage first.
	LiveHeap(ctx context.Context) (int64, error)
	pids() []int
}

// A starter starts a scheduler in dir, and ends it once use has returned.
type starter func(ctx context.Context, dir string, size sizes, use func(context.Context, scheduler) error) error

// A side is one contestant.
type side struct {
	name string
	with starter
	// rest comes before memory is first read.
	rest time.Duration
	runs []result
}

type result struct {
	p50, p99      time.Duration
	single, bulk  burst
	liveBytesEach float64
}

func (r result) String() string {
	return fmt.Sprintf("%.0f a second singly (%.2f s of CPU), %.0f in bulk (%.2f s), %.2f ms for one, %.0f bytes resident and %.0f live for each",
		r.single.rate, r.single.cpu.Seconds(), r.bulk.rate, r.bulk.cpu.Seconds(), measure.Milliseconds(r.p50), r.bulk.bytesEach, r.liveBytesEach)
}

// burst is what many placements took. CPU and memory are summed over the servers.
type burst struct {
	rate, bytesEach float64
	cpu             time.Duration
	residentBefore  int64
}

func (s *side) measure(ctx context.Context, b *measure.Bench, size sizes) error {
	var r result
	for _, use := range []func(context.Context, scheduler) error{
		func(ctx context.Context, fresh scheduler) (err error) {
			if r.p50, r.p99, err = timeEach(ctx, fresh, size.samples); err != nil {
				return err
			}
			r.single, err = timeBurst(ctx, fresh, "single", size.samples, size.singles, func() error {
				return measure.Share(ctx, size.clients, size.singles, func(ctx context.Context, client int) error { return fresh.create(ctx, client, 1) })
			})
			return err
		},
		func(ctx context.Context, fresh scheduler) error {
			time.Sleep(s.rest)
			before, err := fresh.LiveHeap(ctx)
			if err != nil {
				return err
			}
			if r.bulk, err = timeBurst(ctx, fresh, "bulk", 0, size.bulk, func() error { return fresh.create(ctx, 0, size.bulk) }); err != nil {
				return err
			}
			after, err := fresh.LiveHeap(ctx)
			r.liveBytesEach = float64(after-before) / float64(size.bulk)
			return err
		},
	} {
		dir, err := b.TempDir("servers")
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, serverTimeout)
		err = s.with(ctx, dir, size, use)
		cancel()
		if err != nil {
			return err
		}
		// Or the disk would write it back during the next timing.
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
	}
	s.runs = append(s.runs, r)
	return nil
}

func timeEach(ctx context.Context, s scheduler, samples int) (p50, p99 time.Duration, _ error) {
	took := make([]time.Duration, samples)
	err := s.profile(ctx, "latency", func() error {
		for i := range took {
			time.Sleep(sampleGap)
			began := time.Now()
			if err := s.placeOne(ctx); err != nil {
				return err
			}
			took[i] = time.Since(began)
		}
		return s.settle(ctx, samples)
	})
	return measure.Median(took), measure.Percentile(took, 99), err
}

// timeBurst times a create of count, on a scheduler that has placed so many already.
func timeBurst(ctx context.Context, s scheduler, name string, already, count int, create func() error) (b burst, _ error) {
	runtime.GC()
	err := s.profile(ctx, name, func() error {
		cpuBefore, residentBefore, beforeErr := usage(s)
		began := time.Now()
		if err := create(); err != nil {
			return err
		}
		if err := s.awaitPlaced(ctx); err != nil {
			return err
		}
		took := time.Since(began)
		settleErr := s.settle(ctx, already+count)
		cpu, resident, afterErr := usage(s)
		b = burst{float64(count) / took.Seconds(), float64(resident-residentBefore) / float64(count), cpu - cpuBefore, residentBefore}
		return errors.Join(beforeErr, settleErr, afterErr)
	})
	if err != nil {
		return b, err
	}
	placed, err := s.countPlaced(ctx)
	if err == nil && placed != already+count {
		err = fmt.Errorf("%d are placed, not %d", placed, already+count)
	}
	return b, err
}

func usage(s scheduler) (cpu time.Duration, resident int64, err error) {
	for _, pid := range s.pids() {
		used, cpuErr := measure.CPU(pid)
		memory, memoryErr := measure.MemoryOf(pid)
		cpu, resident, err = cpu+used, resident+memory.Resident, errors.Join(err, cpuErr, memoryErr)
	}
	return cpu, resident, err
}
