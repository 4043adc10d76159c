// Command bench runs Bulkhead and its peers back to back on one machine, and holds the ratios to their targets.
// Each suite is a package in bench/internal, whose comment gives its method. Run it with `make bench`.
//
// It writes results.json, which has each ratio under its key, ratios.svg, which draws them, and details.json,
// which has every run and the machine that it ran on. All keep what earlier runs found for other suites. It fails only if a suite does.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

type options struct {
	only, out, dir, profile string
	runs                    int
	quick                   bool
	churn                   time.Duration
}

func main() {
	rig.BecomeServerIfAsked()
	var o options
	flag.StringVar(&o.only, "only", "", "the suites to run, separated by commas: "+strings.Join(suiteNames(), ", "))
	flag.IntVar(&o.runs, "runs", 3, "how often to repeat each measurement")
	flag.StringVar(&o.out, "out", "bench/out", "where the results go")
	flag.BoolVar(&o.quick, "quick", false, "run once at tiny sizes, to prove the harness, and write no results")
	flag.StringVar(&o.dir, "dir", "/var/tmp", "where the servers' data goes; it should be on a disk")
	flag.StringVar(&o.profile, "profile", "", "leave Go profiles in this directory, and write no results")
	flag.DurationVar(&o.churn, "churn", 20*time.Minute, "how long to measure the churn for, after its warm-up")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if order := os.Getenv(orderEnv); order != "" {
		err = obey(ctx, order)
	} else {
		err = run(ctx, o)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) error {
	chosen, err := choose(o.only)
	if err != nil {
		return err
	}
	if o.runs < 1 || flag.NArg() > 0 {
		return errors.New("there must be at least one run, and suites are named with -only")
	}
	bench := measure.Bench{Runs: o.runs, Quick: o.quick, Churn: o.churn}
	if bench.BinDir, err = filepath.Abs(filepath.Join(o.out, "bin")); err != nil {
		return err
	}
	if o.quick {
		bench.Runs = 1
	}
	if o.profile != "" {
		if bench.ProfileDir, err = filepath.Abs(o.profile); err != nil {
			return err
		}
		if err := os.MkdirAll(bench.ProfileDir, 0o755); err != nil {
			return err
		}
	}

	var outcomes []outcome
	var failures []error
	for _, suite := range chosen {
		if ctx.Err() != nil {
			failures = append(failures, context.Cause(ctx))
			break
		}
		fmt.Fprintf(os.Stderr, "%s (load average %.2f)\n", suite.Name, measure.LoadAverage())
		outcome, err := runApart(ctx, suite, bench, o.dir)
		if err == nil {
			outcomes = append(outcomes, outcome)
			if !o.quick && o.profile == "" {
				err = save(o.out, outcome)
			}
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", suite.Name, err))
		}
	}
	return errors.Join(append(failures, printTables(os.Stdout, outcomes, o.quick))...)
}

func suiteNames() (names []string) {
	for _, suite := range suites {
		names = append(names, suite.Name)
	}
	return names
}

func choose(only string) (chosen []measure.Suite, _ error) {
	if only == "" {
		return suites, nil
	}
	for name := range strings.SplitSeq(only, ",") {
		i := slices.Index(suiteNames(), name)
		if i < 0 {
			return nil, fmt.Errorf("there is no suite %q; there are %s", name, strings.Join(suiteNames(), ", "))
		}
		chosen = append(chosen, suites[i])
	}
	return chosen, nil
}
