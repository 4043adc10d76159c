package e2e

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	upstream "github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
)

const supervisedFleet = `
tenants: [{name: demo}]
destinations:
  - name: tickets
    tenant: demo
    url: %s
    plain_http: true
    private_ranges: [127.0.0.1]
    owner: test
    purpose: test
    tools: [{name: get, method: GET, path: /tickets/*, read: true}, {name: close, method: POST, path: /tickets/*/close}]
pools:
  - {name: agents, tenant: demo, sensitivity: internal, image: "builtin:busybox", memory: 128MiB, tools: [tickets/*]}
`

func TestSupervision(t *testing.T) {
	t.Parallel()
	tickets := upstream.Start(t, "tickets.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(w, "%s %s\n", r.Method, body)
	}), upstream.Plain)
	f := startFleetOn(t, runc(t), originHosts...)
	f.ok("apply", "-f", f.write("fleet.yaml", fmt.Sprintf(supervisedFleet, tickets.URL)))
	ana := f.in(t)
	ana.env = append(slices.Clone(f.env), "BULKHEAD_TOKEN="+strings.TrimSpace(f.ok("token", "create", "ana", "--role", "on-call")))
	id := f.detach("demo/agents", "sleep 3600")
	f.await(id, api.SessionRunning)
	shows := func(output string, parts ...string) {
		t.Helper()
		for _, part := range parts {
			if !strings.Contains(strings.Join(strings.Fields(output), " "), part) {
				t.Errorf("%q is not in:\n%s", part, output)
			}
		}
	}

	shows(f.ok("pool", "supervise", "demo/agents", "--reason", "incident 42"), "Confirmed: pool demo/agents is supervised", "gateway gateway-1 - confirmed")
	shows(f.ok("hold", "list"), "supervise pool demo/agents operator", "incident 42")
	shows(f.ok("session", "show", id), "Supervised by:", "bulkhead pool unsupervise demo/agents")
	f.refused("is supervised", "session", "cp", f.write("tool", "x"), id+":/tmp")

	watch, seen := ana.start("", "approval", "list", "--watch", "--json"), 0
	defer watch.cmd.Wait()         //nolint:errcheck // it is meant to be killed
	defer watch.cmd.Process.Kill() //nolint:errcheck // the same
	next := func(state string) string {
		t.Helper()
		f.until("the watch has news", func() bool { return strings.Count(watch.stdout.String(), "\n") > seen })
		news := decode(f, strings.Split(watch.stdout.String(), "\n")[seen], &pb.WatchApprovalsResponse{}).GetApproval()
		seen++
		equal(t, "the state of "+news.GetId(), news.GetState(), state)
		return news.GetId()
	}
	decide := func(verb, request, state string) {
		t.Helper()
		ana.ok("approval", verb, request, "--reason", "ana says so")
		next(state)
	}

	closing := "wget -qO- --post-data solved " + tickets.URL + "/tickets/41/close"
	agent := f.start("", "session", "exec", id, "--", "sh", "-c", "wget -qO- "+tickets.URL+"/tickets/41 # \\u000a \"\n"+closing+"; "+closing)
	request := next(api.ApprovalPending)
	agent.awaitSaying("bulkhead approval approve " + request)
	f.refused("cannot approve it", "approval", "approve", request)
	shows(ana.ok("approval", "list"), request+" pending demo/agents "+id, "exec: sh -c")
	shows(ana.ok("approval", "show", request), `/41 # \\u000a \"\u000awget`) // Only the second ends the comment.
	decide("approve", request, api.ApprovalApproved)

	request = next(api.ApprovalPending)
	shows(ana.ok("approval", "show", request), "Tool: tickets/close", "Path: /tickets/41/close", "Body: 6 bytes, sha256", "Preview: solved")
	equal(t, "the requests that the origin has seen", len(tickets.Seen()), 1)
	decide("approve", request, api.ApprovalApproved)
	decide("deny", next(api.ApprovalPending), api.ApprovalDenied)
	equal(t, "what the agent got", agent.exits(1).says("403").stdout.String(), "GET \nPOST solved\n")
	equal(t, "the requests that the origin has seen", len(tickets.Seen()), 2)

	impatient := f.start("", "session", "exec", id, "--", "touch", "/tmp/ran")
	impatient.awaitSaying(next(api.ApprovalPending))
	check(t, impatient.cmd.Process.Signal(syscall.SIGTERM))
	impatient.exits(128 + int(syscall.SIGTERM))
	next(api.ApprovalWithdrawn)

	shows(f.ok("pool", "unsupervise", "demo/agents"), "no longer supervised")
	equal(t, "an exec and a write afterwards", f.exec(id, "test ! -e /tmp/ran && "+closing), "POST solved\n")
}
