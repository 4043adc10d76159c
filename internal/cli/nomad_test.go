package cli

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func TestAResumeNamesTheNomadJobsThatStayStopped(t *testing.T) {
	f := newFakeFleet(t)
	f.update(func() {
		f.receipt = &pb.Receipt{
			Id: "r1", Action: api.ActionResume, Scope: &pb.Scope{Kind: api.ScopeFleet}, Confirmed: true, NomadJobCount: 5,
			NomadJobs: []*pb.NomadJob{{Namespace: "acme", Id: "triage", Pool: "acme/web", Stopped: true}, {Namespace: "acme", Id: "late", Pool: "acme/web"}},
		}
	})
	contains(t, f.command("receipt show r1").exits(0).stdout.String(), "a resume starts none", `NAMESPACE  JOB     POOL      IN NOMAD
acme       triage  acme/web  stopped
acme       late    acme/web  not yet confirmed
and 3 more
`)
}
