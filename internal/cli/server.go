package cli

import (
	"context"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func (a *app) serverCommand() *cobra.Command {
	var config scheduler.Config
	var address string
	run := a.daemon(&cobra.Command{
		Use:     "run",
		Short:   "Run a server; an empty data directory starts a new fleet",
		Example: "  bulkhead server run --host bulkhead.example.test",
	}, func(ctx context.Context, log zerolog.Logger) (err error) {
		if config.Lease <= 0 {
			return errNoLease
		}
		if config.Listener, err = listen(address); err != nil {
			return err
		}
		config.Log = log
		return scheduler.Run(ctx, config)
	})
	flags := run.Flags()
	flags.StringVar(&config.DataDir, "data-dir", defaultServerDir, "`directory` of the Raft log, the keyring, ca.pem and operator.token")
	flags.StringVar(&address, "listen", ":7420", "`HOST:PORT` for clients and nodes")
	flags.StringSliceVar(&config.Hosts, "host", nil, "a `name` or address by which clients reach this server, for its certificate")
	flags.StringVar(&config.TrustDomain, "trust-domain", "", "the SPIFFE trust `domain` of a new fleet (default bulkhead.internal)")
	flags.DurationVar(&config.Lease, "lease", defaultLease, leaseUsage)
	flags.StringVar(&config.MinIsolation, "min-isolation", api.IsolationKVM, "the weakest isolation that is given sessions: kvm, emulated or process")
	return noun("server", "Run a server", run, a.backupCommand(), a.restoreCommand(), a.recoverCommand())
}
