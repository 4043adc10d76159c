package scheduler_test

import (
	"crypto/tls"
	"fmt"
	"path"
	"strconv"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// marker is in every name that belongs to the tenant whom acme must not learn of.
const marker = "zebra"

// neighbour is one of each thing that a tenant could try to name.
type neighbour struct {
	target
	node, claimed, group, token string
}

func (n neighbour) names() []string {
	return []string{n.pool, n.session, n.receipt, n.destination, n.node, n.claimed, n.group, n.token, n.tenant}
}

type probe struct {
	method  string
	request proto.Message
}

// probes tries a neighbour's names in the places that target.request does not.
func (n neighbour) probes(own target) []probe {
	apply := func(f *pb.Fleet) probe { return probe{"Apply", &pb.ApplyRequest{Fleet: f, DryRun: true}} }
	pinned := func(node string) probe {
		return probe{"CreateSessions", &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: own.pool, Node: node}}}}
	}
	probes := []probe{
		pinned(n.node), pinned(n.claimed),
		apply(&pb.Fleet{Tenants: []*pb.Tenant{{Name: n.tenant}}}),
		// Near misses, which an operator would get suggestions for.
		apply(&pb.Fleet{Pools: []*pb.Pool{newPool(n.tenant+"s", "main")}}),
		apply(&pb.Fleet{Pools: []*pb.Pool{newPool(own.tenant, "main", n.destination+"s/read")}}),
		{"IssueJWTSVID", &pb.IssueJWTSVIDRequest{Session: own.session, Destination: n.destination}},
		{"CreateToken", &pb.CreateTokenRequest{Name: n.token, Role: api.RoleTenantAdmin}},
		{"CreateToken", &pb.CreateTokenRequest{Name: "spare", Role: api.RoleHarness, Pools: []string{n.pool}}},
		{"RevokeToken", &pb.RevokeTokenRequest{Name: n.token}},
		{"GetNode", &pb.GetNodeRequest{Name: n.node}},
	}
	for _, filter := range []*pb.SessionFilter{{Tenant: n.tenant}, {Ids: []string{n.session}}, {Node: n.node}, {Group: n.group}, {User: n.group}} {
		probes = append(probes, probe{"ListSessions", &pb.ListSessionsRequest{Filter: filter}}, probe{"WatchSessions", &pb.WatchSessionsRequest{Filter: filter}})
	}
	for _, stop := range []*pb.StopRequest{
		stopOf(api.ScopeTenant, n.tenant), stopOf(api.ScopePool, n.pool), stopOf(api.ScopeNode, n.node), stopOf(api.ScopeSession, n.session),
	} {
		stop = noWait(stop)
		probes = append(probes, probe{"Pause", stop}, probe{"Revoke", stop}, probe{"Resume", stop}, probe{"Supervise", stop}, probe{"Unsupervise", stop},
			probe{"Resume", &pb.StopRequest{Scope: stop.Scope, DryRun: true}},
			probe{"ListHolds", &pb.ListHoldsRequest{Scope: stop.Scope}}, probe{"ListReceipts", &pb.ListReceiptsRequest{Scope: stop.Scope}})
	}
	return probes
}

// plantNeighbour gives a tenant one of everything, and a session beside acme's on the shared node.
func (s *server) plantNeighbour(t *testing.T) neighbour {
	n := neighbour{node: "zebra-node", claimed: "zebra-claim", group: "zebra-group", token: "zebra/boss"}
	n.tenant, n.pool, n.destination = marker, "zebra/zebra-pool", "zebra-vault"
	f := tenantFleet(marker)
	f.Destinations[1].Name, f.Pools[0].Name, f.Pools[1].Sensitivity = n.destination, "zebra-pool", "confidential"
	s.apply(t, f)
	s.readyNode(t, nodeSpec{name: n.node, tenancy: marker})
	s.readyNode(t, nodeSpec{name: n.claimed, tenancy: "claimable", sensitivity: "confidential"})
	s.running(t, "zebra/other", n.claimed)
	s.running(t, n.pool, n.node)

	admin := s.as(t, n.token, api.RoleTenantAdmin)
	spec := &pb.SessionSpec{Pool: n.pool, Node: "common", Group: n.group, User: n.group, Command: []string{marker}}
	n.session = get(admin.Sessions.CreateSessions(t.Context(), &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{spec}, IdempotencyKey: "job-1"}))(t).GetSessions()[0].GetId()
	s.awaitSession(t, n.session, api.SessionRunning)
	for _, stop := range []*pb.StopRequest{stopOf(api.ScopeSession, n.session), stopOf(api.ScopeTenant, marker), stopOf(api.ScopePool, n.pool)} {
		stop.Reason, stop.IdempotencyKey = marker, stop.GetScope().GetKind()
		n.receipt = get(admin.Stops.Pause(t.Context(), stop))(t).GetId()
	}
	return n
}

