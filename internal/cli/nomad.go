package cli

import (
	"fmt"

	"github.com/spf13/pflag"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// nomadFlags have no default address, and read no NOMAD_* variable: one in a shell may be for another cluster.
func nomadFlags(config *scheduler.Nomad) *pflag.FlagSet {
	flags := pflag.NewFlagSet("nomad", pflag.ContinueOnError)
	flags.StringVar(&config.Addr, "nomad-addr", "", "`URL` of the Nomad whose tasks are admitted; without it none is")
	flags.StringVar(&config.TokenFile, "nomad-token-file", "", "`file` that holds the secret of a Nomad ACL token")
	flags.StringVar(&config.CACert, "nomad-cacert", "", "PEM `file` of the CA of Nomad's certificate (default: the system's roots)")
	flags.StringVar(&config.ClientCert, "nomad-client-cert", "", "PEM `file` of a certificate to present to Nomad")
	flags.StringVar(&config.ClientKey, "nomad-client-key", "", "PEM `file` of that certificate's key")
	flags.StringVar(&config.ServerName, "nomad-tls-server-name", "", "the `name` in Nomad's certificate, such as server.global.nomad (default: the host of --nomad-addr)")
	flags.DurationVar(&config.Poll, "nomad-poll", 0, "how often the leader asks Nomad for its nodes and allocations (default 2s)")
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

func renderNomadJobs(p *page, receipt *pb.Receipt) {
	if len(receipt.NomadJobs) == 0 {
		return
	}
	p.gap()
	if receipt.Action == api.ActionRevoke {
		p.linef("These Nomad jobs are being stopped:")
	} else {
		p.linef("The revoke stopped these Nomad jobs, and a resume starts none; use `nomad job run` or `nomad job dispatch`:")
	}
	p.row("NAMESPACE", "JOB", "POOL", "IN NOMAD")
	for _, job := range receipt.NomadJobs {
		status := "stopped"
		if !job.Stopped {
			status = "not yet confirmed"
		}
		p.row(job.Namespace, job.Id, job.Pool, status)
	}
	if more := int(receipt.NomadJobCount) - len(receipt.NomadJobs); more > 0 {
		p.linef("and %d more", more)
	}
}

// formatNomadTask is empty for a session that is not Nomad's.
func formatNomadTask(task *pb.NomadTask) string {
	if task == nil {
		return ""
	}
	return fmt.Sprintf("task %s of job %s in namespace %s, allocation %s", task.Task, task.Job, task.Namespace, task.Allocation)
}
