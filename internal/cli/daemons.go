package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"
	"k8s.io/utils/cpuset"

	"github.com/bulkhead-fleet/bulkhead/nodeagent"
	"github.com/bulkhead-fleet/bulkhead/placement"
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
	level := cmd.Flags().String("log-level", "info", "debug, info, warn or error")
	cmd.Args = takes()
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		parsed, err := zerolog.ParseLevel(*level)
		if err != nil {
			return usagef("cannot use --log-level %q: choose debug, info, warn or error", *level)
		}
		out := a.stderr
		if file, ok := out.(*os.File); ok && !a.json && term.IsTerminal(int(file.Fd())) {
			out = zerolog.ConsoleWriter{Out: file, TimeFormat: time.TimeOnly, NoColor: a.getenv("NO_COLOR") != ""}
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

func (a *app) nodeRunCommand() *cobra.Command {
	var (
		config             nodeagent.Config
		address, tokenFile string
		memoryMiB          uint32
	)
	cmd := a.daemon(&cobra.Command{
		Use:     "run",
		Short:   "Run the node agent; it needs root, and `node watchdog` beside it",
		Example: "  bulkhead node run --addr https://bulkhead.example.test:7420 --cacert ca.pem --join-token-file join.token",
	}, func(ctx context.Context, log zerolog.Logger) (err error) {
		addr := cmp.Or(a.addr, a.getenv("BULKHEAD_ADDR"))
		if addr == "" {
			return usagef("missing --addr")
		}
		token, err := readOptional(tokenFile)
		if err != nil {
			return fmt.Errorf("cannot read the join token: %w", err)
		}
		if config.CACert, err = readOptional(cmp.Or(a.caFile, a.getenv("BULKHEAD_CACERT"))); err != nil {
			return fmt.Errorf("cannot read the CA certificate: %w", err)
		}
		if config.Listener, err = listen(address); err != nil {
			return err
		}
		config.Servers, config.JoinToken = strings.Split(addr, ","), strings.TrimSpace(string(token))
		config.MemoryMiB, config.Log = int(memoryMiB), log
		return nodeagent.Run(ctx, config)
	})
	nodeDirFlag(cmd, &config.DataDir)
	withMetrics(cmd, &config.MetricsListener)
	addAuditSpoolFlag(cmd, &config.AuditSpoolBytes)
	flags := cmd.Flags()
	flags.StringVar(&config.Name, "name", "", "the `name` to join under (default: the host's)")
	flags.StringVar(&tokenFile, "join-token-file", "", "`file` that holds a token from `bulkhead node token`; needed only to join")
	flags.StringVar(&address, "listen", ":7421", "`HOST:PORT` for the servers' calls into sessions")
	flags.StringVar(&config.Advertise, "advertise", "", "`HOST:PORT` at which servers reach this node (default: the address that they see)")
	flags.Var((*cpuList)(&config.CPUs), "cpus", "the whole cores that this node may use, such as 0-15,32-47 (default: all)")
	flags.Var((*cpuList)(&config.ReservedCPUs), "reserved-cpus", "CPUs whose cores are kept for the host and the agent, or none (default: the first core)")
	flags.Var((*size)(&memoryMiB), "memory", "the memory that sessions may use (default: nine tenths of the host's)")
	flags.IntVar(&config.ParkedPerCore, "parked-per-core", placement.DefaultParkedPerCore, "how many sessions of pools with park_after may take turns on each core")
	flags.Var((*size)(&config.ArtifactStoreMiB), "artifact-store", "the disk that sessions' artifacts may take (default 4GiB)")
	flags.StringVar(&config.RegistryAuthDir, "registry-auth", "", "`directory` of each tenant's registry credentials, as TENANT.json (default: root's Docker credentials, for all)")
	metadataFlag(flags, &config.AlsoMetadata)
	evidenceFlags(cmd, &config.Evidence)
	runtimeFlags(flags, &config.RuntimeConfig)
	return cmd
}

func runtimeFlags(flags *pflag.FlagSet, config *nodeagent.RuntimeConfig) {
	flags.StringVar(&config.Runtime, "runtime", "auto", "kata, microvm or runc; auto is kata where it is installed, and otherwise microvm")
	flags.BoolVar(&config.Insecure, "insecure-runtime", false, "allow runc, whose sessions are not VMs")
	flags.StringVar(&config.Accel, "accel", "auto", "for microvm: kvm, tcg (software emulation, which is no security boundary), or auto to try KVM first")
	flags.StringVar(&config.Containerd, "containerd", "", "containerd's `socket`, for kata and runc (default /run/containerd/containerd.sock)")
	flags.StringVar(&config.KataShim, "kata-shim", "", "the Kata shim's `file` (default: that in $KATA_DIR or /opt/kata, runtime-rs first)")
	flags.StringVar(&config.KataConfig, "kata-config", "", "that shim's configuration `file`")
}

func readOptional(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	return readFile(path, maxCredentialBytes)
}

func (a *app) nodeWatchdogCommand() *cobra.Command {
	var dir string
	return nodeDirFlag(a.daemon(&cobra.Command{
		Use:     "watchdog",
		Short:   "Freeze this host's VMs whenever the node's lease has ended",
		Example: "  bulkhead node watchdog",
	}, func(ctx context.Context, log zerolog.Logger) error { return nodeagent.RunWatchdog(ctx, dir, log) }), &dir)
}

func (a *app) nodeWipeCommand() *cobra.Command {
	var dir string
	var yes, all bool
	cmd := a.daemon(&cobra.Command{
		Use:     "wipe",
		Short:   "Destroy the VMs that a stopped node agent has left on this host",
		Example: "  bulkhead node wipe --yes",
	}, func(ctx context.Context, log zerolog.Logger) error {
		if _, err := os.Stat(dir); err != nil {
			return fmt.Errorf("cannot find the node: %w; pass its --data-dir", err)
		}
		what, wipe := "the VMs", nodeagent.DestroyVMs
		if all {
			what, wipe = "the VMs, images, evidence, logs and key", nodeagent.Erase
		}
		if err := a.confirmDelete(what+" of the node in "+dir, yes); err != nil {
			return err
		}
		return wipe(ctx, dir, log)
	})
	cmd.Flags().BoolVar(&all, "all", false, "also erase its images, evidence, logs, claim and key, so that it can join anew")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return nodeDirFlag(cmd, &dir)
}

func nodeDirFlag(cmd *cobra.Command, dir *string) *cobra.Command {
	cmd.Flags().StringVar(dir, "data-dir", defaultNodeDir, "the node's `directory`, which holds its key, images, scratch disks and logs")
	return cmd
}

// cpuList is a flag in the kernel's list syntax. It is nil until it is set, and empty for "none".
type cpuList []int

func (l *cpuList) Set(text string) error {
	if text == "none" {
		*l = []int{}
		return nil
	}
	set, err := cpuset.Parse(text)
	if err != nil || set.IsEmpty() {
		return errors.New("write CPU numbers and ranges, such as 0-3,8, or none")
	}
	*l = set.List()
	return nil
}

func (l *cpuList) String() string { return cpuset.New(*l...).String() }

func (*cpuList) Type() string { return "list" }