func TestATenantLearnsNothingOfAnother(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("acme"))
	s.readyNode(t, nodeSpec{name: "common", tenancy: "shared", cores: 3})
	s.readyNode(t, nodeSpec{name: "doomed", tenancy: "shared", cores: 1})
	planted := s.plantNeighbour(t)
	imagined := neighbour{target{"okapi", "okapi/okapi-pool", "s-okapi", "r-okapi", "okapi-vault"}, "okapi-node", "okapi-claim", "okapi-group", "okapi/boss"}

	live, revoked := s.running(t, "acme/main", "common"), s.running(t, "acme/main", "doomed")
	s.running(t, "acme/main", "common")
	get(s.Stops.Revoke(t.Context(), &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeNode, Name: "doomed"}, Reason: "zebra broke out", Wait: durationpb.New(0)}))(t)
	pending := s.create(t, &pb.SessionSpec{Pool: "acme/main"})[0]
	receipt := get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "acme/other")))(t).GetId()
	tokens := map[string]string{
		api.RoleTenantAdmin: s.newToken(t, "acme/admin", api.RoleTenantAdmin), api.RoleHarness: s.newToken(t, "ci", api.RoleHarness, "acme/main"),
		api.RoleStopper: s.newToken(t, "acme/stopper", api.RoleStopper), api.RoleAuditor: s.newToken(t, "acme/auditor", api.RoleAuditor),
	}

	conn, methods, procedures := s.dialGRPC(t, &tls.Config{RootCAs: s.roots()}), methodsOf("bulkhead.v1"), map[string]string{}
	for procedure := range methods {
		procedures[path.Base(procedure)] = procedure
	}
	// ask returns everything that comes back, as text.
	ask := func(token string, p probe) (answer string) {
		testkit.Eventually(t, func() error {
			response := dynamicpb.NewMessage(methods[procedures[p.method]].Output())
			err := callGRPC(t.Context(), conn, token, procedures[p.method], p.request, response)
			answer = protojson.Format(response) + protojson.Format(status.Convert(err).Proto())
			return check(!strings.Contains(answer, api.RefusalRateLimited), "%s was not attempted: %s", p.method, answer)
		})
		return answer
	}
	at := func(session string) target { return target{"acme", "acme/main", session, receipt, "tickets"} }

	t.Run("its things answer like things that do not exist", func(t *testing.T) {
		var pairs []string
		for i, name := range imagined.names() {
			pairs = append(pairs, name, planted.names()[i])
		}
		rename := strings.NewReplacer(pairs...)
		ofPlanted, ofImagined := planted.probes(at(live)), imagined.probes(at(live))
		for method := range procedures {
			ofPlanted, ofImagined = append(ofPlanted, probe{method, planted.request(t, method)}), append(ofImagined, probe{method, imagined.request(t, method)})
		}
		for role, token := range tokens {
			for i, p := range ofPlanted {
				equal(t, fmt.Sprintf("%s %v by the %s", p.method, p.request, role), ask(token, p), rename.Replace(ask(token, ofImagined[i])))
			}
		}
	})

	t.Run("keys are each tenant's own", func(t *testing.T) {
		namesake := s.as(t, "acme/boss", api.RoleTenantAdmin)
		create := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "acme/main"}}, IdempotencyKey: "job-1"}
		equal(t, "the session's pool", get(namesake.Sessions.CreateSessions(t.Context(), create))(t).GetSessions()[0].GetPool(), "acme/main")
		stop := &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopePool, Name: "acme/other"}, IdempotencyKey: api.ScopePool}
		equal(t, "the receipt's scope", get(namesake.Stops.Pause(t.Context(), stop))(t).GetScope(), stop.GetScope())
	})

	t.Run("a page token does not count the fleet's sessions", func(t *testing.T) {
		harness := s.client(t, tokens[api.RoleHarness], s.addr)
		var ids []string
		for request := (&pb.ListSessionsRequest{PageSize: 1}); ; {
			page := get(harness.Sessions.ListSessions(t.Context(), request))(t)
			if ids, request.PageToken = append(ids, idsOf(page.GetSessions())...), page.GetNextPageToken(); request.PageToken == "" {
				break
			}
			if _, err := strconv.ParseUint(request.PageToken, 36, 64); err == nil {
				t.Errorf("page token %q is a number", request.PageToken)
			}
		}
		equal(t, "the pages", ids, s.list(t, &pb.SessionFilter{Pool: "acme/main"}))
		wantCode(t, failure(harness.Sessions.ListSessions(t.Context(), &pb.ListSessionsRequest{PageToken: "5"})), connect.CodeInvalidArgument, "page_token")
	})

	t.Run("no answer about its own things names the other's", func(t *testing.T) {
		get(s.Stops.Pause(t.Context(), noWait(&pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeFleet}, Reason: "zebra is loose"})))(t)
		get(s.Stops.Pause(t.Context(), noWait(&pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeNode, Name: "common"}, Reason: "zebra is here"})))(t)
		probes := []probe{
			{"ListSessions", &pb.ListSessionsRequest{}}, {"WatchSessions", &pb.WatchSessionsRequest{}},
			{"ListSessions", &pb.ListSessionsRequest{Filter: &pb.SessionFilter{Node: "common"}}},
			{"Apply", &pb.ApplyRequest{Fleet: &pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme"}}, Pools: []*pb.Pool{newPool("acme", "main")}}, Prune: true, DryRun: true}},
			{"Apply", &pb.ApplyRequest{Fleet: &pb.Fleet{Pools: []*pb.Pool{newPool("zebr", "main")}}, DryRun: true}},
			{"Resume", noWait(stopOf(api.ScopePool, "acme/main"))}, {"Resume", noWait(stopOf(api.ScopeTenant, "acme"))},
			{"ListHolds", &pb.ListHoldsRequest{Scope: &pb.Scope{Kind: api.ScopeFleet}}},
			{"ListReceipts", &pb.ListReceiptsRequest{Scope: &pb.Scope{Kind: api.ScopeFleet}}},
		}
		var endings []probe
		for method := range procedures {
			for _, session := range []string{live, pending, revoked} {
				switch p := (probe{method, at(session).request(t, method)}); {
				case method == "StopSession" || method == "Revoke":
					endings = append(endings, p)
				// These would wait for a guest, and a simulated node has none.
				case session != revoked && (method == "AttachProcess" || method == "WriteStdin" || method == "ResizeTerminal"):
				default:
					probes = append(probes, p)
				}
			}
		}
		for _, p := range append(probes, endings...) {
			for role, token := range tokens {
				answer := ask(token, p)
				if p.method == "SearchAudit" {
					// The trail quotes the name that acme's own admin asked an identity for.
					answer = strings.ReplaceAll(answer, strconv.Quote(planted.destination), "")
				}
				if strings.Contains(answer, marker) || strings.Contains(answer, planted.session) || strings.Contains(answer, planted.receipt) {
					t.Errorf("%s %v told the %s: %s", p.method, p.request, role, answer)
				}
			}
		}
		// The state must not have been veiled with the answers, nor the search be blind.
		for _, method := range []string{"GetFleet", "ListHolds", "ListReceipts", "ListTokens", "CreateSessions"} {
			if answer := ask(s.token, probe{method, at(live).request(t, method)}); !strings.Contains(answer, marker) {
				t.Errorf("%s told the operator only %s", method, answer)
			}
		}
	})
	equal(t, "faults in the log", s.log.find(logLine{Level: "error"}), nil)
}
