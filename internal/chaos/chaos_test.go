package chaos

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"
)

const (
	// seedEnv replays a run. A seed fixes the faults and each client's dice, but not the timing.
	seedEnv = "CHAOS_SEED"
	// runsEnv asks for so many long runs, each with the next seed.
	runsEnv = "CHAOS_RUNS"

	// shortLease lets leases end within a fault.
	shortLease = 2 * time.Second
	// writesPerPhase is how many writes show that a fleet works.
	writesPerPhase = 20
	// overlaps is how many times a long run applies two faults at once.
	overlaps = 15
)

// seeded runs test in isolation, with seeds that count up from the one asked for or a random one.
func seeded(t *testing.T, runs int, test func(*testing.T, uint64)) {
	seed := uint64(rand.Uint32())
	if text := os.Getenv(seedEnv); text != "" {
		seed = get(strconv.ParseUint(text, 10, 64))(t)
	}
	for i := range uint64(runs) {
		setting := fmt.Sprintf("%s=%d", seedEnv, seed+i)
		t.Run(setting, func(t *testing.T) { isolated(t, func() { test(t, seed+i) }, setting) })
	}
}

func TestEachFaultUnderLoad(t *testing.T) {
	t.Parallel()
	seeded(t, 1, func(t *testing.T, seed uint64) { runFaults(t, seed, 3, 0) })
}

func TestOverlappingFaultsUnderLoad(t *testing.T) {
	if os.Getenv(runsEnv) == "" {
		t.Skip("this is the long run; `make chaos` makes it")
	}
	seeded(t, get(strconv.Atoi(os.Getenv(runsEnv)))(t), func(t *testing.T, seed uint64) { runFaults(t, seed, 3+2*int(seed%2), overlaps) })
}

// runFaults applies every fault alone, in a random order, and then random pairs of them.
func runFaults(t *testing.T, seed uint64, servers, pairs int) {
	f := startFleet(t, servers, "--lease", shortLease.String(), "--lost-after", "1h")
	f.addNodes(laneNodes...)
	w := f.startWorkload(seed, false)
	random := rand.New(rand.NewPCG(seed, 0))
	var plan [][]fault
	for _, i := range random.Perm(len(faults)) {
		plan = append(plan, []fault{faults[i]})
	}
	if pairs > 0 {
		plan = append(plan, []fault{fallBehind})
	}
	for range pairs {
		plan = append(plan, []fault{faults[random.IntN(len(faults))], faults[random.IntN(len(faults))]})
	}

	for _, together := range plan {
		w.awaitWrites(writesPerPhase)
		leader, alone := f.awaitServers(), len(together) == 1
		for _, fault := range together {
			s := f.cast(leader, random, alone)
			t.Logf("%s %s (leader %s, follower %s, node %s)", time.Now().Format("15:04:05.000"), fault.name, s.leader, s.followers[0], s.node)
			fault.inject(s)
			if !alone {
				time.Sleep(time.Duration(random.Int64N(int64(2 * shortLease))))
				leader = s.followers[0] // It may or may not have taken over by now.
			}
		}
		time.Sleep(time.Duration(random.Int64N(int64(shortLease))))
		if alone && !together[0].fatal {
			w.awaitWrites(writesPerPhase)
		}
		f.heal()
	}
	w.awaitWrites(writesPerPhase)
	w.conclude()
}

// The client retries for only so long, so this test runs alone.
func TestNoCallFailsWhileServersRestartOneByOne(t *testing.T) {
	seeded(t, 1, func(t *testing.T, seed uint64) {
		f := startFleet(t, 3)
		f.addNodes(laneNodes...)
		w := f.startWorkload(seed, true)
		// The leader goes first and, whoever leads by then, last too.
		for _, s := range append(f.startingAt(f.awaitServers()), nil) {
			if leader := f.awaitServers(); s == nil {
				s = leader
			}
			w.awaitWrites(writesPerPhase)
			if s.end(syscall.SIGTERM); !s.cmd.ProcessState.Success() {
				t.Errorf("%s ended badly: %v", s, s.cmd.ProcessState)
			}
			w.awaitWrites(writesPerPhase)
			s.start()
		}
		w.conclude()
	})
}
