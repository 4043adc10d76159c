package scheduler_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestSessions(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	t.Run("a session keeps its core until its node confirms the end", s.testLifecycle)
	t.Run("a harness stops no session that another has paused", s.testStopUnderAHold)
	t.Run("a batch is created whole or not at all", s.testBatch)
	t.Run("an idempotency key stands for one request", s.testIdempotency)
	t.Run("lists are filtered and paged", s.testList)
	t.Run("a watch sends a snapshot and then changes", s.testWatch)
	t.Run("a large snapshot is caught up only at its end", s.testLargeWatch)
}

func (s *server) testLifecycle(t *testing.T) {
	s.apply(t, tenantFleet("life"))
	node := s.readyNode(t, nodeSpec{name: "life", tenancy: "life", cores: 1})
	first := s.session(t, s.running(t, "life/main", ""))
	equal(t, "where it runs", []any{first.GetNode(), first.GetCpus(), first.GetIsolation()}, []any{"life", []uint32{0}, "kvm"})
	second := s.create(t, &pb.SessionSpec{Pool: "life/main"})[0]

	node.stop()
	stopping := get(s.Sessions.StopSession(t.Context(), &pb.StopSessionRequest{Id: first.GetId()}))(t)
	equal(t, "state", stopping.GetState(), api.SessionStopping)
	equal(t, "nodes without a free core", s.obstacles(t, second)["cores"], 1)
	node.start(t)
	equal(t, "reason", s.awaitSession(t, first.GetId(), api.SessionExited).GetReason(), "stopped by an operator")
	s.awaitSession(t, second, api.SessionRunning)

	must(t, s.registered(t, nodeSpec{name: "bystander", tenancy: "nobody"}).exit(t.Context(), second, 9))
	equal(t, "state after another node's report", s.session(t, second).GetState(), api.SessionRunning)
	must(t, node.exit(t.Context(), second, 3))
	equal(t, "exit code", s.session(t, second).ExitCode, new(int32(3)))
}

func (s *server) testStopUnderAHold(t *testing.T) {
	s.apply(t, tenantFleet("kept"))
	node := s.readyNode(t, nodeSpec{name: "kept", tenancy: "kept", cores: 1})
	harness := s.as(t, "kept-ci", api.RoleHarness, "kept/main")
	running := &pb.StopSessionRequest{Id: s.running(t, "kept/main", "")}
	waiting := &pb.StopSessionRequest{Id: s.create(t, &pb.SessionSpec{Pool: "kept/main"})[0]}
	get(harness.Stops.Pause(t.Context(), stopOf(api.ScopeSession, running.GetId())))(t)
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "kept/main")))(t)

	wantRefusal(t, failure(harness.Sessions.StopSession(t.Context(), running)), api.RefusalHeld)
	equal(t, "state", s.session(t, running.GetId()).GetState(), api.SessionPaused)
	equal(t, "state of one that had no VM", get(harness.Sessions.StopSession(t.Context(), waiting))(t).GetState(), api.SessionExited)

	get(s.Stops.Resume(t.Context(), stopOf(api.ScopePool, "kept/main")))(t)
	node.stop()
	get(node.sync.Renew(t.Context(), &wire.RenewRequest{LocalHolds: []*pb.Hold{{Id: "l-1"}}}))(t)
	wantCode(t, failure(harness.Sessions.StopSession(t.Context(), running)), connect.CodeFailedPrecondition, "of kind local")

	get(node.sync.Renew(t.Context(), &wire.RenewRequest{}))(t)
	get(harness.Sessions.StopSession(t.Context(), running))(t)
	node.start(t)
	s.awaitSession(t, running.GetId(), api.SessionExited)
}

