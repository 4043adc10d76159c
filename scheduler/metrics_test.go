package scheduler_test

import (
	"crypto/tls"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func (s *server) metricsAddr() string { return s.config.MetricsListener.Addr().String() }

func (s *server) awaitMetrics(t *testing.T, want scrape.Values) (values scrape.Values) {
	t.Helper()
	testkit.Eventually(t, func() (err error) {
		values, err = scrape.Metrics(t.Context(), s.metricsAddr())
		return errors.Join(err, values.Match(want))
	})
	return values
}

func TestMetricsFollowTheFleet(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{MetricsListener: listen(t)})
	s.tenant(t, "acme")
	s.readyNode(t, nodeSpec{name: "spare", tenancy: "shared", sensitivity: "public"})
	s.registered(t, nodeSpec{name: "silent", tenancy: "acme"})
	s.running(t, "acme/other", "")
	// There are more than the census counts in one stride, and room for three.
	specs := make([]*pb.SessionSpec, 1200)
	for i := range specs {
		specs[i] = &pb.SessionSpec{Pool: "acme/main"}
	}
	s.create(t, &pb.SessionSpec{Pool: "acme/other", Node: "silent"})
	s.create(t, specs...)
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "acme/other")))(t)

	values := s.awaitMetrics(t, scrape.Values{
		`bulkhead_fleet_sessions{state="running"}`:   3,
		`bulkhead_fleet_sessions{state="paused"}`:    1,
		`bulkhead_fleet_sessions{state="pending"}`:   1198,
		`bulkhead_fleet_sessions{state="lost"}`:      0,
		`bulkhead_fleet_queue_depth`:                 1197,
		`bulkhead_fleet_nodes{state="ready"}`:        2,
		`bulkhead_fleet_nodes{state="unreachable"}`:  1,
		`bulkhead_fleet_holds{kind="operator"}`:      1,
		`bulkhead_fleet_overdue_receipts`:            0,
		`bulkhead_fleet_ca_expiry_timestamp_seconds`: float64(s.root.NotAfter.Unix()),

		`bulkhead_calls_total{code="ok",procedure="/bulkhead.v1.SessionService/CreateSessions"}`:       3,
		`bulkhead_call_duration_seconds_count{procedure="/bulkhead.v1.SessionService/CreateSessions"}`: 3,
	})
	if age := values["bulkhead_fleet_queue_age_seconds"]; age <= 0 || age > time.Hour.Seconds() {
		t.Errorf("the queue is %v seconds old", age)
	}
	for _, step := range []string{"commit", "apply"} {
		must(t, check(values.Sum("bulkhead_raft_duration_seconds_sum", step) > 0, "no %s was timed", step))
	}

	t.Run("only lasting tokens are said to expire", func(t *testing.T) {
		create := func(name, role string, ttl time.Duration) float64 {
			created := get(s.Tokens.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: name, Role: role, Ttl: durationpb.New(ttl)}))(t)
			return float64(created.GetToken().GetExpiresAt().GetSeconds())
		}
		create("brief", api.RoleAuditor, time.Hour)
		create("month", api.RoleAuditor, 30*24*time.Hour)
		next := create("week", api.RoleAuditor, 7*24*time.Hour)
		values := s.awaitMetrics(t, scrape.Values{`bulkhead_fleet_token_expiry_timestamp_seconds{role="auditor"}`: next})
		equal(t, "the expiries of all roles", values.Sum("bulkhead_fleet_token_expiry_timestamp_seconds"), next)
	})

	t.Run("no caller chooses a label", func(t *testing.T) {
		client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: s.roots()}}}
		defer client.CloseIdleConnections()
		for _, path := range []string{"/acme", "/acme/again"} {
			response, err := client.Post("https://"+s.addr+path, "application/json", nil)
			must(t, err)
			must(t, response.Body.Close())
		}
		for series := range s.awaitMetrics(t, scrape.Values{`bulkhead_calls_total{code="unimplemented",procedure="unknown"}`: 2}) {
			must(t, check(!strings.Contains(series, "acme"), "%s names a tenant or a path", series))
		}
	})
}

func TestAReceiptIsOverdueUntilItsNodeConfirms(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{MetricsListener: listen(t), Lease: 2 * time.Second})
	node := s.tenant(t, "acme")
	s.running(t, "acme/main", "")
	node.stop()
	pause := stopOf(api.ScopeTenant, "acme")
	pause.Wait = durationpb.New(0)
	get(s.Stops.Pause(t.Context(), pause))(t)
	equal(t, "confirmed", get(s.Stops.Resume(t.Context(), stopOf(api.ScopeTenant, "acme")))(t).GetConfirmed(), false)
	// The resume has waited out its own deadline, and does not count.
	s.awaitMetrics(t, scrape.Values{"bulkhead_fleet_overdue_receipts": 1})
	node.start(t)
	s.awaitMetrics(t, scrape.Values{"bulkhead_fleet_overdue_receipts": 0})
}

func TestOnlyAServerWithALeaderIsReadyAndOnlyTheLeaderSpeaksForTheFleet(t *testing.T) {
	t.Parallel()
	all := servers{startServer(t, scheduler.Config{Name: "s1", MetricsListener: listen(t)})}
	for _, name := range []string{"s2", "s3"} {
		joiner := all[0].joiner(t, name)
		joiner.config.MetricsListener = listen(t)
		joiner.run(t)
		all = append(all, joiner)
	}
	all.awaitVoters(t)
	for _, s := range all {
		testkit.Eventually(t, func() error {
			values := s.awaitMetrics(t, scrape.Values{"bulkhead_server_ready": 1, "bulkhead_raft_spare_voters": 1, `bulkhead_raft_members{suffrage="voter"}`: 3})
			_, speaks := values["bulkhead_fleet_queue_depth"]
			leads := s == all.leader(t)
			return errors.Join(scrape.Ready(t.Context(), s.metricsAddr()),
				check(speaks == leads && (values["bulkhead_raft_is_leader"] == 1) == leads, "%s: leads is %t, and speaks %t", s.config.Name, leads, speaks))
		})
	}

	last := all.leader(t)
	for _, s := range all.without(last) {
		s.stop()
		s.vacate()
	}
	testkit.Eventually(t, func() error {
		values := last.awaitMetrics(t, scrape.Values{"bulkhead_server_ready": 0, "bulkhead_raft_has_leader": 0, "bulkhead_raft_spare_voters": -1})
		_, speaks := values["bulkhead_fleet_queue_depth"]
		return check(!speaks, "a deposed leader still speaks for the fleet")
	})
	wantText(t, scrape.Ready(t.Context(), last.metricsAddr()), "knows no leader")
}
