package scheduler_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/go-jose/go-jose/v4"
	nomad "github.com/hashicorp/nomad/api"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestOnlyNomadsWordDecidesWhoseATaskIs(t *testing.T) {
	t.Parallel()
	n := simulateNomad(t)
	s := startServer(t, scheduler.Config{Nomad: n.config})
	s.nomadTenant(t, "acme")
	s.nomadTenant(t, "globex")
	d := driverOn(t, s.readyNode(t, nodeSpec{name: "one", tenancy: "shared"}), s.addr)

	type change func(*wire.AdmitTaskRequest, *nomad.Allocation)
	signed := func(algorithm jose.SignatureAlgorithm, key jose.JSONWebKey, claim string, value any) change {
		return func(r *wire.AdmitTaskRequest, _ *nomad.Allocation) {
			claims := identityClaims("acme-jobs", r.AllocId)
			claims[claim] = value
			r.Identity = signIdentity(t, algorithm, key, claims)
		}
	}
	claiming := func(claim string, value any) change { return signed(jose.RS256, nomadKeys()[0], claim, value) }
	asking := func(spec *pb.SessionSpec) change {
		return func(r *wire.AdmitTaskRequest, _ *nomad.Allocation) { proto.Merge(r.Spec, spec) }
	}
	for name, c := range map[string]struct {
		change change
		says   string
	}{
		"no identity":          {func(r *wire.AdmitTaskRequest, _ *nomad.Allocation) { r.Identity = "" }, "no workload identity"},
		"a shared secret":      {signed(jose.HS256, jose.JSONWebKey{Key: make([]byte, 32), KeyID: "key-0"}, "jti", ""), "RS256"},
		"an unknown key":       {signed(jose.RS256, nomadKeys()[1], "jti", ""), "is not signed by"},
		"a known key's id":     {signed(jose.RS256, jose.JSONWebKey{Key: nomadKeys()[1].Key, KeyID: "key-0"}, "jti", ""), "is not signed by"},
		"another audience":     {claiming("aud", "nomadproject.io"), "another audience"},
		"no expiry":            {claiming("exp", nil), "never expires"},
		"expired":              {claiming("exp", time.Now().Add(-time.Hour).Unix()), "has expired"},
		"another allocation's": {claiming("nomad_allocation_id", "other"), "another task's"},
		"another task's":       {claiming("nomad_task", "other"), "another task's"},
		"another namespace's":  {claiming("nomad_namespace", "globex-jobs"), "has no task"},
		"another pool":         {asking(&pb.SessionSpec{Pool: "acme/other"}), "pool is not what"},
		"another user":         {asking(&pb.SessionSpec{User: "ana"}), "user is not what"},
		"another group":        {asking(&pb.SessionSpec{Group: "g"}), "group is not what"},
		"another ticket":       {asking(&pb.SessionSpec{Params: map[string]string{"ticket": "7"}}), "params is not what"},
		"forgotten by Nomad":   {func(r *wire.AdmitTaskRequest, _ *nomad.Allocation) { delete(n.allocs, r.AllocId) }, "has no allocation"},
		"told to stop":         {func(_ *wire.AdmitTaskRequest, a *nomad.Allocation) { a.DesiredStatus = "stop" }, "has been stopped"},
		"ended":                {func(_ *wire.AdmitTaskRequest, a *nomad.Allocation) { a.ClientStatus = "failed" }, "has ended"},
		"another driver's":     {func(_ *wire.AdmitTaskRequest, a *nomad.Allocation) { a.Job.TaskGroups[0].Tasks[0].Driver = "exec" }, "has no task"},
	} {
		request := n.place(t, "acme-jobs", "job", "one", "acme/main")
		n.change(func() { c.change(request, n.allocs[request.AllocId]) })
		t.Run(name, func(t *testing.T) { wantCode(t, failure(d.admit(request)), connect.CodePermissionDenied, c.says) })
	}
	wantCode(t, failure(d.admit(n.place(t, "acme-jobs", "job", "two", "acme/main"))), connect.CodePermissionDenied, "does not have allocation")
	wantCode(t, failure(d.admit(n.place(t, "default", "job", "one", "acme/main"))), connect.CodePermissionDenied, "belongs to no tenant")
	wantCode(t, failure(d.admit(n.place(t, "acme-jobs", "job", "one", "acme/none"))), connect.CodeInvalidArgument, "there is no pool")
	for _, pool := range []string{"globex/main", "globex/none"} {
		request := n.place(t, "acme-jobs", "job", "one", pool)
		request.Spec.Env, request.Spec.Nomad = map[string]string{"NOMAD_NAMESPACE": "globex-jobs"}, &pb.NomadTask{Namespace: "globex-jobs"}
		wantCode(t, failure(d.admit(request)), connect.CodePermissionDenied, "run as tenant acme")
	}
	secretive := n.place(t, "acme-jobs", "job", "one", "acme/main")
	n.change(func() { n.jobs["job"].TaskGroups[0].Tasks[0].Secrets = []*nomad.Secret{{Name: "db"}} })
	wantCode(t, failure(d.admit(secretive)), connect.CodeInvalidArgument, `the task has the secret block "db"`)
	forged := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "acme/main", Nomad: &pb.NomadTask{}}}}
	wantCode(t, failure(s.Sessions.CreateSessions(t.Context(), forged)), connect.CodeInvalidArgument, "leave out nomad")
	equal(t, "the sessions after all that", s.list(t, nil), nil)

	t.Run("a key counts as soon as Nomad has it, and a node sets only what a job may", func(t *testing.T) {
		request := n.place(t, "acme-jobs", "job", "one", "acme/main")
		n.change(func() { n.keys = append(n.keys, nomadKeys()[1].Public()) })
		signed(jose.RS256, nomadKeys()[1], "jti", "")(request, nil)
		request.Spec.Node, request.Spec.Drill, request.Spec.Labels = "two", true, map[string]string{"team": "audit"}
		session := get(d.admit(request))(t)
		equal(t, "its node and marks", []any{session.Node, session.Drill, session.Nomad.Namespace, session.Nomad.Job}, []any{"one", false, "acme-jobs", "job"})
		equal(t, "its labels", len(session.Labels), 0)
		for _, kept := range [][]byte{s.log.contents(), s.file(t, "raft.db")} {
			equal(t, "the identity is kept", bytes.Contains(kept, []byte(request.Identity)), false)
		}
	})

	t.Run("only an operator maps a namespace, and to one tenant", func(t *testing.T) {
		admin := s.client(t, s.newToken(t, "acme/admin", api.RoleTenantAdmin), s.addr)
		mapping := func(namespaces ...string) *pb.ApplyRequest {
			return &pb.ApplyRequest{Fleet: &pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme", NomadNamespaces: namespaces}}}}
		}
		wantCode(t, failure(admin.Fleet.Apply(t.Context(), mapping("acme-jobs", "default"))), connect.CodePermissionDenied, "only an operator")
		for _, harmless := range []*pb.ApplyRequest{mapping("acme-jobs"), mapping()} {
			equal(t, "an admin's changes", get(admin.Fleet.Apply(t.Context(), harmless))(t).GetChanges(), nil)
		}
		wantText(t, failure(s.Fleet.Apply(t.Context(), mapping("globex-jobs"))), `tenant acme: nomad_namespaces: tenant "globex" has namespace "globex-jobs" too`)
		wantText(t, failure(s.Fleet.Apply(t.Context(), mapping("acme-*"))), "is no Nomad namespace")
		wantText(t, failure(s.Fleet.Apply(t.Context(), mapping("a", "a"))), "listed twice")
	})
}

