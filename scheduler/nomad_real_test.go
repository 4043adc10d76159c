package scheduler_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/nomadtest"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

const realJob = `job %q {
  namespace = "acme-jobs"
  %s
  group "group" {
    task "task" {
      driver = "bulkhead"
      config {
        pool   = %q
        user   = "${NOMAD_JOB_ID}"
        params = { ticket = "7" }
      }
      identity { env = true }
      identity {
        name = "bulkhead"
        aud  = ["bulkhead"]
        ttl  = "1h"
        env  = true
      }
    }
  }
}`

// realNomad has real servers, clients, ACLs, identities and allocations. Only the task driver is
// simulated: tasks run under raw_exec, where they hand their identities to the test, and a proxy
// shows Bulkhead the driver, config and fingerprint that the plugin would have had.
type realNomad struct {
	*nomadtest.Cluster
	t   *testing.T
	dir string
}

var acmeJobs, inAcmeJobs = &nomad.QueryOptions{Namespace: "acme-jobs"}, &nomad.WriteOptions{Namespace: "acme-jobs"}

func (n realNomad) submit(id, stanzas, pool string) {
	job := get(n.API.Jobs().ParseHCL(fmt.Sprintf(realJob, id, stanzas, pool), true))(n.t)
	task := job.TaskGroups[0].Tasks[0]
	task.Driver, task.Meta = "raw_exec", map[string]string{"config": string(get(json.Marshal(task.Config))(n.t))}
	task.Config = map[string]any{"command": "/bin/sh", "args": []string{"-c", `echo $NOMAD_TOKEN_bulkhead $NOMAD_TOKEN >` + n.dir + `/$NOMAD_ALLOC_ID; exec sleep 600`}}
	_, _, err := n.API.Jobs().Register(job, inAcmeJobs)
	must(n.t, err)
}

func (n realNomad) dispatch(parent string) string {
	response, _, err := n.API.Jobs().Dispatch(parent, nil, nil, "", inAcmeJobs)
	must(n.t, err)
	return response.DispatchedJobID
}

// request returns what the driver would ask once the job's task has started, and its default identity.
func (n realNomad) request(job, pool string) (*wire.AdmitTaskRequest, string) {
	var alloc *nomad.AllocationListStub
	var identities []string
	testkit.Eventually(n.t, func() error {
		allocs, _, err := n.API.Jobs().Allocations(job, false, acmeJobs)
		if len(allocs) > 0 {
			written, _ := os.ReadFile(filepath.Join(n.dir, allocs[0].ID))
			alloc, identities = allocs[0], strings.Fields(string(written))
		}
		return errors.Join(err, check(len(identities) == 2, "job %s has not started", job))
	})
	return &wire.AdmitTaskRequest{
		TaskId: alloc.ID + "/task/1", AllocId: alloc.ID, TaskName: "task", NomadNodeId: alloc.NodeID, Identity: identities[0],
		Spec: &pb.SessionSpec{Pool: pool, User: job, Params: map[string]string{"ticket": "7"}},
	}, identities[1]
}

func (n realNomad) stopped(id string) bool {
	job, _, err := n.API.Jobs().Info(id, acmeJobs)
	must(n.t, err)
	return *job.Stop
}

// disguise changes the tasks and clients anywhere in an answer.
func disguise(value any) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			disguise(item)
		}
	case map[string]any:
		if drivers, ok := value["Drivers"].(map[string]any); ok {
			drivers["bulkhead"] = nomadClient("", value["Name"].(string)).Drivers["bulkhead"]
		} else if value["Driver"] == "raw_exec" {
			value["Driver"], value["Config"] = "bulkhead", json.RawMessage(value["Meta"].(map[string]any)["config"].(string))
		}
		for _, item := range value {
			disguise(item)
		}
	}
}

func (n realNomad) proxy() string {
	server := httptest.NewServer(&httputil.ReverseProxy{
		Transport: &http.Transport{},
		Rewrite: func(r *httputil.ProxyRequest) {
			to, _ := url.Parse(n.Addr)
			r.SetURL(to)
			r.Out.Header.Del("Accept-Encoding")
		},
		ModifyResponse: func(response *http.Response) error {
			if response.StatusCode != http.StatusOK {
				return nil
			}
			defer response.Body.Close()
			var answer any
			decoder := json.NewDecoder(response.Body)
			decoder.UseNumber()
			if err := decoder.Decode(&answer); err != nil {
				return err
			}
			disguise(answer)
			body, err := json.Marshal(answer)
			response.Header.Del("Content-Length")
			response.Body = io.NopCloser(bytes.NewReader(body))
			return err
		},
	})
	n.t.Cleanup(server.Close)
	return server.URL
}

