package scheduler_test

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestAnyServerAnswers(t *testing.T) {
	t.Parallel()
	all, ctx := startServers(t, 3, scheduler.Config{}), t.Context()
	follower := all.without(all.leader(t))[0]
	// Its node joins, registers and follows through the follower too.
	node := follower.tenant(t, "acme")
	id := follower.running(t, "acme/main", "")

	t.Run("with what another has just acknowledged", func(t *testing.T) {
		for i, writer := range all {
			created := writer.create(t, &pb.SessionSpec{Pool: "acme/other", Node: "acme"})[0]
			reader := all[(i+1)%len(all)]
			equal(t, "the session", reader.session(t, created).GetId(), created)
			get(writer.Stops.Pause(ctx, stopOf(api.ScopeSession, created)))(t)
			// The guest service reads the follower's own copy of the state.
			wantRefusal(t, failure(reader.Guest.StartProcess(ctx, &pb.StartProcessRequest{Session: created, Command: []string{"true"}})), api.RefusalHeld)
		}
	})

	t.Run("more streams than fit one connection", func(t *testing.T) {
		for range 300 {
			watch := get(follower.Sessions.WatchSessions(t.Context(), &pb.WatchSessionsRequest{}))(t)
			equal(t, "a first message", watch.Receive(), true)
		}
		equal(t, "a call beside them", follower.session(t, id).GetId(), id)
	})

	t.Run("and passes on who called", func(t *testing.T) {
		link := transport.NewClient([]string{follower.addr}, &tls.Config{RootCAs: follower.roots()})
		defer link.Close()
		// A stranger must not gain the follower's own rights, nor name a node as the caller.
		for _, procedure := range []string{wireconnect.SyncServiceRenewProcedure, wireconnect.PeerServiceReadIndexProcedure, "/." + wireconnect.PeerServiceReadIndexProcedure} {
			request := get(http.NewRequestWithContext(ctx, http.MethodPost, transport.BaseURL+procedure, strings.NewReader("{}")))(t)
			request.Header.Set("Content-Type", "application/json")
			request.Header.Set("Bulkhead-Caller-Address", "127.0.0.1:1")
			request.Header.Set("Bulkhead-Caller-Certificate", base64.StdEncoding.EncodeToString(node.tls.Certificates[0].Certificate[0]))
			response, err := link.Do(request)
			must(t, err)
			body := string(get(io.ReadAll(response.Body))(t))
			must(t, response.Body.Close())
			equal(t, procedure+" is refused: "+body, strings.Contains(body, "unauthenticated") || strings.Contains(body, "unimplemented"), true)
		}
		equal(t, "the node's own call", failure(node.sync.Renew(ctx, &wire.RenewRequest{})), nil)
	})

	t.Run("but speaks Raft only to servers", func(t *testing.T) {
		config := node.tls.Clone()
		config.NextProtos = []string{"bulkhead-raft/1"}
		config.ServerName = get(memberID(follower))(t) + ".server.bulkhead.invalid"
		conn := get(tls.Dial("tcp", follower.addr, config))(t)
		defer conn.Close()
		equal(t, "the protocol", conn.ConnectionState().NegotiatedProtocol, "bulkhead-raft/1")
		equal(t, "what a node is sent before it is hung up on", get(io.ReadAll(conn))(t), nil)

		config.ServerName = "other.aaaaaaaaaa.server.bulkhead.invalid"
		wantText(t, failure(tls.Dial("tcp", follower.addr, config)), "tls")
	})
}

func memberID(s *server) (string, error) {
	content, err := os.ReadFile(s.path("membership.json"))
	_, rest, _ := strings.Cut(string(content), `"`+s.config.Name+".")
	suffix, _, _ := strings.Cut(rest, `"`)
	return s.config.Name + "." + suffix, err
}

func TestAChangeOfLeaderEndsStreamsAsUnavailableInEveryProtocol(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{})
	leader := all.leader(t)
	var watches []*connect.ServerStreamForClient[pb.WatchSessionsResponse]
	for _, s := range []*server{leader, all.without(leader)[0]} {
		link := transport.NewClient([]string{s.addr}, &tls.Config{RootCAs: s.roots()})
		defer link.Close()
		ctx, call := connect.NewClientContext(t.Context())
		call.RequestHeader().Set("Authorization", "Bearer "+s.token)
		for _, protocol := range []connect.ClientOption{connect.WithClientOptions(), connect.WithGRPC(), connect.WithGRPCWeb()} {
			watch := get(bulkheadv1connect.NewSessionServiceClient(link, transport.BaseURL, protocol).WatchSessions(ctx, &pb.WatchSessionsRequest{}))(t)
			equal(t, "a first message", watch.Receive(), true)
			watches = append(watches, watch)
		}
	}

	heir := all.without(leader)[1]
	transfer := get(leader.Servers.TransferLeadership(t.Context(), &pb.TransferLeadershipRequest{Name: heir.config.Name}))(t)
	equal(t, "the new leader", transfer.GetLeader(), heir.config.Name)
	for _, watch := range watches {
		equal(t, "another message", watch.Receive(), false)
		wantCode(t, watch.Err(), connect.CodeUnavailable, "")
	}
	wantCode(t, failure(leader.Servers.TransferLeadership(t.Context(), &pb.TransferLeadershipRequest{Name: "s9"})), connect.CodeNotFound, "server members")
}

