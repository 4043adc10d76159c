// Command scale takes three real server processes, with SIMULATED nodes, through a snapshot, restarts,
// a failover and a fleet pause, and prints what it measured. It fails if a step does not complete.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

// size says how large a fleet to try.
type size struct {
	nodes, sessions int
	// waiting is how many more sessions are queued, with no room for them.
	waiting int
	// hasty moves on from a step at once, so a lease that it cost may be counted in the next.
	hasty bool
}

func main() {
	rig.BecomeServerIfAsked()
	var size size
	flag.IntVar(&size.nodes, "nodes", 1000, "simulated nodes")
	flag.IntVar(&size.sessions, "sessions", 100_000, "running sessions, which fill the nodes")
	flag.IntVar(&size.waiting, "waiting", 90_000, "sessions that wait in the queue in the last step")
	parent := flag.String("dir", "/var/tmp", "where the servers' data goes; it should be on a disk")
	timeout := flag.Duration("timeout", 20*time.Minute, "when to give up")
	flag.Parse()
	if err := runInTempDir(size, *parent, *timeout); err != nil {
		fmt.Fprintln(os.Stderr, "scale:", err)
		os.Exit(1)
	}
}

func runInTempDir(size size, parent string, timeout time.Duration) error {
	if size.nodes < 1 || size.sessions < 1 || size.sessions%size.nodes != 0 || size.waiting < 0 {
		return fmt.Errorf("cannot spread %d sessions evenly over %d nodes, with %d waiting", size.sessions, size.nodes, size.waiting)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	dir, err := os.MkdirTemp(parent, "bulkhead-scale-")
	if err != nil {
		return err
	}
	began := time.Now()
	err = run(ctx, size, dir, os.Stdout)
	fmt.Printf("\nIn %s the servers and nodes together had %.2f CPUs.\n", round(time.Since(began)), cpuTime().Seconds()/time.Since(began).Seconds())
	if err != nil {
		return fmt.Errorf("%w; the servers' logs and data are in %s", err, dir)
	}
	return os.RemoveAll(dir)
}

// cpuTime is that of this process, and of the servers that have ended.
func cpuTime() (used time.Duration) {
	for _, whose := range []int{syscall.RUSAGE_SELF, syscall.RUSAGE_CHILDREN} {
		var usage syscall.Rusage
		if syscall.Getrusage(whose, &usage) == nil {
			used += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
		}
	}
	return used
}