func TestATaskIsPlacedByTheSameRulesOrNotAtAll(t *testing.T) {
	t.Parallel()
	n := simulateNomad(t)
	s := startServer(t, scheduler.Config{Nomad: n.config})
	s.nomadTenant(t, "acme")
	s.nomadTenant(t, "globex")
	d := driverOn(t, s.readyNode(t, nodeSpec{name: "one", tenancy: "acme"}), s.addr)
	wantCode(t, failure(d.admit(n.place(t, "globex-jobs", "job", "one", "globex/main"))), connect.CodeFailedPrecondition, "belongs to another tenant")

	pause := stopOf(api.ScopeFleet, "")
	pause.Reason = "globex leaks"
	get(s.Stops.Pause(t.Context(), pause))(t)
	err := failure(d.admit(n.place(t, "acme-jobs", "job", "one", "acme/main")))
	wantCode(t, err, connect.CodeFailedPrecondition, "paused by an operator")
	equal(t, "the job's author learns the reason", strings.Contains(fmt.Sprint(err, api.RefusalOf(err)), "globex"), false)
	get(s.Stops.Resume(t.Context(), pause))(t)

	// Six tasks, each asked for twice, race for the three cores that a native session leaves.
	owners := map[uint32]string{s.session(t, s.running(t, "acme/main", "one")).GetCpus()[0]: "the native one"}
	var admitted *wire.AdmitTaskRequest
	var race sync.WaitGroup
	var mu sync.Mutex
	for i := range 6 {
		request := n.place(t, "acme-jobs", fmt.Sprint("job", i), "one", "acme/main")
		for range 2 {
			race.Go(func() {
				session, err := d.admit(request)
				if err != nil {
					wantCode(t, err, connect.CodeResourceExhausted, "on node one: too few cores are free")
					return
				}
				mu.Lock()
				defer mu.Unlock()
				if owner, taken := owners[session.Cpus[0]]; taken && owner != session.Id {
					t.Errorf("sessions %s and %s share a core", owner, session.Id)
				}
				owners[session.Cpus[0]], admitted = session.Id, request
			})
		}
	}
	race.Wait()
	equal(t, "cores taken, and sessions", []int{len(owners), len(s.list(t, nil))}, []int{4, 4})

	first := get(d.admit(admitted))(t)
	admitted.TaskId += rand.Text()
	equal(t, "the cores of a task's next run", get(d.admit(admitted))(t).GetCpus(), first.GetCpus())
	equal(t, "what became of its last", s.session(t, first.Id).GetReason(), "stopped by Nomad, which has restarted its task")
}