func (s *server) testBatch(t *testing.T) {
	s.apply(t, tenantFleet("batch"))
	const pool = "batch/main"
	create := func(specs ...*pb.SessionSpec) (*pb.CreateSessionsResponse, error) {
		return s.Sessions.CreateSessions(t.Context(), &pb.CreateSessionsRequest{Sessions: specs})
	}
	for text, bad := range map[string]*pb.SessionSpec{
		"NUL":             {Pool: pool, Command: []string{"a\x00"}},
		"absolute":        {Pool: pool, Files: []*pb.File{{Path: "/work/../etc"}}},
		"twice":           {Pool: pool, Files: []*pb.File{{Path: "/a"}, {Path: "/a"}}},
		"permission bits": {Pool: pool, Files: []*pb.File{{Path: "/a", Mode: 644}}},
		"session cp":      {Pool: pool, Files: []*pb.File{{Path: "/a", Content: make([]byte, 1<<20)}}},
		"label name":      {Pool: pool, Labels: map[string]string{"a b": ""}},
		"one line":        {Pool: pool, User: "ana\nroot"},
		"session 2 of 2":  {Pool: pool, Group: strings.Repeat("g", 257)},
		"rows":            {Pool: pool, Terminal: &pb.TerminalSize{Rows: 1 << 16}},
	} {
		wantCode(t, failure(create(&pb.SessionSpec{Pool: pool}, bad)), connect.CodeInvalidArgument, text)
	}
	wantCode(t, failure(create()), connect.CodeInvalidArgument, "from 1 to")
	wantCode(t, failure(create(&pb.SessionSpec{Pool: pool}, &pb.SessionSpec{Pool: "batch/absent"})), connect.CodeNotFound, "no pool")
	wantCode(t, failure(create(&pb.SessionSpec{Pool: pool, Node: "absent"})), connect.CodeNotFound, "no node")
	equal(t, "sessions after refusals", s.list(t, &pb.SessionFilter{Tenant: "batch"}), nil)

	created := get(create(&pb.SessionSpec{Pool: pool, User: "ana"}, &pb.SessionSpec{Pool: pool, User: "bo"}))(t).GetSessions()
	equal(t, "order", []string{created[0].GetUser(), created[1].GetUser()}, []string{"ana", "bo"})
	equal(t, "sessions", s.list(t, &pb.SessionFilter{Tenant: "batch"}), idsOf(created))
}

func (s *server) testIdempotency(t *testing.T) {
	s.apply(t, tenantFleet("keys"))
	spec := &pb.SessionSpec{Pool: "keys/main", Labels: map[string]string{"a": "1", "b": "2", "c": "3"}}
	request := &pb.CreateSessionsRequest{IdempotencyKey: "once", Sessions: []*pb.SessionSpec{spec, spec}}
	first := idsOf(get(s.Sessions.CreateSessions(t.Context(), request))(t).GetSessions())
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "keys/main")))(t)
	equal(t, "a repeat, even in a held pool", idsOf(get(s.Sessions.CreateSessions(t.Context(), request))(t).GetSessions()), first)

	request.Sessions = request.Sessions[:1]
	wantRefusal(t, failure(s.Sessions.CreateSessions(t.Context(), request)), api.RefusalKeyReused)
	equal(t, "sessions", s.list(t, &pb.SessionFilter{Tenant: "keys"}), first)
}

