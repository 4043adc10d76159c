package scheduler_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// readUsage reads in pages of one, and leaves the last cursor in the request.
func readUsage(t *testing.T, client *api.Client, request *pb.ListUsageRequest) (records []*pb.UsageRecord) {
	t.Helper()
	for more := true; more; {
		request.PageSize = 1
		page := get(client.Usage.ListUsage(t.Context(), request))(t)
		records, request.Cursor, more = append(records, page.GetRecords()...), page.GetCursor(), page.GetMore()
	}
	return records
}

func billed(records []*pb.UsageRecord) (sessions []string) {
	for _, record := range records {
		sessions = append(sessions, record.GetSession())
	}
	return sessions
}

func TestUsageIsFilteredAndConfinedToItsTenant(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	nodes := map[string]*simulatedNode{"acme": s.tenant(t, "acme"), "globex": s.tenant(t, "globex")}
	var ids []string
	for i, pool := range []string{"acme/main", "globex/main", "acme/other"} {
		id := s.awaitSession(t, s.create(t, &pb.SessionSpec{Pool: pool, Labels: map[string]string{"n": fmt.Sprint(i)}})[0], api.SessionRunning).GetId()
		time.Sleep(time.Millisecond) // So that no two records have one time.
		tenant, _, _ := strings.Cut(pool, "/")
		must(t, nodes[tenant].exit(t.Context(), id, 0))
		ids = append(ids, id)
	}
	live := []string{s.running(t, "acme/main", ""), s.running(t, "globex/main", ""), s.running(t, "acme/main", "")}

	admin, own := s.as(t, "acme/billing", api.RoleTenantAdmin), &pb.ListUsageRequest{}
	equal(t, "the tenant's records", billed(readUsage(t, admin, own)), []string{ids[0], ids[2]})
	equal(t, "its cursor shows a count", strings.HasPrefix(own.Cursor, "u1-"), false)
	equal(t, "another's session", billed(readUsage(t, admin, &pb.ListUsageRequest{Filter: &pb.UsageFilter{Session: ids[1]}})), nil)
	wantCode(t, failure(admin.Usage.ListUsage(t.Context(), &pb.ListUsageRequest{Filter: &pb.UsageFilter{Tenant: "globex"}})), connect.CodePermissionDenied, "confined")
	wantCode(t, failure(admin.Usage.ListUsage(t.Context(), &pb.ListUsageRequest{Cursor: "u1-0-0-0"})), connect.CodeInvalidArgument, "cursor is not valid")
	first := get(admin.Usage.ListLiveUsage(t.Context(), &pb.ListLiveUsageRequest{PageSize: 1}))(t)
	rest := get(admin.Usage.ListLiveUsage(t.Context(), &pb.ListLiveUsageRequest{PageToken: first.GetNextPageToken()}))(t)
	equal(t, "the tenant's live sessions", billed(append(first.GetRecords(), rest.GetRecords()...)), []string{live[0], live[2]})

	all := readUsage(t, s.Client, &pb.ListUsageRequest{})
	equal(t, "all records", billed(all), ids)
	for _, filter := range []*pb.UsageFilter{{Tenant: "globex"}, {Pool: "globex/main"}, {Session: ids[1]}, {Labels: map[string]string{"n": "1"}}} {
		equal(t, filter.String(), billed(readUsage(t, s.Client, &pb.ListUsageRequest{Filter: filter})), ids[1:2])
	}
	month := &pb.ListUsageRequest{Since: all[1].GetEndTime(), Until: all[2].GetEndTime()}
	equal(t, "one month", billed(readUsage(t, s.Client, month)), ids[1:2])
	month.Since, month.Until = nil, timestamppb.New(time.Now().Add(time.Hour))
	equal(t, "the next", billed(readUsage(t, s.Client, month)), ids[2:])

	s.recoverInPlace(t)
	wantRefusal(t, failure(s.Usage.ListUsage(t.Context(), month)), api.RefusalUsageGap)
	equal(t, "the records after a recovery", readUsage(t, s.Client, &pb.ListUsageRequest{}), all)
}

func TestOnlyGatewaysCountBytesAndOneThatStopsLosesNone(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	node, gateway := s.tenant(t, "acme"), s.readyGateway(t, "g")
	s.apply(t, o.fleet("acme"))
	s.putSecret(t, "acme/key", "", "a-long-enough-secret")
	id := s.running(t, "acme/main", "")
	guest := s.guestOf(t, node, id, o)
	var body string
	testkit.Eventually(t, func() (err error) { body, err = guest.fetch(t, "/digest"); return err })
	gateway.signal()
	must(t, gateway.wait())

	report := func(count int) *wire.ReportRequest {
		traffic := &wire.SessionTraffic{Session: id, Pool: "acme/main"}
		for range count {
			traffic.Destinations = append(traffic.Destinations, &pb.DestinationUsage{Destination: "tickets", BytesSent: 7})
		}
		return &wire.ReportRequest{Traffic: &wire.TrafficReport{Mark: &wire.TrafficMark{Sequence: 1}, Sessions: []*wire.SessionTraffic{traffic}}}
	}
	wantCode(t, failure(node.sync.Report(t.Context(), report(1))), connect.CodePermissionDenied, "only a gateway")
	link := transport.NewClient([]string{s.addr}, s.enrolGateway(t, "other"))
	defer link.Close()
	other := wireconnect.NewSyncServiceClient(link, transport.BaseURL)
	wantCode(t, failure(other.Report(t.Context(), report(wire.MaxTrafficCounts+1))), connect.CodeInvalidArgument, "too many")
	for range 2 {
		get(other.Report(t.Context(), report(1)))(t)
	}

	must(t, node.exit(t.Context(), id, 0))
	equal(t, "the bytes", readUsage(t, s.Client, &pb.ListUsageRequest{})[0].GetDestinations(),
		[]*pb.DestinationUsage{{Destination: "tickets", BytesSent: 7, BytesReceived: uint64(len(body))}})
}
