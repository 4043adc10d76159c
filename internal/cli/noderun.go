package cli

import (
	"context"
	"fmt"
	"os"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/nodeagent"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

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
		joining, err := a.readEnrolment(tokenFile)
		if err != nil {
			return err
		}
		if config.Listener, err = listen(address); err != nil {
			return err
		}
		config.Servers, config.JoinToken, config.CACert = joining.servers, joining.token, joining.caCert
		config.MemoryMiB, config.Log = int(memoryMiB), log
		return nodeagent.Run(ctx, config)
	})
	nodeDirFlag(cmd, &config.DataDir)
	withMetrics(cmd, &config.MetricsListener)
	addAuditSpoolFlag(cmd, &config.AuditSpoolBytes)
	flags := cmd.Flags()
	flags.StringVar(&config.Name, "name", "", "the `name` to join under (default: the host's)")
	flags.StringVar(&tokenFile, "join-token-file", "", "`file` that holds a token from `bulkhead node token`; needed, with --cacert, only to join")
	flags.StringVar(&address, "listen", ":7421", "`HOST:PORT` for the servers' calls into sessions")
	flags.StringVar(&config.Advertise, "advertise", "", "`HOST:PORT` at which servers reach this node (default: the address that they see)")
	flags.Var((*cpuList)(&config.CPUs), "cpus", "the whole cores that this node may use, such as 0-15,32-47 (default: all)")
	flags.Var((*cpuList)(&config.ReservedCPUs), "reserved-cpus", "CPUs whose cores are kept for the host and the agent, or none (default: the first core)")
	flags.Var((*size)(&memoryMiB), "memory", "the memory that sessions may use (default: nine tenths of the host's)")
	flags.IntVar(&config.ParkedPerCore, "parked-per-core", placement.DefaultParkedPerCore, "how many sessions of pools with park_after may take turns on each core")
	flags.Var((*size)(&config.ArtifactStoreMiB), "artifact-store-size", "the disk that sessions' artifacts may take (default: 4GiB)")
	flags.StringVar(&config.RegistryAuthDir, "registry-auth", "", "`directory` of each tenant's registry credentials, as TENANT.json (default: root's Docker credentials, for all)")
	metadataFlag(flags, &config.AlsoMetadata)
	evidenceFlags(cmd, &config.Evidence)
	runtimeFlags(cmd, &config.RuntimeConfig)
	return cmd
}

func runtimeFlags(cmd *cobra.Command, config *nodeagent.RuntimeConfig) {
	flags := cmd.Flags()
	flags.StringVar(&config.Runtime, "runtime", "auto", "kata, microvm or runc; auto is kata where it is installed, and otherwise microvm")
	flags.BoolVar(&config.Insecure, "insecure-runtime", false, "allow runc, whose sessions are not VMs")
	flags.StringVar(&config.Accel, "accel", "auto", "for microvm: kvm, tcg (software emulation, which is no security boundary), or auto to try KVM first")
	flags.StringVar(&config.Containerd, "containerd", "", "containerd's `socket`, for kata and runc (default: /run/containerd/containerd.sock)")
	flags.StringVar(&config.KataShim, "kata-shim", "", "the Kata shim's `file` (default: that in $KATA_DIR or /opt/kata, runtime-rs first)")
	flags.StringVar(&config.KataConfig, "kata-config", "", "that shim's configuration `file`")
	offer(cmd, "runtime", "auto", "kata", "microvm", "runc")
	offer(cmd, "accel", "auto", "kvm", "tcg")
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
		if err := a.confirm("Destroy "+what+" of the node in "+dir, yes); err != nil {
			return err
		}
		return wipe(ctx, dir, log)
	})
	cmd.Flags().BoolVar(&all, "all", false, "also erase its images, evidence, logs, claim and key, so that it can join anew")
	addYesFlag(cmd, &yes)
	return nodeDirFlag(cmd, &dir)
}

func nodeDirFlag(cmd *cobra.Command, dir *string) *cobra.Command {
	cmd.Flags().StringVar(dir, "data-dir", defaultNodeDir, "the node's `directory`, which holds its key, images, scratch disks and logs")
	return cmd
}

func evidenceFlags(cmd *cobra.Command, limits *nodeagent.EvidenceLimits) {
	*limits = nodeagent.DefaultEvidenceLimits()
	flags := cmd.Flags()
	flags.Var((*byteSize)(&limits.Bytes), "evidence-size", "the most that the evidence of revoked sessions may take of the disk")
	flags.DurationVar(&limits.Retention, "evidence-retention", limits.Retention, "how long such evidence is kept")
	flags.DurationVar(&limits.Patience, "evidence-patience", limits.Patience, "how long a revoked VM stays frozen, for more attempts, after its capture has failed")
}
