package scheduler_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// supervised is a tenant's supervised pool "main", with one session and those who act on it.
type supervised struct {
	*server
	pool, id       string
	node           *simulatedNode
	guests         *simulatedGuests
	harness, admin *api.Client
}

func (s *server) supervised(t *testing.T, tenant string) supervised {
	p := supervised{server: s, pool: tenant + "/main", node: s.tenant(t, tenant)}
	p.guests, p.id = s.serveGuests(t, p.node), s.running(t, p.pool, tenant)
	p.harness, p.admin = s.as(t, "ci", api.RoleHarness, p.pool), s.as(t, tenant+"/admin", api.RoleTenantAdmin)
	supervise(t, s.Client, p.pool)
	return p
}

func TestSupervision(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	for tenant, test := range map[string]func(supervised, *testing.T){
		"execs": supervised.testExecs, "approvers": supervised.testApprovers, "stops": supervised.testStops, "streams": supervised.testStreams,
		"bounds": supervised.testBounds, "lifting": supervised.testLifting, "identities": supervised.testIdentities,
	} {
		t.Run(tenant, func(t *testing.T) { test(s.supervised(t, tenant), t) })
	}
	equal(t, "faults in the log", s.log.find(logLine{Level: "error"}), nil)
}

func (p supervised) testExecs(t *testing.T) {
	ctx := bounded(t)
	watch := get(p.admin.Approvals.WatchApprovals(ctx, &pb.WatchApprovalsRequest{}))(t)
	next := func() *pb.Approval {
		equal(t, "the watch goes on", watch.Receive(), true)
		return watch.Msg().GetApproval()
	}
	equal(t, "the first message", next(), nil)

	request := &pb.StartProcessRequest{Session: p.id, Process: "p1", Command: []string{"sh", "-c", "ls\n\x1b[2Jrm"}, Env: map[string]string{"B": `\u000a`, "A": "1"}, UnixUser: "root"}
	start := func() (*pb.StartProcessResponse, error) { return p.harness.Guest.StartProcess(ctx, request) }
	ended, asked := meanwhile(start), next()
	equal(t, "who asks", []string{asked.GetState(), asked.GetSession(), asked.GetPool(), asked.GetAskedBy()}, []string{"pending", p.id, p.pool, "execs/ci"})
	equal(t, "what is asked", asked.GetExec(), &pb.ExecRequest{Process: "p1", Command: []string{"sh", "-c", `ls\u000a\u001b[2Jrm`}, Env: []string{"A=1", `B=\\u000a`}, UnixUser: "root"})
	p.guests.want(t)
	must(t, approve(t, p.admin, asked))
	must(t, ended())
	p.guests.want(t, "sh -c ls\n\x1b[2Jrm")
	settled := next()
	equal(t, "what is kept of it", []any{settled.GetState(), settled.GetDecidedBy(), settled.GetExec()}, []any{"approved", "execs/admin", (*pb.ExecRequest)(nil)})

	// Neither the same request again nor the same approval again gets anything more.
	ended, again := meanwhile(start), next()
	must(t, approve(t, p.admin, asked))
	get(p.Approvals.Deny(ctx, &pb.DecisionRequest{Id: again.GetId(), Reason: "not now"}))(t)
	wantNotApproved(t, ended(), "is denied: not now")
	equal(t, "who denied it, to the tenant", next().GetDecidedBy(), "an operator")
	wantCode(t, approve(t, p.admin, again), connect.CodeFailedPrecondition, "already denied")
	p.guests.want(t)

	write := func(data string) (*pb.WriteStdinResponse, error) {
		return p.harness.Guest.WriteStdin(ctx, &pb.WriteStdinRequest{Session: p.id, Process: api.MainProcess, Data: []byte(data), Append: true, Close: data == ""})
	}
	ended, asked = meanwhile(func() (*pb.WriteStdinResponse, error) { return write("reboot\n") }), next()
	equal(t, "whether it is appended", asked.GetInput().GetAppend(), true)
	equal(t, "the input that is shown", asked.GetInput().GetData().GetPreview(), `reboot\u000a`)
	p.guests.want(t)
	must(t, approve(t, p.Client, asked))
	must(t, ended())
	get(write(""))(t)
	p.guests.want(t, `input "reboot\n"`, `input ""`)

	must(t, execIn(ctx, p.Client, p.running(t, "execs/other", "execs"), "elsewhere")())
	p.guests.want(t, "elsewhere")
}

