package cli

import (
	"fmt"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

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