func (s *server) testList(t *testing.T) {
	s.tenant(t, "list")
	ids := s.create(t,
		&pb.SessionSpec{Pool: "list/main", Group: "g", Labels: map[string]string{"run": "1", "arm": "a"}},
		&pb.SessionSpec{Pool: "list/main", User: "cy", Labels: map[string]string{"run": "1"}},
		&pb.SessionSpec{Pool: "list/other", Labels: map[string]string{"run": ""}},
		&pb.SessionSpec{Pool: "list/other"},
		&pb.SessionSpec{Pool: "list/main"},
	)
	s.awaitSession(t, ids[3], api.SessionRunning)
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopeSession, ids[3])))(t)
	for _, c := range []struct {
		filter *pb.SessionFilter
		want   []string
	}{
		{&pb.SessionFilter{Ids: []string{ids[2], "s-absent", ids[1]}}, ids[1:3]},
		{&pb.SessionFilter{Tenant: "list"}, ids},
		{&pb.SessionFilter{Pool: "list/other"}, ids[2:4]},
		{&pb.SessionFilter{Node: "list"}, ids[:4]},
		{&pb.SessionFilter{Group: "g"}, ids[:1]},
		{&pb.SessionFilter{User: "cy"}, ids[1:2]},
		{&pb.SessionFilter{Tenant: "list", States: []string{"Pending", "paused"}}, ids[3:]},
		{&pb.SessionFilter{Labels: map[string]string{"run": "1"}}, ids[:2]},
		{&pb.SessionFilter{Labels: map[string]string{"run": "1", "arm": "a"}}, ids[:1]},
		{&pb.SessionFilter{Labels: map[string]string{"run": ""}}, ids[2:3]},
		{&pb.SessionFilter{Pool: "list/other", User: "cy"}, nil},
	} {
		equal(t, fmt.Sprint(c.filter), s.list(t, c.filter), c.want)
	}

	var pages [][]string
	for request := (&pb.ListSessionsRequest{Filter: &pb.SessionFilter{Tenant: "list"}, PageSize: 2}); len(pages) < 5; {
		page := get(s.Sessions.ListSessions(t.Context(), request))(t)
		if pages = append(pages, idsOf(page.GetSessions())); len(pages) == 1 {
			ids = append(ids, s.create(t, &pb.SessionSpec{Pool: "list/main"})...)
		}
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			break
		}
	}
	equal(t, "pages, with a session added meanwhile", pages, [][]string{ids[:2], ids[2:4], ids[4:]})

	for text, request := range map[string]*pb.ListSessionsRequest{
		"is no state": {Filter: &pb.SessionFilter{States: []string{"frozen"}}},
		"main":        {Filter: &pb.SessionFilter{Pool: "main"}},
		"page_token":  {PageToken: "?"},
	} {
		wantCode(t, failure(s.Sessions.ListSessions(t.Context(), request)), connect.CodeInvalidArgument, text)
	}
}

// watch returns a function that waits for the next message.
func (s *server) watch(t *testing.T, filter *pb.SessionFilter) func() *pb.WatchSessionsResponse {
	ctx, cancel := context.WithCancel(t.Context())
	stream, err := s.Sessions.WatchSessions(ctx, &pb.WatchSessionsRequest{Filter: filter})
	t.Cleanup(cancel)
	must(t, err)
	return func() *pb.WatchSessionsResponse {
		t.Helper()
		if !stream.Receive() {
			t.Fatalf("the watch ended: %v", stream.Err())
		}
		return stream.Msg()
	}
}

func (s *server) testWatch(t *testing.T) {
	node := s.tenant(t, "watch")
	first := s.running(t, "watch/main", "")
	next := s.watch(t, &pb.SessionFilter{Pool: "watch/main", States: []string{"running", "paused"}})
	expect := func(what string, want ...string) {
		t.Helper()
		message := next()
		var got []string
		for _, session := range message.GetSessions() {
			got = append(got, session.GetId(), session.GetState())
		}
		equal(t, what, got, want)
		equal(t, "caught_up", message.GetCaughtUp(), true)
	}
	expect("the snapshot", first, "running")

	s.running(t, "watch/other", "")
	second := s.running(t, "watch/main", "")
	expect("entering the filter", second, "running")
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopeTenant, "watch")))(t)
	expect("a pause", first, "paused", second, "paused")
	get(s.Stops.Resume(t.Context(), stopOf(api.ScopeTenant, "watch")))(t)
	expect("a resume", first, "running", second, "running")
	must(t, node.exit(t.Context(), first, 0))
	expect("leaving the filter", first, "exited")
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "watch/main")))(t)
	expect("a later change", second, "paused")

	equal(t, "an empty snapshot", s.watch(t, &pb.SessionFilter{Tenant: "nobody"})(), &pb.WatchSessionsResponse{CaughtUp: true})
}

func (s *server) testLargeWatch(t *testing.T) {
	s.apply(t, tenantFleet("many"))
	ids := s.create(t, slices.Repeat([]*pb.SessionSpec{{Pool: "many/main"}}, 1001)...)
	next := s.watch(t, &pb.SessionFilter{Tenant: "many"})
	first, second := next(), next()
	equal(t, "caught_up", []bool{first.GetCaughtUp(), second.GetCaughtUp()}, []bool{false, true})
	equal(t, "sessions", idsOf(slices.Concat(first.GetSessions(), second.GetSessions())), ids)
}