func (p supervised) testApprovers(t *testing.T) {
	ended, asked := execIn(bounded(t), p.admin, p.id, "true"), p.awaitApproval(t, p.id)
	wantCode(t, approve(t, p.admin, asked), connect.CodePermissionDenied, "made request")
	wantCode(t, approve(t, p.harness, asked), connect.CodePermissionDenied, `"harness" may not`)
	equal(t, "what a harness sees of another token's requests", waitingFor(t, p.harness, p.id), nil)

	p.apply(t, tenantFleet("nosy"))
	stranger := p.as(t, "nosy/admin", api.RoleTenantAdmin)
	equal(t, "what another tenant sees", waitingFor(t, stranger, ""), nil)
	wantCode(t, approve(t, stranger, asked), connect.CodeNotFound, "no request")
	wantCode(t, failure(stranger.Approvals.Deny(t.Context(), &pb.DecisionRequest{Id: asked.GetId()})), connect.CodeNotFound, "no request")
	wantCode(t, failure(stranger.Approvals.GetApproval(t.Context(), &pb.GetApprovalRequest{Id: asked.GetId()})), connect.CodeNotFound, "no request")
	wantCode(t, failure(p.Approvals.ListApprovals(t.Context(), &pb.ListApprovalsRequest{Filter: &pb.ApprovalFilter{Pool: "approvers/mian"}})), connect.CodeNotFound, "no pool")
	p.guests.want(t)

	must(t, approve(t, p.as(t, "pager", api.RoleOnCall), asked))
	must(t, ended())
	p.guests.want(t, "true")
}

func (p supervised) testStops(t *testing.T) {
	session := stopOf(api.ScopeSession, p.id)
	for _, c := range []struct {
		why        string
		stop, undo func()
	}{
		{"the session is paused", func() { get(p.Stops.Pause(t.Context(), session))(t) }, func() { get(p.Stops.Resume(t.Context(), session))(t) }},
		{"no longer supervised", func() { unsupervise(t, p.Client, p.pool) }, func() { supervise(t, p.Client, p.pool) }},
		{"is withdrawn: the session is", func() { get(p.Stops.Revoke(t.Context(), session))(t) }, func() {}},
	} {
		ended, asked := execIn(bounded(t), p.harness, p.id, "true"), p.awaitApproval(t, p.id)
		c.stop()
		wantCode(t, approve(t, p.Client, asked), connect.CodeFailedPrecondition, "already withdrawn")
		wantNotApproved(t, ended(), c.why)
		c.undo()
	}

	id := p.running(t, p.pool, "stops")
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	for _, leave := range []func(){hangUp, func() { must(t, revokeToken(t, p.Client, "stops/ci")) }} {
		ended, asked := execIn(ctx, p.harness, id, "true"), p.awaitApproval(t, id)
		leave()
		equal(t, "the exec failed", ended() != nil, true)
		p.awaitApprovals(t, id, 0)
		wantCode(t, approve(t, p.Client, asked), connect.CodeFailedPrecondition, "already withdrawn")
		ctx = bounded(t)
	}
	p.guests.want(t)
}

func (p supervised) testStreams(t *testing.T) {
	forward := func() (func() error, error) {
		stream := get(p.harness.Guest.Forward(bounded(t)))(t)
		_ = stream.Send(&pb.ForwardRequest{Session: p.id, Port: 80}) // Receive says why.
		return func() error { return failure(stream.Receive()) }, failure(stream.Receive())
	}
	wantRefusal(t, failure(forward()), api.RefusalSupervised)
	upload := get(p.harness.Guest.Upload(bounded(t)))(t)
	_ = upload.Send(&pb.UploadRequest{Session: p.id, Path: "/bin"})
	wantRefusal(t, failure(upload.CloseAndReceive()), api.RefusalSupervised)

	unsupervise(t, p.Client, p.pool)
	ended := get(forward())(t)
	supervise(t, p.Client, p.pool)
	wantRefusal(t, ended(), api.RefusalSupervised)
}

func (p supervised) testBounds(t *testing.T) {
	wantCode(t, execIn(bounded(t), p.harness, p.id, strings.Repeat("\n", 30<<10))(), connect.CodeInvalidArgument, "more than 128 KiB")
	for range 8 {
		execIn(t.Context(), p.harness, p.id, "true")
	}
	all := p.awaitApprovals(t, p.id, 8)
	wantRefusal(t, execIn(bounded(t), p.harness, p.id, "true")(), api.RefusalQueueFull)

	var paged []*pb.Approval
	for request := (&pb.ListApprovalsRequest{PageSize: 3}); ; {
		page := get(p.harness.Approvals.ListApprovals(t.Context(), request))(t)
		if paged, request.PageToken = append(paged, page.GetApprovals()...), page.GetNextPageToken(); request.PageToken == "" {
			break
		}
	}
	equal(t, "the pages", paged, all)
}

