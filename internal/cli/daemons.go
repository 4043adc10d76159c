package cli

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/bulkhead-fleet/bulkhead/internal/audit/spool"
)

const (
	defaultServerDir = "/var/lib/bulkhead/server"
	defaultNodeDir   = "/var/lib/bulkhead/node"
	defaultLease     = 10 * time.Second

	leaseUsage = "how long a node that is cut off keeps its sessions running"
)

var errNoLease = usagef("--lease must be 1s or more: no session runs without one")

// daemon gives a command a log, and a context that SIGINT or SIGTERM ends.
func (a *app) daemon(cmd *cobra.Command, run func(context.Context, zerolog.Logger) error) *cobra.Command {
	level := cmd.Flags().String("log-level", "info", "the least `level` that is logged: debug, info, warn or error")
	offer(cmd, "log-level", "debug", "info", "warn", "error")
	cmd.Args = takes()
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		parsed, err := zerolog.ParseLevel(*level)
		if err != nil {
			return usagef("cannot use --log-level %q: choose debug, info, warn or error", *level)
		}
		out := a.stderr
		if !a.json && isTerminal(out) {
			out = zerolog.ConsoleWriter{Out: out, TimeFormat: time.TimeOnly, NoColor: !a.coloured(out)}
		}
		zerolog.TimeFieldFormat = "2006-01-02T15:04:05.000Z07:00"
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
		defer stop()
		return run(ctx, zerolog.New(out).Level(parsed).With().Timestamp().Logger())
	}
	return cmd
}

func listen(address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("cannot listen: %w; choose another HOST:PORT with --listen", err)
	}
	return listener, nil
}

// withMetrics gives a daemon --metrics-listen, and sets listener before it runs.
func withMetrics(cmd *cobra.Command, listener *net.Listener) {
	address := cmd.Flags().String("metrics-listen", "", "`HOST:PORT` for /metrics, /healthz and /readyz, in plain HTTP and open to all (default: none)")
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if *address != "" {
			if *listener, err = net.Listen("tcp", *address); err != nil {
				return fmt.Errorf("cannot listen: %w; choose another HOST:PORT with --metrics-listen", err)
			}
			defer (*listener).Close()
		}
		return run(cmd, args)
	}
}

func addAuditSpoolFlag(cmd *cobra.Command, bytes *int) {
	*bytes = spool.DefaultBytes
	cmd.Flags().Var((*byteSize)(bytes), "audit-spool-size", "how much of its own audit trail it keeps while the servers have yet to take it")
}

func metadataFlag(flags *pflag.FlagSet, ranges *[]netip.Prefix) {
	flags.Var((*rangeList)(ranges), "metadata-range", "further CIDR `ranges` to treat as the well-known metadata addresses are")
}

func addHostFlag(cmd *cobra.Command, hosts *map[string][]netip.Addr) {
	cmd.Flags().Var((*hostList)(hosts), "add-host", "an address that the gateway uses for a destination's host, in place of DNS (repeatable)")
}

// enrolment is how a node or a gateway finds the servers, and joins them.
type enrolment struct {
	servers []string
	token   string
	caCert  []byte
}

func (a *app) readEnrolment(tokenFile string) (e enrolment, err error) {
	addr, caFile := a.namedFleet()
	if addr == "" {
		return e, usagef("missing --addr")
	}
	token, err := readOptional(tokenFile)
	if err != nil {
		return e, fmt.Errorf("cannot read the join token: %w", err)
	}
	if e.caCert, err = readOptional(caFile); err != nil {
		return e, fmt.Errorf("cannot read the CA certificate: %w", err)
	}
	e.servers, e.token = strings.Split(addr, ","), strings.TrimSpace(string(token))
	return e, nil
}
