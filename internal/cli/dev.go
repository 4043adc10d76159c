package cli

import (
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/dev"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func (a *app) devCommand() *cobra.Command {
	var (
		config     = dev.Config{Notify: a.notef, Ready: a.printDevFleet}
		partitions []string
		toNomad    = nomadFlags(new(scheduler.Nomad))
	)
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a whole fleet on this machine, until interrupted; it needs root",
		Example: `  sudo bulkhead dev
  sudo bulkhead dev --partition internal:shared --partition restricted:acme`,
		Args: takes(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if config.Servers < 1 || config.Servers > 7 {
				return usagef("cannot run %d servers: choose from 1 to 7, usually 1, 3 or 5", config.Servers)
			}
			if len(partitions) == 0 {
				return usagef("--partition is empty; write it as SENSITIVITY:TENANCY, or leave it out")
			}
			if config.Lease <= 0 {
				return errNoLease
			}
			for _, text := range partitions {
				partition, err := parsePartition(text)
				if err != nil {
					return err
				}
				config.Partitions = append(config.Partitions, partition)
			}
			config.ServerFlags = append(config.ServerFlags, givenFlags(toNomad)...)
			// A closed terminal or pipe must not end this process before its children.
			signal.Ignore(syscall.SIGPIPE)
			endings := []os.Signal{syscall.SIGINT, syscall.SIGTERM}
			if !signal.Ignored(syscall.SIGHUP) { // As under nohup.
				endings = append(endings, syscall.SIGHUP)
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), endings...)
			defer stop()
			return dev.Run(ctx, config)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&config.Dir, "data-dir", dev.DefaultDir, "`directory` of the fleet's state and logs")
	flags.IntVar(&config.Servers, "servers", 1, "how many servers to run")
	flags.StringSliceVar(&partitions, "partition", []string{"internal:shared"}, "`SENSITIVITY:TENANCY` of a node; repeat it for more nodes")
	flags.DurationVar(&config.Lease, "lease", defaultLease, leaseUsage)
	flags.Var((*cpuList)(&config.CPUs), "cpus", "the whole cores to split among the nodes, such as 0-3 (default: all)")
	runtimeFlags(cmd, &config.Runtime)
	flags.AddFlagSet(toNomad)
	addHostFlag(cmd, &config.Hosts)
	metadataFlag(flags, &config.AlsoMetadata)
	webhookFlags(flags, &config.WebhookURL, &config.WebhookSecretFile)
	return cmd
}

func (a *app) printDevFleet(env dev.Env, nodes []*pb.Node) {
	err := a.printItem(&pb.ListNodesResponse{Nodes: nodes}, func(p *page) {
		p.linef("The dev fleet is ready at %s. Ctrl-C ends it and its sessions.", env.Addr)
		p.gap()
		renderNodes(p, nodes)
		p.gap()
		p.linef("In another terminal:")
		if dir := filepath.Dir(env.CACert); dir != a.devDir {
			p.linef("  . %s", filepath.Join(dir, "env"))
		}
		p.linef("  bulkhead run --pool demo/default -- echo hello")
		p.gap()
		first, _, _ := strings.Cut(env.Addr, ",")
		p.linef("In a browser, which will warn unless it trusts %s:", env.CACert)
		p.linef("  %s/console/", first)
		p.linef("  Sign in with BULKHEAD_TOKEN from %s", filepath.Join(filepath.Dir(env.CACert), "env"))
	})
	if err != nil {
		a.report(err)
	}
	switch nodes[0].GetIsolation() {
	case api.IsolationEmulated:
		a.notef("the VMs are emulated in software, which is slow and is not a security boundary")
	case api.IsolationProcess:
		a.notef("sessions are containers on this host's kernel, which is not a security boundary")
	}
}
