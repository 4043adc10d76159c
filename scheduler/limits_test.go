package scheduler_test

import (
	"context"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// Package authz tests the arithmetic of limits, on a clock of its own.
func TestTenantLimits(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{TenantLimits: scheduler.TenantLimits{OpenCalls: 1, RequestBytes: 1 << 20}})
	s.tenant(t, "acme")
	s.apply(t, tenantFleet("globex"))
	session, token := s.running(t, "acme/main", ""), s.newToken(t, "acme/admin", api.RoleTenantAdmin)
	impatient := get(api.NewClient(api.Config{Addrs: []string{s.addr}, Token: token, RootCAs: s.roots(), RetryFor: -1}))(t)
	patient := get(api.NewClient(api.Config{Addrs: []string{s.addr}, Token: token, RootCAs: s.roots(), RetryFor: longLease}))(t)
	t.Cleanup(impatient.Close)
	t.Cleanup(patient.Close)

	large := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "acme/main", Command: []string{strings.Repeat("x", 1<<20)}}}}
	wantCode(t, failure(patient.Sessions.CreateSessions(t.Context(), large)), connect.CodeResourceExhausted, "")

	long := "acme/" + strings.Repeat("x", 60_000)
	wantCode(t, failure(patient.Stops.Pause(t.Context(), stopOf(api.ScopePool, long))), connect.CodeInvalidArgument, "check the name")
	wantCode(t, revokeToken(t, patient, long), connect.CodeInvalidArgument, "check the name")

	open, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	equal(t, "the watch begins", get(patient.Sessions.WatchSessions(open, &pb.WatchSessionsRequest{}))(t).Receive(), true)
	for _, err := range []error{
		failure(whoami(t, impatient)),
		failure(impatient.Guest.StartProcess(t.Context(), &pb.StartProcessRequest{Session: session})),
	} {
		wantCode(t, err, connect.CodeResourceExhausted, "try again in")
		equal(t, "it says when to retry", api.RefusalOf(err).GetRetryAfter().AsDuration() > 0, true)
		wantRefusal(t, err, api.RefusalRateLimited)
	}

	must(t, failure(whoami(t, s.as(t, "globex/admin", api.RoleTenantAdmin))))
	for _, client := range []*api.Client{impatient, s.as(t, "monitor", api.RoleStopper)} {
		receipt := get(client.Stops.Pause(t.Context(), noWait(stopOf(api.ScopePool, "acme/main"))))(t)
		equal(t, "the pause is confirmed", get(client.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: receipt.GetId()}))(t).GetConfirmed(), true)
	}

	refusals := logLine{Level: "debug", Caller: "acme/admin", Outcome: api.RefusalRateLimited}
	s.log.await(t, refusals, 2)
	waited := make(chan error, 1)
	go func() { waited <- failure(whoami(t, patient)) }()
	s.log.await(t, refusals, 3)
	hangUp()
	must(t, <-waited)
}
