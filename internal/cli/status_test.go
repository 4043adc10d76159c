package cli

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// fakeStatus is what a fakeFleet says of itself. With no fleet, it has no leader.
type fakeStatus struct {
	token   *pb.Token
	servers *pb.ListServersResponse
	fleet   *pb.FleetStatus
}

var errNoLeader = transport.Refuse(connect.CodeUnavailable, &pb.Refusal{Reason: api.RefusalNoLeader}, "the servers have no leader")

func (f *fakeFleet) GetOwnToken(context.Context, *pb.GetOwnTokenRequest) (*pb.Token, error) {
	if f.status.fleet == nil {
		return nil, errNoLeader
	}
	return f.status.token, nil
}

func (f *fakeFleet) ListServers(context.Context, *pb.ListServersRequest) (*pb.ListServersResponse, error) {
	if f.status.token.Tenant != "" {
		return nil, transport.Errorf(connect.CodePermissionDenied, "the token is confined")
	}
	return f.status.servers, nil
}

func (f *fakeFleet) GetFleetStatus(context.Context, *pb.GetFleetStatusRequest) (*pb.FleetStatus, error) {
	return f.status.fleet, nil
}

func partitionOf(tenancy string, nodes map[string]uint32) *pb.PartitionStatus {
	return &pb.PartitionStatus{Partition: &pb.Partition{Sensitivity: "internal", Tenancy: tenancy}, Nodes: nodes, Cores: 8, FreeCores: 5}
}

// fleetWithStatus is well, until change has its way.
func fleetWithStatus(t *testing.T, change func(*fakeStatus)) *fakeFleet {
	f := newFakeFleet(t)
	f.update(func() {
		f.status = fakeStatus{
			token: &pb.Token{Name: "ana", Role: api.RoleOnCall, State: api.TokenActive},
			servers: &pb.ListServersResponse{Quorum: true, Servers: []*pb.Server{
				{Name: "one", State: api.ServerFollower, Address: "203.0.113.1:7420"}, {Name: "two", State: api.ServerLeader, Address: "203.0.113.2:7420"},
			}},
			fleet: &pb.FleetStatus{
				Partitions: []*pb.PartitionStatus{partitionOf("shared", map[string]uint32{api.NodeReady: 2})},
				Gateways:   map[string]uint32{api.NodeReady: 1},
				Sessions:   map[string]uint32{api.SessionRunning: 3, api.SessionExited: 7},
			},
		}
		change(&f.status)
	})
	return f
}

func TestStatusOfAFleetThatIsWell(t *testing.T) {
	f := fleetWithStatus(t, func(*fakeStatus) {})
	f.command("status").exits(0).prints(`The fleet is well, and nothing is stopped.

Servers:       2, led by two; 0 more can be lost
Nodes:         2 ready
Cores:         3 of 8 in use
Gateways:      1 ready
Sessions:      3 running
Ended lately:  7 exited
Holds:         none
Receipts:      none unconfirmed
Approvals:     none waiting

PARTITION        CORES IN USE  NODES
internal:shared  3 of 8        2 ready
`)
	contains(t, f.command("status --json").exits(0).stdout.String(), `"problems": []`, `"running": 3`, `"quorum": true`, `"role": "on-call"`)
}

func TestStatusNamesWhatIsWrongAndWhatIsStopped(t *testing.T) {
	f := fleetWithStatus(t, func(s *fakeStatus) {
		s.servers.Servers[0].State = api.ServerUnreachable
		for i := range 20 {
			s.fleet.Partitions = append(s.fleet.Partitions, partitionOf(fmt.Sprint("t", i), map[string]uint32{api.NodeReady: 1}))
		}
		s.fleet.Partitions[20].Nodes = map[string]uint32{api.NodeUnreachable: 2, "hibernating": 1}
		s.fleet.Gateways[api.NodeUnfit] = 1
		s.fleet.WaitingPools = []*pb.WaitingPool{{Pool: "acme/web", Sessions: 4, Explanation: &pb.Explanation{Summary: "no core is free"}}}
		everything := &pb.Scope{Kind: api.ScopeFleet}
		s.fleet.Holds = []*pb.Hold{{Id: "h1", Action: api.ActionPause, Scope: everything, Kind: api.HoldOperator, Reason: "a\x1b[2J\nb"}}
		s.fleet.UnconfirmedReceipts = []*pb.Receipt{{Id: "r1", Action: api.ActionPause, Scope: everything, Unconfirmed: 2, Deadline: timestamppb.New(acknowledged)}}
		s.fleet.WaitingPoolCount, s.fleet.HoldCount, s.fleet.UnconfirmedReceiptCount, s.fleet.PendingApprovals = 3, 12, 1, 2
	})
	screen := f.command("status").exits(0).stdout.String()
	contains(t, strings.Join(strings.Fields(screen), " "),
		"The fleet needs attention: Server one does not answer", "2 nodes unreachable; see `bulkhead node list --state unreachable`",
		"1 gateway unfit", "The pause of the fleet is unconfirmed past its deadline", "The WHOLE FLEET is stopped by a pause.",
		"NODES internal:t19 3 of 8 2 unreachable, 1 hibernating", "and 15 more; see `bulkhead node list`",
		"acme/web 4 - no core is free and 2 more", "a[2J b and 11 more; see `bulkhead hold list`", "UNCONFIRMED by 2", "Approvals: 2 waiting")
}

func TestStatusAsksOnlyWhatTheTokenMay(t *testing.T) {
	for says, token := range map[string]*pb.Token{
		"sees only tenant acme":       {Role: api.RoleTenantAdmin, Tenant: "acme", State: api.TokenActive},
		"sees only acme/web":          {Role: api.RoleHarness, Tenant: "acme", Pools: []string{"acme/web"}, State: api.TokenActive},
		"is a stopper":                {Role: api.RoleStopper, State: api.TokenActive},
		"bulkhead token confirm lost": {Name: "lost", Role: api.RoleOperator, State: api.TokenSuspended},
	} {
		t.Run(says, func(t *testing.T) {
			f := fleetWithStatus(t, func(s *fakeStatus) { s.token, s.fleet.Partitions = token, nil })
			screen := f.command("status").exits(0).stdout.String()
			contains(t, screen, says)
			equal(t, strings.Contains(screen, "Node"), false)
			equal(t, strings.Contains(screen, "3 running"), token.Tenant != "")
			equal(t, len(requestsOf[*pb.ListServersRequest](f)), 0)
		})
	}
}

func TestStatusWithoutALeader(t *testing.T) {
	leaderless := func(s *fakeStatus) {
		s.fleet, s.servers.Quorum, s.servers.Servers[1].State = nil, false, api.ServerUnreachable
	}
	t.Run("an operator", func(t *testing.T) {
		f := fleetWithStatus(t, leaderless)
		text, data := f.command("status").start(), f.command("status --json").start()
		contains(t, text.exits(1).stdout.String(), noQuorum, "Server two does not answer", "one     follower")
		contains(t, data.exits(1).stdout.String(), noQuorum, `"fleet": null`, `"state": "follower"`)
	})
	t.Run("a tenant", func(t *testing.T) {
		f := fleetWithStatus(t, func(s *fakeStatus) { leaderless(s); s.token.Tenant = "acme" })
		contains(t, f.command("status").exits(1).stdout.String(), "No leader answers")
	})
}