func (p supervised) testLifting(t *testing.T) {
	ctx, pool := t.Context(), stopOf(api.ScopePool, p.pool)
	wantCode(t, failure(p.harness.Approvals.Unsupervise(ctx, pool)), connect.CodePermissionDenied, "may not")
	wantCode(t, failure(p.Approvals.Supervise(ctx, stopOf(api.ScopeTenant, "lifting"))), connect.CodeInvalidArgument, "only a pool")
	wantCode(t, failure(p.Approvals.Unsupervise(ctx, &pb.StopRequest{Scope: pool.Scope, DryRun: true})), connect.CodeInvalidArgument, "nothing was changed")
	equal(t, "the supervisions that a resume names", len(get(p.Stops.Resume(ctx, pool))(t).GetSupervisions()), 1)
	session := p.session(t, p.id)
	equal(t, "the session", []any{session.GetState(), len(session.GetHolds()), len(session.GetSupervisions())}, []any{"running", 0, 1})

	supervise(t, p.admin, p.pool)
	equal(t, "who supervises, to the tenant", supervisors(t, p.harness, p.pool), []string{"an operator", "lifting/admin"})
	equal(t, "what the admin could not lift", len(unsupervise(t, p.admin, p.pool).GetSupervisions()), 1)

	reads := tenantFleet("lifting")
	reads.Destinations[0].Tools[0].Read = true
	wantCode(t, failure(p.admin.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: reads})), connect.CodePermissionDenied, "such as tickets/read, while an operator supervises")
	p.apply(t, reads)
	wider := proto.CloneOf(reads)
	wider.Destinations[0].Tools[0].Path = "/**"
	wantCode(t, failure(p.admin.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: wider})), connect.CodePermissionDenied, "change a read")
	reads.Pools[0].Vcpus = 2
	get(p.admin.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: reads}))(t)

	get(p.Sessions.StopSession(ctx, &pb.StopSessionRequest{Id: p.id}))(t)
	must(t, p.node.exit(ctx, p.id, 0))
	get(p.admin.Fleet.DeletePool(ctx, &pb.DeletePoolRequest{Pool: p.pool}))(t)
	p.apply(t, reads)
	equal(t, "who supervises a pool that was made anew", supervisors(t, p.Client, p.pool), []string{"operator"})
	equal(t, "what the operator lifted", len(unsupervise(t, p.Client, p.pool).GetLifted()), 1)
	equal(t, "who supervises it then", supervisors(t, p.Client, p.pool), nil)
}

func (p supervised) testIdentities(t *testing.T) {
	at := target{session: p.id, destination: "tickets"}
	jwt, x509 := at.request(t, "IssueJWTSVID").(*pb.IssueJWTSVIDRequest), at.request(t, "IssueX509SVID").(*pb.IssueX509SVIDRequest)
	wantRefusal(t, failure(p.admin.Identity.IssueJWTSVID(t.Context(), jwt)), api.RefusalSupervised)
	wantRefusal(t, failure(p.admin.Identity.IssueX509SVID(t.Context(), x509)), api.RefusalSupervised)
	wantRefusal(t, failure(p.node.identity.IssueJWTSVID(t.Context(), jwt)), api.RefusalSupervised)
	get(p.node.identity.IssueX509SVID(t.Context(), x509))(t)

	inGuest := tenantFleet("identities")
	inGuest.Pools[0].WorkloadApi = true
	p.apply(t, inGuest)
	for _, c := range []struct {
		change  func(*testing.T, *api.Client, string) *pb.Receipt
		inGuest bool
	}{{unsupervise, true}, {supervise, false}} {
		equal(t, "the parties", partiesOf(c.change(t, p.Client, p.pool)), map[string]bool{"node identities": true})
		p.node.mu.Lock()
		equal(t, "the guest may fetch its SVIDs", p.node.sessions[p.id].GetWorkloadApi(), c.inGuest)
		p.node.mu.Unlock()
	}
}

func TestNomadsExecsWaitForApprovalToo(t *testing.T) {
	t.Parallel()
	n := simulateNomad(t)
	s := startServer(t, scheduler.Config{Nomad: n.config})
	s.nomadTenant(t, "acme")
	node := s.readyNode(t, nodeSpec{name: "one", tenancy: "acme"})
	guests, d := s.serveGuests(t, node), driverOn(t, node, s.addr)
	supervise(t, s.Client, "acme/main")
	id := get(d.admit(n.place(t, "acme-jobs", "job", "one", "acme/main")))(t).GetId()
	s.awaitSession(t, id, api.SessionRunning)

	ctx, request := bounded(t), &pb.StartProcessRequest{Session: id, Command: []string{"true"}}
	ended := meanwhile(func() (*pb.StartProcessResponse, error) {
		return bulkheadv1connect.NewGuestServiceClient(d.link, transport.BaseURL).StartProcess(ctx, request)
	})
	asked := s.awaitApproval(t, id)
	equal(t, "who asks", asked.GetAskedBy(), "one")
	guests.want(t)
	decision := &pb.DecisionRequest{Id: asked.GetId()}
	wantCode(t, failure(bulkheadv1connect.NewApprovalServiceClient(d.link, transport.BaseURL).Approve(ctx, decision)), connect.CodePermissionDenied, "may not")
	must(t, approve(t, s.Client, asked))
	must(t, ended())
	guests.want(t, "true")
}

