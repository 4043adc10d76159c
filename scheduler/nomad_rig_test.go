package scheduler_test

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	nomad "github.com/hashicorp/nomad/api"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// nomadKeys are made once, because RSA is slow: the first is Nomad's, and the second is not yet.
var nomadKeys = sync.OnceValue(func() []jose.JSONWebKey {
	keys := make([]jose.JSONWebKey, 2)
	for i := range keys {
		key, _ := rsa.GenerateKey(rand.Reader, 2048) // It fails only for a size that is too small.
		keys[i] = jose.JSONWebKey{Key: key, KeyID: fmt.Sprint("key-", i)}
	}
	return keys
})

// simulatedNomad answers as Nomad does in TestRealNomad, and also as a real one cannot be made to.
type simulatedNomad struct {
	config scheduler.Nomad

	mu     sync.Mutex
	keys   []jose.JSONWebKey
	allocs map[string]*nomad.Allocation
	jobs   map[string]*nomad.Job
	nodes  map[string]*nomad.NodeListStub
	// fault, if set, answers in place of all this.
	fault http.HandlerFunc
	calls map[string]int
}

func simulateNomad(t *testing.T) *simulatedNomad {
	n := &simulatedNomad{
		keys: []jose.JSONWebKey{nomadKeys()[0].Public()}, calls: map[string]int{},
		allocs: map[string]*nomad.Allocation{}, jobs: map[string]*nomad.Job{}, nodes: map[string]*nomad.NodeListStub{},
	}
	mux := http.NewServeMux()
	route := func(pattern, missing string, answer func(*http.Request) (any, bool)) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			n.mu.Lock()
			n.calls[pattern]++
			if fault := n.fault; fault != nil {
				n.mu.Unlock()
				fault(w, r)
				return
			}
			defer n.mu.Unlock()
			maps.Copy(w.Header(), http.Header{"X-Nomad-Index": {"1"}, "X-Nomad-Lastcontact": {"0"}, "X-Nomad-Knownleader": {"true"}})
			if body, found := answer(r); found {
				_ = json.NewEncoder(w).Encode(body) // The server has hung up if this fails.
			} else {
				http.Error(w, missing+" not found", http.StatusNotFound)
			}
		})
	}
	route("GET /.well-known/jwks.json", "", func(*http.Request) (any, bool) { return jose.JSONWebKeySet{Keys: n.keys}, true })
	route("GET /v1/nodes", "", func(*http.Request) (any, bool) { return slices.Collect(maps.Values(n.nodes)), true })
	route("GET /v1/node/{id}", "node", func(r *http.Request) (any, bool) { return lookUp(n.nodes, r) })
	route("GET /v1/allocation/{id}", "alloc", func(r *http.Request) (any, bool) { return lookUp(n.allocs, r) })
	route("GET /v1/job/{id}", "job", func(r *http.Request) (any, bool) { return lookUp(n.jobs, r) })
	route("GET /v1/allocations", "", func(*http.Request) (any, bool) {
		return slices.DeleteFunc(slices.Collect(maps.Values(n.allocs)), func(a *nomad.Allocation) bool { return a.ClientStatus == "lost" }), true
	})
	route("DELETE /v1/job/{id}", "job", func(r *http.Request) (any, bool) {
		n.jobs[r.PathValue("id")].Stop = new(true)
		return struct{}{}, true
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	n.config = scheduler.Nomad{Addr: server.URL, TokenFile: filepath.Join(t.TempDir(), "token"), Poll: 50 * time.Millisecond}
	must(t, os.WriteFile(n.config.TokenFile, []byte("secret\n"), 0o600))
	return n
}

func lookUp[T any](objects map[string]T, r *http.Request) (any, bool) {
	object, found := objects[r.PathValue("id")]
	return object, found
}

func (n *simulatedNomad) change(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
}

// awaitCalls returns once a route has been called so many more times.
func (n *simulatedNomad) awaitCalls(t *testing.T, pattern string, more int) {
	t.Helper()
	count := func() (calls int) {
		n.change(func() { calls = n.calls[pattern] })
		return calls
	}
	want := count() + more
	testkit.Eventually(t, func() error { return check(count() >= want, "%s was not called", pattern) })
}

func (n *simulatedNomad) stopped(job string) (stopped bool) {
	n.change(func() { stopped = *n.jobs[job].Stop })
	return stopped
}

func nomadClient(id, node string) *nomad.NodeListStub {
	return &nomad.NodeListStub{ID: id, Status: "ready", Drivers: map[string]*nomad.DriverInfo{"bulkhead": {Attributes: map[string]string{"driver.bulkhead.node": node}}}}
}

// place submits a job of one task, anew if it exists, and returns what the driver on a node would ask for it.
func (n *simulatedNomad) place(t *testing.T, namespace, job, node, pool string) *wire.AdmitTaskRequest {
	id, client := rand.Text(), "client-of-"+node
	n.change(func() {
		n.jobs[job] = &nomad.Job{ID: &job, Stop: new(false), JobModifyIndex: new(uint64(len(n.allocs) + 1)), TaskGroups: []*nomad.TaskGroup{{
			Name: new("group"), Tasks: []*nomad.Task{{Name: "task", Driver: "bulkhead", Config: map[string]any{"pool": pool}}},
		}}}
		n.allocs[id] = &nomad.Allocation{
			ID: id, Namespace: namespace, JobID: job, Job: n.jobs[job], TaskGroup: "group", NodeID: client, DesiredStatus: "run", ClientStatus: "pending",
		}
		if n.nodes[client] == nil {
			n.nodes[client] = nomadClient(client, node)
		}
	})
	return &wire.AdmitTaskRequest{
		TaskId: id + "/task/1", AllocId: id, TaskName: "task", NomadNodeId: client, Spec: &pb.SessionSpec{Pool: pool},
		Identity: signIdentity(t, jose.RS256, nomadKeys()[0], identityClaims(namespace, id)),
	}
}

func identityClaims(namespace, alloc string) map[string]any {
	return map[string]any{"aud": "bulkhead", "exp": time.Now().Add(time.Hour).Unix(), "nomad_namespace": namespace, "nomad_allocation_id": alloc, "nomad_task": "task"}
}

func signIdentity(t *testing.T, algorithm jose.SignatureAlgorithm, key jose.JSONWebKey, claims map[string]any) string {
	signer := get(jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: key}, nil))(t)
	return get(jwt.Signed(signer).Claims(claims).Serialize())(t)
}

// nomadTenant adds a tenantFleet, whose Nomad namespace is its name with "-jobs".
func (s *server) nomadTenant(t *testing.T, name string) {
	t.Helper()
	fleet := tenantFleet(name)
	fleet.Tenants[0].NomadNamespaces = []string{name + "-jobs"}
	s.apply(t, fleet)
}

// driver is Nomad's task driver on a simulated node: its certificate, and nothing more.
type driver struct {
	link *transport.Client
	t    *testing.T
}

func driverOn(t *testing.T, node *simulatedNode, addrs ...string) driver {
	link := transport.NewClient(addrs, node.tls)
	t.Cleanup(link.Close)
	return driver{link, t}
}

func (d driver) admit(request *wire.AdmitTaskRequest) (*pb.Session, error) {
	response, err := wireconnect.NewNomadServiceClient(d.link, transport.BaseURL).AdmitTask(d.t.Context(), request)
	return response.GetSession(), err
}

func namedJobs(receipt *pb.Receipt) (jobs []string) {
	for _, job := range receipt.GetNomadJobs() {
		jobs = append(jobs, job.GetNamespace()+" "+job.GetId())
	}
	return jobs
}
