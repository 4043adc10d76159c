package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
)

// logsReconnectFor is the patience of a command that was not asked to follow anything.
const logsReconnectFor = 5 * time.Second

func (a *app) logsCommand() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:     "logs ID",
		Short:   "Print the output of a session's command",
		Example: "  bulkhead session logs -f " + exampleID,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			return a.logs(ctx, args[0], follow)
		}),
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the session ends")
	return cmd
}

func (a *app) logs(ctx context.Context, id string, follow bool) error {
	options := a.attachOptions(id)
	if follow {
		if err := a.awaitStart(ctx, id); err != nil {
			return err
		}
	} else {
		options.NoFollow, options.ReconnectFor, options.OnReconnect = true, logsReconnectFor, nil
	}
	_, err := a.client.Attach(ctx, id, api.MainProcess, options)
	// A session that ended without an exit code still has a whole log.
	if api.RefusalOf(err).GetReason() == api.RefusalNotRunning {
		a.report(err)
		return nil
	}
	if err != nil {
		return fmt.Errorf("cannot read the log: %w", err)
	}
	return nil
}
