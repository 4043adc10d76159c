package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) nodeReleaseCommand() *cobra.Command {
	var (
		yes     bool
		timeout time.Duration
	)
	cmd := &cobra.Command{
		Use:   "release NAME",
		Short: "Erase a drained node and remove it, so that its host can join anew",
		Long: `Erase a drained node and remove it, so that its host can join anew.
The node deletes its images, logs, records, claim and key, and its agent exits. Exits 0 only once the node has confirmed.`,
		Example: "  bulkhead node release node-1",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if timeout < 0 || timeout > time.Hour {
				return usagef("--timeout must be between 0s and 1h")
			}
			if !yes && !a.stdinIsTerminal() {
				return fmt.Errorf("cannot release node %s without confirmation, since its logs are erased for good; add --yes", args[0])
			}
			if err := a.confirm("Erase node "+args[0]+", with its images and its sessions' logs", yes); err != nil {
				return err
			}
			return a.release(ctx, args[0], timeout)
		}),
	}
	addRequiredYesFlag(cmd, &yes)
	cmd.Flags().DurationVar(&timeout, "timeout", 2*time.Minute, "how long to wait for the node to confirm")
	return cmd
}

func (a *app) release(ctx context.Context, name string, timeout time.Duration) error {
	release, err := a.client.Nodes.ReleaseNode(ctx, &pb.ReleaseNodeRequest{Name: name, Wait: durationpb.New(min(timeout, firstWait))})
	if err == nil && release.ErasedAt == nil && timeout > firstWait {
		a.notef("node %s is marked for release; waiting up to %s for it to confirm its erasure", name, timeout)
		release, err = a.client.Nodes.ReleaseNode(ctx, &pb.ReleaseNodeRequest{Name: name, Wait: durationpb.New(timeout - firstWait)})
	}
	if err != nil {
		return err
	}
	if release.ErasedAt == nil {
		return fmt.Errorf("node %s has not confirmed its erasure; it stays marked for release, keeps any claim, and erases itself when its agent is back. "+
			"Run `bulkhead node release %[1]s` again to wait for that", name)
	}
	return a.print(release, func(p *page) {
		p.linef("Node %s is erased and removed. To join its host again, start its agent with a token from:", name)
		p.linef("  bulkhead node token --partition %s:%s", release.Partition.GetSensitivity(), release.Partition.GetTenancy())
	})
}