func TestRealNomad(t *testing.T) {
	t.Parallel()
	if !nomadtest.Isolate(t) {
		return
	}
	n, ctx := realNomad{nomadtest.Start(t), t, t.TempDir()}, t.Context()
	n.AddNamespaces("acme-jobs")
	tokenFile := n.ServerTokenFile()
	token := get(os.ReadFile(tokenFile))(t)
	s := startServer(t, scheduler.Config{Nomad: scheduler.Nomad{Addr: n.proxy(), TokenFile: tokenFile, Poll: 200 * time.Millisecond}})
	s.nomadTenant(t, "acme")
	d := driverOn(t, s.readyNode(t, nodeSpec{name: "one", tenancy: "acme"}), s.addr)
	other := driverOn(t, s.readyNode(t, nodeSpec{name: "two", tenancy: "acme"}), s.addr)
	client := n.StartClient(nomadtest.Client{Name: "one", Driver: "raw_exec", Config: "plugin \"raw_exec\" {\n config { enabled = true }\n}"})

	t.Log("Nomad's identity admits a task on its own node")
	n.submit("service", "", "acme/main")
	n.submit("bystander", "", "acme/other")
	n.submit("parent", "type = \"batch\"\nparameterized {}", "acme/main")
	request, defaultIdentity := n.request("service", "acme/main")
	wantCode(t, failure(other.admit(request)), connect.CodePermissionDenied, "does not have allocation")
	request.Spec.Params["ticket"] = "8"
	wantCode(t, failure(d.admit(request)), connect.CodePermissionDenied, "params is not what")
	request.Identity = defaultIdentity
	wantCode(t, failure(d.admit(request)), connect.CodePermissionDenied, "another audience")
	request, _ = n.request("service", "acme/main")
	service := get(d.admit(request))(t)
	request, _ = n.request("bystander", "acme/other")
	bystander := get(d.admit(request))(t)

	t.Log("so does that of a dispatch, after Nomad has rotated its key")
	_, _, err := n.API.Keyring().Rotate(&nomad.KeyringRotateOptions{}, nil)
	must(t, err)
	child, signedBefore := n.dispatch("parent"), strings.Split(request.Identity, ".")[0]
	request, _ = n.request(child, "acme/main")
	equal(t, "the key is the same", strings.HasPrefix(request.Identity, signedBefore), false)
	equal(t, "its job", get(d.admit(request))(t).GetNomad().GetJob(), child)

	t.Log("a token that has lost its rights ends no session, and a revoke's jobs wait for a better one")
	must(t, os.WriteFile(tokenFile, []byte(n.NewToken("blind", `node { policy = "read" }`)), 0o600))
	s.log.await(t, logLine{Message: "cannot look for sessions whose Nomad allocations have gone; trying again"}, 1)
	equal(t, "how many run", len(s.list(t, &pb.SessionFilter{States: []string{api.SessionStarting, api.SessionRunning}})), 3)
	get(s.Stops.Revoke(ctx, stopOf(api.ScopePool, "acme/main")))(t)
	s.awaitSession(t, service.GetId(), api.SessionRevoked)
	s.log.await(t, logLine{Message: "cannot stop the Nomad jobs of revoked pools; trying again"}, 1)
	must(t, os.WriteFile(tokenFile, token, 0o600))

	t.Log("a dispatch that comes after the revoke is stopped too, and the resume names all three")
	late := n.dispatch("parent")
	request, _ = n.request(late, "acme/main")
	wantCode(t, failure(d.admit(request)), connect.CodePermissionDenied, "this job is being stopped")
	var want []*pb.NomadJob
	for _, id := range slices.Sorted(slices.Values([]string{"service", child, late})) {
		want = append(want, &pb.NomadJob{Namespace: "acme-jobs", Id: id, Pool: "acme/main", Stopped: true})
	}
	preview := stopOf(api.ScopePool, "acme/main")
	preview.DryRun = true
	testkit.Eventually(t, func() error {
		jobs := get(s.Stops.Resume(ctx, preview))(t).GetNomadJobs()
		return check(!slices.ContainsFunc(jobs, func(job *pb.NomadJob) bool { return !job.Stopped }), "not all of %v are stopped", jobs)
	})
	equal(t, "which are stopped", []bool{n.stopped("service"), n.stopped(child), n.stopped(late), n.stopped("parent"), n.stopped("bystander")}, []bool{true, true, true, false, false})
	equal(t, "what the resume names", get(s.Stops.Resume(ctx, stopOf(api.ScopePool, "acme/main")))(t).GetNomadJobs(), want)
	equal(t, "another pool's session", s.session(t, bystander.GetId()).GetState(), api.SessionRunning)

	t.Log("the manual's policy cannot run a job")
	job := get(n.API.Jobs().ParseHCL(fmt.Sprintf(realJob, "intruder", "", "acme/main"), true))(t)
	_, _, err = n.API.Jobs().Register(job, &nomad.WriteOptions{Namespace: "acme-jobs", AuthToken: strings.TrimSpace(string(token))})
	wantText(t, err, "Permission denied")

	t.Log("a drain takes the allocation and so its session, and lasts until the client is eligible again")
	get(n.API.Nodes().UpdateDrain(client.NodeID, &nomad.DrainSpec{Deadline: -1}, false, nil))(t)
	equal(t, "why it ended", s.awaitSession(t, bystander.GetId(), api.SessionExited).GetReason(), "stopped by Nomad, where its allocation has gone")
	s.awaitNode(t, "one", api.NodeDrained, "")
	testkit.Eventually(t, func() error {
		node, _, err := n.API.Nodes().Info(client.NodeID, nil)
		return errors.Join(err, check(err != nil || node.DrainStrategy == nil, "Nomad is still draining"))
	})
	// Nomad's own flag is down now, and the drain must come back all the same.
	get(s.Nodes.CancelDrain(ctx, &pb.CancelDrainRequest{Name: "one"}))(t)
	equal(t, "who drained it", s.awaitNode(t, "one", api.NodeDrained, "").GetDrain().GetWho(), "Nomad")
	get(n.API.Nodes().ToggleEligibility(client.NodeID, true, nil))(t)
	s.awaitNode(t, "one", api.NodeReady, "")
}
