package scheduler_test

import (
	"net/http"
	"testing"

	"connectrpc.com/connect"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestARevokeWaitsForNoNomadAndItsJobsAreStoppedLater(t *testing.T) {
	t.Parallel()
	n := simulateNomad(t)
	s, ctx := startServer(t, scheduler.Config{Nomad: n.config}), t.Context()
	s.nomadTenant(t, "acme")
	s.nomadTenant(t, "globex")
	d := driverOn(t, s.readyNode(t, nodeSpec{name: "one", tenancy: "shared"}), s.addr)
	id := get(d.admit(n.place(t, "acme-jobs", "revoked", "one", "acme/main")))(t).GetId()
	get(d.admit(n.place(t, "acme-jobs", "run-again", "one", "acme/other")))(t)
	get(d.admit(n.place(t, "globex-jobs", "bystander", "one", "globex/main")))(t)

	// Nomad answers no call from here until after the restart, so whatever returns has not waited for one.
	n.change(func() { n.fault = func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() } })
	n.awaitCalls(t, "GET /v1/nodes", 1)
	receipt := get(s.Stops.Revoke(ctx, stopOf(api.ScopeTenant, "acme")))(t)
	equal(t, "the revoke", []any{receipt.Confirmed, s.session(t, id).State, namedJobs(receipt)},
		[]any{true, api.SessionRevoked, []string{"acme-jobs revoked", "acme-jobs run-again"}})
	receipt = get(s.Stops.Resume(ctx, stopOf(api.ScopeTenant, "acme")))(t)
	equal(t, "what the resume names", receipt.NomadJobs, []*pb.NomadJob{
		{Namespace: "acme-jobs", Id: "revoked", Pool: "acme/main"}, {Namespace: "acme-jobs", Id: "run-again", Pool: "acme/other"},
	})
	n.place(t, "acme-jobs", "run-again", "one", "acme/other")

	s.stop()
	n.change(func() { n.fault = http.NotFound }) // As a proxy might.
	s.run(t)
	s.log.await(t, logLine{Message: "cannot stop the Nomad jobs of revoked pools; trying again"}, 1)
	n.change(func() { n.fault = nil })
	s.log.await(t, logLine{Message: "can stop the Nomad jobs of revoked pools again"}, 1)
	equal(t, "which are stopped", []bool{n.stopped("revoked"), n.stopped("run-again"), n.stopped("bystander")}, []bool{true, false, false})
}

func TestASessionEndsWithItsAllocationAndNotForAnError(t *testing.T) {
	t.Parallel()
	n := simulateNomad(t)
	s := startServer(t, scheduler.Config{Nomad: n.config})
	s.nomadTenant(t, "acme")
	d := driverOn(t, s.readyNode(t, nodeSpec{name: "one", tenancy: "acme"}), s.addr)
	sessions := map[string]*pb.Session{}
	for _, job := range []string{"lost", "collected", "stopping"} {
		sessions[job] = s.awaitSession(t, get(d.admit(n.place(t, "acme-jobs", job, "one", "acme/main")))(t).GetId(), api.SessionRunning)
	}

	// An empty list from a server that knows no leader, and then an error. A third call shows that both were judged.
	n.change(func() {
		n.fault = func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("X-Nomad-Index", "1")
			w.Header().Set("X-Nomad-LastContact", "0")
			_, _ = w.Write([]byte("[]"))
		}
	})
	n.awaitCalls(t, "GET /v1/allocations", 1)
	n.change(func() { n.fault = http.NotFound })
	n.awaitCalls(t, "GET /v1/allocations", 2)
	equal(t, "how many run", len(s.list(t, &pb.SessionFilter{States: []string{api.SessionRunning}})), 3)

	n.change(func() {
		n.fault = nil
		n.allocs[sessions["lost"].Nomad.Allocation].ClientStatus = "lost"
		n.allocs[sessions["stopping"].Nomad.Allocation].DesiredStatus = "stop"
		delete(n.allocs, sessions["collected"].Nomad.Allocation)
	})
	for _, job := range []string{"lost", "collected"} {
		equal(t, "why it ended", s.awaitSession(t, sessions[job].Id, api.SessionExited).GetReason(), "stopped by Nomad, where its allocation has gone")
	}
	s.log.await(t, logLine{Message: "can look for sessions whose Nomad allocations have gone again"}, 1)
	equal(t, "one that its driver is to stop", s.session(t, sessions["stopping"].Id).GetState(), api.SessionRunning)
}

func TestNomadUndoesOnlyItsOwnDrains(t *testing.T) {
	t.Parallel()
	n := simulateNomad(t)
	s, ctx := startServer(t, scheduler.Config{Nomad: n.config}), t.Context()
	s.nomadTenant(t, "acme")
	names := []string{"plain", "before", "after", "off", "contested"}
	for _, name := range names {
		s.readyNode(t, nodeSpec{name: name, tenancy: "acme"})
	}
	// settled waits for the pass in which "plain" changes to be over, and says who has drained each node.
	settled := func(plain string) (who []string) {
		s.awaitNode(t, "plain", plain, "")
		n.awaitCalls(t, "GET /v1/nodes", 1)
		for _, name := range names {
			who = append(who, get(s.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: name}))(t).GetDrain().GetWho())
		}
		return who
	}

	get(s.Nodes.DrainNode(ctx, &pb.DrainNodeRequest{Name: "before"}))(t)
	n.change(func() {
		for _, name := range names {
			n.nodes[name] = nomadClient(name, name)
			n.nodes[name].Drain = true
		}
		n.nodes["honest"] = nomadClient("honest", "contested")
	})
	equal(t, "who has drained each", settled(api.NodeDrained), []string{"Nomad", "operator", "Nomad", "Nomad", ""})
	wantCode(t, failure(s.Sessions.CreateSessions(ctx, &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "acme/main", Node: "plain"}}})),
		connect.CodeFailedPrecondition, "Nomad has drained it")

	get(s.Nodes.DrainNode(ctx, &pb.DrainNodeRequest{Name: "after"}))(t)
	n.change(func() {
		for _, name := range names {
			n.nodes[name].Drain = false
		}
		n.nodes["off"].Status = nomad.NodeStatusDown
	})
	equal(t, "and after Nomad has cancelled", settled(api.NodeReady), []string{"", "operator", "operator", "Nomad", ""})
}
