package cli

import (
	"bytes"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func addTenantLimitFlags(cmd *cobra.Command, limits *scheduler.TenantLimits) {
	*limits = scheduler.DefaultTenantLimits()
	flags := cmd.Flags()
	flags.Var((*positive)(&limits.CallsPerSecond), "tenant-call-rate", "how many calls a second each tenant's tokens may make")
	flags.Var((*positive)(&limits.OpenCalls), "tenant-open-calls", "how many calls and streams each tenant may have open")
	flags.Var((*positive)(&limits.StopsPerSecond), "tenant-stop-rate", "how many stops of one kind a second each of a tenant's roles may make, beyond its other calls")
	flags.Var((*byteSize)(&limits.RequestBytes), "tenant-request-size", "the largest request of a tenant, at most 8MiB")
	flags.Var((*byteSize)(&limits.BytesPerSecond), "tenant-byte-rate", "how much of each tenant's requests and uploads is read in a second")
}

func addAuditFlags(cmd *cobra.Command, config *scheduler.Config) {
	addAuditSpoolFlag(cmd, &config.AuditSpoolBytes)
	config.AuditLimits = scheduler.DefaultAuditLimits()
	cmd.Flags().Var((*byteSize)(&config.AuditLimits.Bytes), "audit-size", "how much of the fleet's audit trail each server keeps")
	cmd.Flags().DurationVar(&config.AuditLimits.Age, "audit-retention", config.AuditLimits.Age, "how long the servers keep an audit record, if there is room")
}

func signingFlags(flags *pflag.FlagSet, config *scheduler.Signing) {
	flags.DurationVar(&config.RotateEvery, "key-rotation", 24*time.Hour, "how long a key signs sessions' identities")
	flags.DurationVar(&config.RefreshHint, "bundle-refresh", 5*time.Minute, "how often relying parties are told to fetch the bundle; a key is published for three times this before it signs")
	flags.StringVar(&config.IssuerURL, "issuer-url", "", "the `URL` that JWT-SVIDs name as their issuer, under which OpenID Connect discovery is reached")
	flags.StringVar(&config.UpstreamCommand, "upstream-command", "", "a `program` that reads a certificate request, and prints the chain that your CA signs for it")
	flags.StringVar(&config.SPIREServer, "upstream-spire-server", "", "`HOST:PORT` of a SPIRE server that is to be the upstream CA")
	flags.StringVar(&config.SPIREAgent, "upstream-spire-agent", "", "this host's SPIRE agent, as unix:///`PATH`")
}

func exceptionFlags(flags *pflag.FlagSet, account *scheduler.Exceptions) {
	flags.StringVar(&account.Owner, "exception-owner", "", "`who` answers for what the servers and nodes weaken, such as --min-isolation")
	flags.StringVar(&account.Purpose, "exception-purpose", "", "`why` they do")
	flags.TimeVar(&account.MinIsolationExpires, "min-isolation-expires", time.Time{}, []string{time.DateOnly, time.RFC3339},
		"the `time`, such as 2030-01-31, at which --min-isolation goes back to kvm (default: never)")
}

func webhookFlags(flags *pflag.FlagSet, url, secretFile *string) {
	flags.StringVar(url, "webhook-url", "", "the `URL` that each trip of a tripwire is posted to (default: none)")
	flags.StringVar(secretFile, "webhook-secret-file", "", "`file` that holds the key with which those posts are signed")
}

func readWebhookSecret(webhook *scheduler.Webhook, path string) error {
	secret, err := readOptional(path)
	if err != nil {
		return fmt.Errorf("cannot read the webhook's secret: %w", err)
	}
	webhook.Secret = bytes.TrimSpace(secret)
	return nil
}

// nomadFlags have no default address, and read no NOMAD_* variable: one in a shell may be for another cluster.
func nomadFlags(config *scheduler.Nomad) *pflag.FlagSet {
	flags := pflag.NewFlagSet("nomad", pflag.ContinueOnError)
	flags.StringVar(&config.Addr, "nomad-addr", "", "`URL` of the Nomad whose tasks are admitted; without it none is")
	flags.StringVar(&config.TokenFile, "nomad-token-file", "", "`file` that holds the secret of a Nomad ACL token")
	flags.StringVar(&config.CACert, "nomad-cacert", "", "PEM `file` of the CA of Nomad's certificate (default: the system's roots)")
	flags.StringVar(&config.ClientCert, "nomad-client-cert", "", "PEM `file` of a certificate to present to Nomad")
	flags.StringVar(&config.ClientKey, "nomad-client-key", "", "PEM `file` of that certificate's key")
	flags.StringVar(&config.ServerName, "nomad-tls-server-name", "", "the `name` in Nomad's certificate, such as server.global.nomad (default: the host of --nomad-addr)")
	flags.DurationVar(&config.Poll, "nomad-poll", 0, "how often the leader asks Nomad for its nodes and allocations (default: 2s)")
	return flags
}

// givenFlags spells out those that were given, for a child.
func givenFlags(flags *pflag.FlagSet) (args []string) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			args = append(args, "--"+flag.Name+"="+flag.Value.String())
		}
	})
	return args
}
