package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func (a *app) serverCommand() *cobra.Command {
	var config scheduler.Config
	var address, tokenFile, webhookSecretFile string
	run := a.daemon(&cobra.Command{
		Use:   "run",
		Short: "Run a server; an empty data directory starts a new fleet, or joins one with a token",
		Example: `  bulkhead server run --advertise one.example.test:7420
  bulkhead server run --advertise two.example.test:7420 --addr one.example.test:7420 --cacert ca.pem --join-token-file server.token`,
	}, func(ctx context.Context, log zerolog.Logger) (err error) {
		if config.Lease <= 0 {
			return errNoLease
		}
		if err := a.readJoin(&config, tokenFile); err != nil {
			return err
		}
		if err := readWebhookSecret(&config.Webhook, webhookSecretFile); err != nil {
			return err
		}
		if config.Listener, err = listen(address); err != nil {
			return err
		}
		config.Log = log
		return scheduler.Run(ctx, config)
	})
	withMetrics(run, &config.MetricsListener)
	withE2B(run, &config)
	flags := run.Flags()
	flags.StringVar(&config.DataDir, "data-dir", defaultServerDir, "`directory` of the Raft log, the keyring, ca.pem and operator.token")
	flags.StringVar(&address, "listen", ":7420", "`HOST:PORT` for clients, nodes and the other servers")
	flags.StringVar(&config.Name, "name", "", "the `name` of a new server (default: the host's)")
	flags.StringVar(&config.Advertise, "advertise", "", "`HOST:PORT` at which nodes and the other servers reach this one (default: --listen, with the first --host or the host's name)")
	flags.StringVar(&tokenFile, "join-token-file", "", "`file` that holds a token from `bulkhead server token`; needed, with --addr and --cacert, only to join")
	flags.StringSliceVar(&config.Hosts, "host", nil, "a `name` or address by which clients reach this server, for its certificate")
	flags.StringVar(&config.TrustDomain, "trust-domain", "", "the SPIFFE trust `domain` of a new fleet (default: bulkhead.internal)")
	flags.DurationVar(&config.Lease, "lease", defaultLease, leaseUsage)
	flags.DurationVar(&config.LostAfter, "lost-after", 0, "how long a node may stay away before its sessions are lost; at least three leases (default: 10m)")
	flags.DurationVar(&config.NodeCertificateLifetime, "node-certificate-lifetime", 0, "how long a node's certificate lasts; a node renews it by half way (default: 720h)")
	flags.StringVar(&config.MinIsolation, "min-isolation", api.IsolationKVM, "the weakest isolation that is given sessions: kvm, emulated or process")
	flags.DurationVar(&config.ApprovalTimeout, "approval-timeout", scheduler.DefaultApprovalTimeout, "how long a request in a supervised pool waits for a decision")
	offer(run, "min-isolation", api.IsolationKVM, api.IsolationEmulated, api.IsolationProcess)
	exceptionFlags(flags, &config.Exceptions)
	addTenantLimitFlags(run, &config.TenantLimits)
	addAuditFlags(run, &config)
	signingFlags(flags, &config.Signing)
	flags.AddFlagSet(nomadFlags(&config.Nomad))
	webhookFlags(flags, &config.Webhook.URL, &webhookSecretFile)
	return noun("server", "Run, add, remove and back up the servers", run, a.serverMembersCommand(), a.serverTokenCommand(),
		a.serverRemoveCommand(), a.serverTransferCommand(), a.backupCommand(), a.restoreCommand(), a.recoverCommand(), a.rescueCommand())
}

// readJoin takes the other servers from --addr alone: BULKHEAD_ADDR may be set in a shell for some other fleet.
// The token's file may be deleted once it has been used.
func (a *app) readJoin(config *scheduler.Config, tokenFile string) error {
	if a.addr != "" {
		config.Peers = strings.Split(a.addr, ",")
	}
	token, err := readOptional(tokenFile)
	if errors.Is(err, fs.ErrNotExist) && config.Peers != nil {
		return nil
	}
	if err != nil {
		return fmt.Errorf("cannot read the join token: %w", err)
	}
	if config.JoinToken = strings.TrimSpace(string(token)); config.JoinToken == "" {
		if tokenFile != "" && config.Peers == nil {
			return usagef("%s is empty; put a token from `bulkhead server token` in it, or leave out --join-token-file to start a new fleet", tokenFile)
		}
		return nil
	}
	if config.CACert, err = readOptional(cmp.Or(a.caFile, a.getenv("BULKHEAD_CACERT"))); err != nil {
		return fmt.Errorf("cannot read the CA certificate: %w", err)
	}
	return nil
}
