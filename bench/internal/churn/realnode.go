package churn

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

const (
	// realSensitivity is not the simulated nodes'.
	realSensitivity = "public"
	// realMetrics is free, because the network namespace is the suite's own.
	realMetrics = "127.0.0.1:17422"
)

// withRealNode joins a node agent that has a watchdog and containerd, and leaves nothing of them after use.
func withRealNode(ctx context.Context, b *measure.Bench, f *rig.Fleet, use func(daemon) error) (err error) {
	dir := filepath.Join(b.Dir, "real-node")
	_, guestErr := b.Binary("bulkhead-guest")
	binary, buildErr := b.Binary("bulkhead")
	assets, pathErr := filepath.Abs(devfleet.Assets)
	token, tokenErr := f.Client.Nodes.CreateJoinToken(ctx, &pb.CreateJoinTokenRequest{Partition: &pb.Partition{Sensitivity: realSensitivity, Tenancy: "shared"}})
	if err := errors.Join(guestErr, buildErr, pathErr, tokenErr, os.WriteFile(dir+".token", []byte(token.GetToken()), 0o600)); err != nil {
		return err
	}
	command := func(verb string, flags ...string) *exec.Cmd {
		cmd := exec.Command(binary, slices.Concat([]string{"node", verb, "--data-dir", dir}, flags)...)
		cmd.Env = append(os.Environ(), "BULKHEAD_ASSETS="+assets)
		return cmd
	}

	containerd, err := devfleet.StartContainerd(ctx, b)
	if err != nil {
		return err
	}
	defer containerd.Stop()
	defer func() {
		if output, wipeErr := command("wipe", "--yes").CombinedOutput(); wipeErr != nil {
			err = errors.Join(err, fmt.Errorf("cannot wipe the real node: %w: %s", wipeErr, output))
		}
	}()
	watchdog, err := devfleet.StartProcess(ctx, command("watchdog"), dir+"-watchdog.log", func() error { return nil })
	if err != nil {
		return err
	}
	defer watchdog.Stop()
	agent, err := devfleet.StartProcess(ctx, command("run", append([]string{
		"--name", "real", "--addr", strings.Join(f.Addresses(), ","), "--cacert", filepath.Join(f.Servers[0].Dir, "ca.pem"), "--join-token-file", dir + ".token",
		"--listen", "127.0.0.1:0", "--metrics-listen", realMetrics, "--reserved-cpus", "none", "--audit-spool-size", "1MiB",
	}, devfleet.RuncFlags...)...), dir+".log", func() error { return scrape.Ready(ctx, realMetrics) })
	if err != nil {
		return err
	}
	defer agent.Stop()
	return use(daemon{"the real node", devfleet.Runc, agent.Pid, realMetrics, dir})
}