func TestAnAdmissionOutlastsAFailoverAndNomad(t *testing.T) {
	t.Parallel()
	n := simulateNomad(t)
	all := startServers(t, 3, scheduler.Config{Nomad: n.config})
	leader := all.leader(t)
	follower := all.without(leader)[0]
	follower.nomadTenant(t, "acme")
	d := driverOn(t, follower.readyNode(t, nodeSpec{name: "one", tenancy: "acme"}), follower.addr)
	request, late := n.place(t, "acme-jobs", "job", "one", "acme/main"), n.place(t, "acme-jobs", "late", "one", "acme/main")
	first := get(d.admit(request))(t)

	n.change(func() {
		n.fault = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) }
	})
	leader.stop()
	all.without(leader).leader(t)
	request.Identity = ""
	equal(t, "the repeat's session", get(d.admit(request))(t).GetId(), first.GetId())
	wantCode(t, failure(d.admit(late)), connect.CodeFailedPrecondition, "Nomad answered with status 500")
	equal(t, "the sessions", follower.list(t, nil), []string{first.GetId()})
}

func TestADriverReachesOnlyItsOwnTasks(t *testing.T) {
	t.Parallel()
	n := simulateNomad(t)
	s, ctx := startServer(t, scheduler.Config{Nomad: n.config}), t.Context()
	s.nomadTenant(t, "acme")
	one, two := s.readyNode(t, nodeSpec{name: "one", tenancy: "acme"}), s.readyNode(t, nodeSpec{name: "two", tenancy: "acme"})
	d, theirRequest := driverOn(t, one, s.addr), n.place(t, "acme-jobs", "theirs", "two", "acme/main")
	own := get(d.admit(n.place(t, "acme-jobs", "own", "one", "acme/main")))(t).GetId()
	theirs, native := get(driverOn(t, two, s.addr).admit(theirRequest))(t).GetId(), s.running(t, "acme/main", "one")
	wantCode(t, failure(d.admit(theirRequest)), connect.CodePermissionDenied, "does not have allocation")

	sessions := bulkheadv1connect.NewSessionServiceClient(d.link, transport.BaseURL)
	for _, filter := range []*pb.SessionFilter{nil, {Ids: []string{own, theirs, native}}} {
		watch := get(sessions.WatchSessions(ctx, &pb.WatchSessionsRequest{Filter: filter}))(t)
		equal(t, "a first message", watch.Receive(), true)
		equal(t, "what it may watch", idsOf(watch.Msg().GetSessions()), []string{own})
	}
	nodes := bulkheadv1connect.NewNodeServiceClient(d.link, transport.BaseURL)
	equal(t, "its node's free cores", get(nodes.GetNode(ctx, &pb.GetNodeRequest{Name: "one"}))(t).GetFreeCores(), 2)
	for _, name := range []string{"two", "none"} {
		wantCode(t, failure(nodes.GetNode(ctx, &pb.GetNodeRequest{Name: name})), connect.CodePermissionDenied, "only about itself")
	}

	// Its own has ended, so that a call which is let through is refused for that, and dials no guest.
	get(sessions.StopSession(ctx, &pb.StopSessionRequest{Id: own}))(t)
	equal(t, "why its own ended", s.awaitSession(t, own, api.SessionExited).GetReason(), "stopped by Nomad")
	conn := s.dialGRPC(t, one.tls)
	for _, method := range driverMethods {
		procedure := "/" + bulkheadv1connect.GuestServiceName + "/" + method
		if method == "WatchSessions" {
			continue
		} else if strings.HasSuffix(method, "Session") {
			procedure = "/" + bulkheadv1connect.SessionServiceName + "/" + method
		}
		for _, id := range []string{own, theirs, native} {
			code := status.Code(callGRPC(ctx, conn, "", procedure, &pb.GetSessionRequest{Id: id}, &emptypb.Empty{}))
			if hidden := code == codes.NotFound; hidden == (id == own) || code == codes.PermissionDenied {
				t.Errorf("%s of %s, where its own is %s: got %v", method, id, own, code)
			}
		}
	}
	s.awaitSession(t, theirs, api.SessionRunning)
	s.awaitSession(t, native, api.SessionRunning)

	// The next node of its name inherits nothing.
	must(t, one.exit(ctx, native, 0))
	one.stop()
	get(s.Nodes.RemoveNode(ctx, &pb.RemoveNodeRequest{Name: "one"}))(t)
	heir := driverOn(t, s.readyNode(t, nodeSpec{name: "one", tenancy: "shared"}), s.addr)
	err := failure(bulkheadv1connect.NewSessionServiceClient(heir.link, transport.BaseURL).GetSession(ctx, &pb.GetSessionRequest{Id: own}))
	wantCode(t, err, connect.CodeNotFound, "there is no session")
}