func TestJoiningAndRemoval(t *testing.T) {
	t.Parallel()
	all, ctx := startServers(t, 3, scheduler.Config{}), t.Context()
	first, second, third := all[0], all[1], all[2]
	first.apply(t, tenantFleet("acme"))
	remove := func(name string) error {
		return failure(first.Servers.RemoveServer(ctx, &pb.RemoveServerRequest{Name: name}))
	}
	equal(t, "the servers that can be lost", first.members(t).GetTolerates(), 1)

	namesake := first.joiner(t, "s3")
	wantText(t, namesake.tryRun(t), "already a server named s3")
	latecomer := first.joiner(t, "s4")
	latecomer.config.JoinToken = second.config.JoinToken
	wantText(t, latecomer.tryRun(t), "unknown, used or expired")
	latecomer.config.JoinToken, latecomer.config.Peers = "", nil
	wantText(t, latecomer.tryRun(t), "has not joined a fleet")

	third.stop()
	third.vacate()
	all.without(third).leader(t)
	equal(t, "the servers that can be lost", first.members(t).GetTolerates(), 0)
	wantCode(t, remove("s2"), connect.CodeFailedPrecondition, "only 1 of the 2 voters")
	must(t, remove("s3"))
	third.move(t)
	wantText(t, third.tryRun(t), "this server is not a member")

	// The refusal did not spend its token.
	namesake.run(t)
	all = servers{first, second, namesake}
	all.awaitVoters(t)
	get(first.Servers.TransferLeadership(ctx, &pb.TransferLeadershipRequest{Name: "s3"}))(t)
	equal(t, "the fleet, from the newest server", namesake.fleet(t), first.fleet(t))

	second.stop()
	second.vacate()
	must(t, os.Remove(second.path("raft.db")))
	second.move(t)
	wantText(t, second.tryRun(t), "what this server has promised the others")
	must(t, remove("s2"))
	first.stop()
	first.move(t)
	first.run(t)
	servers{first, namesake}.awaitVoters(t)
}

func TestTheLastVoterCannotBeRemoved(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{Name: "only"})
	wantCode(t, failure(s.Servers.RemoveServer(t.Context(), &pb.RemoveServerRequest{Name: "only"})), connect.CodeFailedPrecondition, "the only server")
	wantCode(t, failure(s.Servers.TransferLeadership(t.Context(), &pb.TransferLeadershipRequest{})), connect.CodeFailedPrecondition, "no other server")
}

func TestWithoutAQuorumNothingIsAnsweredButWhoIsLeft(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{})
	left := all[0]
	node := left.tenant(t, "acme")
	for _, s := range all[1:] {
		s.stop()
		s.vacate()
	}
	testkit.Eventually(t, func() error { return check(!left.members(t).GetQuorum(), "it still reports a quorum") })
	hasty := get(api.NewClient(api.Config{Addrs: []string{left.addr}, Token: left.token, RootCAs: left.roots(), RetryFor: -1}))(t)
	defer hasty.Close()
	wantRefusal(t, failure(hasty.Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{})), api.RefusalNoLeader)
	wantRefusal(t, failure(hasty.Guest.StartProcess(t.Context(), &pb.StartProcessRequest{Session: "s-1"})), api.RefusalNoLeader)
	wantCode(t, failure(node.sync.Renew(t.Context(), &wire.RenewRequest{})), connect.CodeUnavailable, "")
}

func TestServersFindEachOtherAtAllNewAddresses(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{})
	all[0].apply(t, tenantFleet("acme"))
	before := all[0].fleet(t)
	for _, s := range all {
		s.stop()
		s.move(t)
	}
	var starting sync.WaitGroup
	for _, s := range all {
		s.config.Peers = all.addrs()
		starting.Go(func() { s.run(t) })
	}
	starting.Wait()
	all.awaitVoters(t)
	equal(t, "the fleet", all[2].fleet(t), before)

	node := all[1].registered(t, nodeSpec{name: "n1", tenancy: "acme"})
	testkit.Eventually(t, func() error {
		told := get(node.sync.Renew(t.Context(), &wire.RenewRequest{}))(t).GetServers()
		return check(fmt.Sprint(told) == fmt.Sprint(all.addrs()), "nodes are told of %v", told)
	})
}
