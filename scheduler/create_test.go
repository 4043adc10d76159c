package scheduler_test

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestALoneCreateIsPlacedByItsOwnEntry(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("acme"))
	s.readyNode(t, nodeSpec{name: "one", tenancy: "shared", cores: 2})
	create := func(key string) *pb.Session {
		request := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "acme/main"}}, IdempotencyKey: key}
		return get(s.Sessions.CreateSessions(t.Context(), request))(t).GetSessions()[0]
	}

	first := create("first")
	equal(t, "the node in the first answer", first.GetNode(), "one")
	equal(t, "the session of a repeat", create("first").GetId(), first.GetId())
	equal(t, "the node in the second answer, since the repeat took no core", create("second").GetNode(), "one")

	third, fourth := create("third").GetId(), create("fourth").GetId()
	waiting := &pb.SessionFilter{States: []string{api.SessionPending}}
	equal(t, "the sessions that wait", s.list(t, waiting), []string{third, fourth})
	page := get(s.Sessions.ListSessions(t.Context(), &pb.ListSessionsRequest{Filter: waiting, PageSize: 1}))(t)
	page = get(s.Sessions.ListSessions(t.Context(), &pb.ListSessionsRequest{Filter: waiting, PageToken: page.GetNextPageToken()}))(t)
	equal(t, "the second page of them", idsOf(page.GetSessions()), []string{fourth})
}
