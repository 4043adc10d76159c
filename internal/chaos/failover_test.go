package chaos

import (
	"context"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

const (
	defaultLease = 10 * time.Second
	mainPool     = "acme/main"
)

// runOnNodes adds simulated nodes, and runs a session of mainPool on each.
func (f *fleet) runOnNodes(names ...string) {
	f.addPool(newPool(mainPool, "internal", 1))
	for _, name := range names {
		f.addNodes(nodeSpec{Name: name, Sensitivity: "internal", Tenancy: "acme"})
		f.awaitSession(f.create(&pb.SessionSpec{Pool: mainPool, Node: name}), api.SessionRunning)
	}
}

// awaitLease returns the node's first lease that it asked for after a moment.
func (f *fleet) awaitLease(n *simulatedNode, moment, lease time.Duration) simnode.Event {
	f.t.Helper()
	until(f.t, n.name+" has a new lease", func() bool { return len(f.events.leasesAskedAfter(moment, n, lease)) > 0 })
	return f.events.leasesAskedAfter(moment, n, lease)[0]
}

// Half a lease is a bound that the product states, so this test is timed, and runs alone.
func TestAFailoverTakesUnderHalfALeaseAndFreezesNothing(t *testing.T) {
	isolated(t, func() {
		f := startFleet(t, 3)
		f.runOnNodes("node-1", "node-2", "node-3")
		for _, c := range []struct {
			name   string
			inject func(*server)
		}{
			{"SIGKILL", func(leader *server) { leader.kill() }},
			{"SIGSTOP", func(leader *server) { leader.signal(syscall.SIGSTOP) }},
			{"a cut from servers and nodes", func(leader *server) { f.cutOff(leader.machine) }},
			{"a cut from the other servers", func(leader *server) { f.cut(leader.machine, machinesOf(f.servers)...) }},
		} {
			// The worst case: a client and a node are connected to the leader, and the node is due to renew.
			leader := f.serverOf(f.nodes[0])
			f.makeLeader(leader)
			last := f.awaitLease(f.nodes[0], host.Uptime(), defaultLease)
			time.Sleep(last.Until - defaultLease*4/5 - host.Uptime())
			client := f.newClient(0, f.startingAt(leader)...)
			get(client.Nodes.ListNodes(t.Context(), &pb.ListNodesRequest{}))(t)

			began := host.Uptime()
			c.inject(leader)
			_, err := client.Sessions.CreateSessions(t.Context(), &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: mainPool}}})
			took, spare := host.Uptime()-began, defaultLease
			if err != nil || took >= defaultLease/2 {
				t.Errorf("after %s the first write took %s: %v", c.name, took, err)
			}
			for _, n := range f.nodes {
				renewed := f.awaitLease(n, began, defaultLease)
				before := f.events.where(func(e simnode.Event) bool { return e.Kind == simnode.Leased && e.Node == n.name && e.At < renewed.At })
				spare = min(spare, before[len(before)-1].Until-renewed.At)
			}
			t.Logf("after %s of the leader, a write took %s and every node renewed with at least %s to spare", c.name, took.Round(time.Millisecond), spare.Round(time.Millisecond))
			f.heal()
		}
		if frozen := f.events.where(func(event simnode.Event) bool { return event.Kind == simnode.Frozen }); len(frozen) > 0 {
			t.Errorf("sessions froze: %+v", frozen)
		}
	})
}

func TestADeposedLeaderExtendsNoLease(t *testing.T) {
	t.Parallel()
	isolated(t, func() {
		f := startFleet(t, 3, "--lease", shortLease.String())
		f.runOnNodes("node-1")
		node := f.nodes[0]
		// A leader that slept through its overthrow wakes up sure that it leads, with renewals waiting.
		for _, asleep := range []bool{false, true} {
			leader := f.serverOf(node)
			f.makeLeader(leader)
			others := without(f.servers, leader)
			f.cut(node.machine, machinesOf(others)...)
			f.awaitLease(node, host.Uptime(), shortLease)
			if asleep {
				leader.signal(syscall.SIGSTOP)
			}
			f.cut(leader.machine, machinesOf(others)...)

			var receipt *pb.Receipt
			f.poll(func(ctx context.Context) (err error) {
				receipt, err = others[0].direct.Stops.Pause(ctx, &pb.StopRequest{Scope: poolScope(mainPool), Wait: durationpb.New(0)})
				return err
			})
			paused := host.Uptime()
			time.Sleep(shortLease / 2)
			leader.revive()
			time.Sleep(deadlineOf(receipt) - host.Uptime())
			if leases := f.events.leasesAskedAfter(paused, node, shortLease); len(leases) > 0 {
				t.Errorf("the pause was acknowledged at %s, and the deposed leader granted %+v", paused, leases)
			}

			f.heal()
			f.awaitLease(node, host.Uptime(), shortLease)
			hold := operation{pool: mainPool, verb: pause, outcome: done, inForce: deadlineOf(receipt)}
			get(checkStopsHold([]operation{hold}, f.events.all()))(t)
			get(f.Stops.Resume(t.Context(), &pb.StopRequest{Scope: poolScope(mainPool)}))(t)
		}
	})
}