// A field that is added to an exec must be shown to its approver too.
func TestAnApproverHasAFieldForEachOfAnExecs(t *testing.T) {
	sent, shown := (&pb.StartProcessRequest{}).ProtoReflect().Descriptor().Fields(), (&pb.ExecRequest{}).ProtoReflect().Descriptor().Fields()
	for i := range sent.Len() {
		if name := sent.Get(i).Name(); name != "session" && shown.ByName(name) == nil {
			t.Errorf("ExecRequest has no %s; add it, and set it in the relay", name)
		}
	}
}

func TestSupervisionOutlastsARestartAndARecoveryAndRequestsExpire(t *testing.T) {
	t.Parallel()
	p := startServer(t, scheduler.Config{ApprovalTimeout: time.Millisecond}).supervised(t, "acme")
	p.stop()
	p.run(t)
	wantNotApproved(t, execIn(bounded(t), p.harness, p.id, "true")(), "is expired: nobody decided within 1ms")
	p.guests.want(t)

	p.recoverInPlace(t)
	get(p.Stops.Resume(t.Context(), noWait(stopOf(api.ScopePool, p.pool))))(t)
	equal(t, "who supervises", supervisors(t, p.Client, p.pool), []string{"operator"})
}

func TestFollowersAndGatewaysAskTheLeaderAndAFailoverApprovesNothing(t *testing.T) {
	t.Parallel()
	all, o := startServers(t, 3, scheduler.Config{}), newOrigin(t)
	leader := all.leader(t)
	follower, heir := all.without(leader)[0], all.without(leader)[1]
	follower.readyGateway(t, "one")
	node := follower.egressTenant(t, "acme", o)
	guests, g := follower.serveGuests(t, node), follower.working(t, node, o)
	token := follower.newToken(t, "ci", api.RoleHarness, "acme/main")
	once := func(s *server) *api.Client {
		client := get(api.NewClient(api.Config{Addrs: []string{s.addr}, Token: token, RootCAs: s.roots(), RetryFor: -1}))(t)
		t.Cleanup(client.Close)
		return client
	}
	call := func(path string) func() error {
		return meanwhile(func() (string, error) { return g.fetch(t, path) })
	}

	// No waiting: once the gateway has confirmed, it has cut what was open and asks about what is new.
	open := g.stream(t)
	equal(t, "the parties", partiesOf(supervise(t, heir.Client, "acme/main")), map[string]bool{"gateway one": true})
	open.wantCut(t)
	ended, asked := call("/approved"), heir.awaitApproval(t, g.id)
	equal(t, "what is asked", []string{asked.GetCall().GetTool(), asked.GetCall().GetPath(), asked.GetAskedBy()}, []string{"read", "/approved", ""})
	equal(t, "the last that the origin saw", o.last.Load().URL.Path, "/stream")
	must(t, approve(t, heir.Client, asked))
	must(t, ended())
	ended = execIn(bounded(t), once(follower), g.id, "approved")
	must(t, approve(t, heir.Client, heir.awaitApproval(t, g.id)))
	must(t, ended())

	ends := []func() error{execIn(bounded(t), once(follower), g.id, "lost"), execIn(bounded(t), once(leader), g.id, "lost"), call("/lost")}
	waiting := heir.awaitApprovals(t, g.id, len(ends))
	get(leader.Servers.TransferLeadership(t.Context(), &pb.TransferLeadershipRequest{Name: heir.config.Name}))(t)
	for i, ended := range ends {
		wantText(t, ended(), "try again")
		wantCode(t, approve(t, heir.Client, waiting[i]), connect.CodeNotFound, "a change of leader")
	}
	guests.want(t, "approved")
	equal(t, "the last that the origin saw", o.last.Load().URL.Path, "/approved")

	ended = execIn(bounded(t), once(leader), g.id, "afterwards")
	must(t, approve(t, heir.Client, heir.awaitApproval(t, g.id)))
	must(t, ended())
	equal(t, "the way off is confirmed", unsupervise(t, heir.Client, "acme/main").GetConfirmed(), true)
	must(t, call("/free")())
}
