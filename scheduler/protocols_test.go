package scheduler_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	public "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestProtocols(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	t.Run("grpc-go", s.testGRPC)
	t.Run("curl", s.testCurl)
	t.Run("the client passes over a dead address", s.testFailover)
	equal(t, "faults in the log", s.log.find(logLine{Level: "error"}), nil)
}

func (s *server) dialGRPC(t *testing.T, config *tls.Config) *grpc.ClientConn {
	conn := get(grpc.NewClient("passthrough:///"+s.addr, grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(config))))(t)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// callGRPC sends one request to a procedure of any kind, and reads the first response.
func callGRPC(ctx context.Context, conn *grpc.ClientConn, token, procedure string, request, response proto.Message) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, procedure)
	if err != nil {
		return err
	}
	_ = stream.SendMsg(request) // RecvMsg has the reason if this fails.
	return stream.RecvMsg(response)
}

func (s *server) testGRPC(t *testing.T) {
	s.apply(t, tenantFleet("grpc"))
	conn := s.dialGRPC(t, &tls.Config{RootCAs: s.roots()})
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+s.token)
	create, created := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "grpc/main"}}}, &pb.CreateSessionsResponse{}
	must(t, conn.Invoke(ctx, public.SessionServiceCreateSessionsProcedure, create, created))
	watch, watched := &pb.WatchSessionsRequest{Filter: &pb.SessionFilter{Tenant: "grpc"}}, &pb.WatchSessionsResponse{}
	must(t, callGRPC(t.Context(), conn, s.token, public.SessionServiceWatchSessionsProcedure, watch, watched))
	equal(t, "watched", watched.GetSessions(), created.GetSessions())

	paused := &pb.Receipt{}
	must(t, conn.Invoke(ctx, public.StopServicePauseProcedure, stopOf(api.ScopePool, "grpc/main"), paused))
	s.log.await(t, logLine{Level: "info", Procedure: public.StopServicePauseProcedure, Caller: "operator", Subject: "pool grpc/main", Outcome: "ok"}, 1)
	refused := status.Convert(conn.Invoke(ctx, public.SessionServiceCreateSessionsProcedure, create, created))
	equal(t, "the refusal", refused.Details(), []any{&pb.Refusal{Reason: api.RefusalHeld, Holds: []*pb.Hold{paused.GetHold()}}})
}

func (s *server) testCurl(t *testing.T) {
	program := testkit.NeedCommand(t, "curl")
	s.tenant(t, "curl")
	curl := func(version, procedure, body string) (reply map[string]any) {
		t.Helper()
		output := get(exec.CommandContext(t.Context(), program, "--disable", "--silent", "--noproxy", "*", version, "--cacert", s.path("ca.pem"),
			"--header", "Authorization: Bearer "+s.token, "--header", "Content-Type: application/json", "--data", body, "https://"+s.addr+procedure).Output())(t)
		must(t, json.Unmarshal(output, &reply))
		return reply
	}
	for _, version := range []string{"--http1.1", "--http2"} {
		curl(version, public.SessionServiceCreateSessionsProcedure, `{"idempotency_key": "curl", "sessions": [{"pool": "curl/main"}]}`)
		ids := s.list(t, &pb.SessionFilter{Tenant: "curl"})
		if len(ids) != 1 {
			t.Fatalf("there are sessions %v, want one", ids)
		}
		want := s.awaitSession(t, ids[0], api.SessionRunning)
		got := curl(version, public.SessionServiceGetSessionProcedure, `{"id": "`+ids[0]+`"}`)
		equal(t, "the session", []any{got["state"], got["spiffe_id"], got["memory_mib"], got["cpus"], got["reason"]},
			[]any{"running", want.GetSpiffeId(), 128.0, []any{float64(want.GetCpus()[0])}, ""})
	}

	before, event := s.fleet(t), logLine{Procedure: public.FleetServiceApplyProcedure, Outcome: "invalid_argument"}
	events := len(s.log.find(event))
	for body, text := range map[string]string{
		`{"dryrun": true, "fleet": {"tenants": [{"name": "typo"}]}}`: `unknown field "dryrun"`,
		``: "send {}",
	} {
		reply := curl("--http2", public.FleetServiceApplyProcedure, body)
		if reply["code"] != "invalid_argument" || !strings.Contains(fmt.Sprint(reply["message"]), text) {
			t.Errorf("%q got %v, want a refusal with %q", body, reply, text)
		}
	}
	equal(t, "the fleet", s.fleet(t), before)
	s.log.await(t, event, events+2)
}

// deadAddress is bound but not listening: it refuses connections, and nobody else can take it.
func deadAddress(t *testing.T) string {
	socket := get(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))(t)
	t.Cleanup(func() { _ = unix.Close(socket) })
	must(t, unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	return fmt.Sprint("127.0.0.1:", get(unix.Getsockname(socket))(t).(*unix.SockaddrInet4).Port)
}

func (s *server) testFailover(t *testing.T) {
	dead := deadAddress(t)
	// Without retries, this shows that the first attempt finds the live server.
	client := get(api.NewClient(api.Config{
		Addrs: []string{"https://" + dead, "https://" + s.addr}, Token: string(s.file(t, "operator.token")), RootCAs: s.roots(), RetryFor: -1,
	}))(t)
	get(client.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: tenantFleet("failover")}))(t)

	client = get(api.NewClient(api.Config{Addrs: []string{dead}, RetryFor: -1}))(t)
	wantCode(t, failure(client.Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{})), connect.CodeUnavailable, "cannot reach "+dead)
	// Retrying cannot help with this, and would hang the test.
	client = get(api.NewClient(api.Config{Addrs: []string{s.addr}, RootCAs: x509.NewCertPool(), RetryFor: 1000 * longLease}))(t)
	wantText(t, failure(client.Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{})), "unknown authority")
}
