package main

import (
	"context"
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/outage"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

// keptEntries is how much of the log a server's snapshot leaves.
const keptEntries = 2048

func (f *fleet) fill(ctx context.Context) error {
	began := time.Now()
	if err := f.JoinNodes(ctx, f.size.nodes, f.size.sessions/f.size.nodes, f.nodes.observe); err != nil {
		return err
	}
	f.since("every node had joined and held a lease in", began)
	return f.probing(ctx, func() error {
		began := time.Now()
		if err := f.Create(ctx, f.size.sessions, 0); err != nil {
			return err
		}
		err := f.AwaitRunning(ctx, f.size.sessions)
		f.since("every session was running in", began)
		return err
	})
}

// rest lasts for two rounds of renewals.
func (f *fleet) rest(ctx context.Context) error {
	leader, _, err := f.Roles(ctx)
	if err != nil {
		return err
	}
	began := time.Now()
	before, err := scrape.Metrics(ctx, leader.Metrics)
	if err != nil {
		return err
	}
	f.figure("a scrape of the leader took", "%s, for %d series", round(time.Since(began)), len(before))
	if err := f.nodes.AwaitRenewed(ctx, host.Uptime()+outage.Lease/4); err != nil {
		return err
	}
	after, err := scrape.Metrics(ctx, leader.Metrics)
	const cpu = "process_cpu_seconds_total"
	f.figure("the leader used", "%.2f CPUs", (after[cpu]-before[cpu])/time.Since(began).Seconds())
	return err
}

// snapshot keeps a follower away until the leader has dropped the entries that it lacks.
func (f *fleet) snapshot(ctx context.Context) error {
	leader, follower, err := f.Roles(ctx)
	if err != nil {
		return err
	}
	follower.Kill()
	before, err := scrape.Metrics(ctx, leader.Metrics)
	if err != nil {
		return err
	}
	needed, own := int(before["bulkhead_raft_last_index"])+keptEntries+1, newestSnapshot(follower)
	err = f.probing(ctx, func() error {
		began := time.Now()
		replaced, err := f.churn(ctx, func() bool { return newestSnapshot(leader).index > needed })
		f.figure("sessions replaced one at a time", "%d in %s", replaced, round(time.Since(began)))
		return err
	})
	if err != nil {
		return err
	}
	after, err := scrape.Metrics(ctx, leader.Metrics)
	if err != nil {
		return err
	}
	f.figure("a snapshot kept entries from being applied", "%s", meanStep(after, outage.SnapshotCopy))
	f.figure("it was then written in", "%s", meanStep(after, outage.SnapshotWrite))
	f.figure("size of the snapshot, and of raft.db", "%s and %s", mib(newestSnapshot(leader).bytes), mib(logBytes(leader)))

	values, err := f.restart(ctx, follower)
	if restores, _ := outage.SnapshotLoad.Between(nil, values); err == nil && restores <= min(own.index, 1) {
		err = fmt.Errorf("%s caught up without the leader's snapshot", follower.Name)
	}
	return err
}

func meanStep(values scrape.Values, step outage.Step) time.Duration {
	_, mean := step.Between(nil, values)
	return round(mean)
}

// restart starts a server that was killed, and returns its metrics once it is ready.
func (f *fleet) restart(ctx context.Context, s *rig.Server) (scrape.Values, error) {
	took, values, err := outage.Restart(ctx, s)
	if err == nil {
		f.figure("started again, the server was ready in", "%s", round(took))
		f.figure("loading a snapshot took", "%s", meanStep(values, outage.SnapshotLoad))
	}
	return values, err
}

func (f *fleet) restartFollower(ctx context.Context) error {
	_, follower, err := f.Roles(ctx)
	if err != nil {
		return err
	}
	follower.Kill()
	_, err = f.restart(ctx, follower)
	return err
}

func (f *fleet) failOver(ctx context.Context) error {
	killed, recovery, err := outage.KillLeader(ctx, f.Fleet, f.nodes.Leases)
	if err != nil {
		return err
	}
	if err := f.reportRecovery(ctx, recovery); err != nil {
		return err
	}
	_, err = f.restart(ctx, killed)
	return err
}

func (f *fleet) reportRecovery(ctx context.Context, recovery outage.Recovery) error {
	f.figure("a pause was acknowledged after", "%s", round(recovery.Acknowledged))
	f.figure("every node had a new lease after", "%s", round(recovery.Renewed))
	values, err := f.LeaderMetrics(ctx)
	f.figure("streams that were opened and given up", "%.0f", values.Sum("bulkhead_calls_total", "/Follow"))
	return err
}

func (f *fleet) pause(ctx context.Context) error {
	stop := func(call func(context.Context, *pb.StopRequest) (*pb.Receipt, error), running, frozen int) error {
		began := time.Now()
		receipt, err := call(ctx, &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeFleet}})
		if err != nil {
			return err
		}
		f.since("the "+receipt.GetAction()+"'s full receipt came in", began)
		if !receipt.GetConfirmed() || len(receipt.GetParties()) != f.size.nodes || int(receipt.GetSessions()) != f.size.sessions {
			return fmt.Errorf("the receipt covers %d sessions on %d nodes, of which %d have not confirmed", receipt.GetSessions(), len(receipt.GetParties()), receipt.GetUnconfirmed())
		}
		return f.NodesHave(running, frozen)
	}
	if err := stop(f.Client.Stops.Pause, 0, f.size.sessions); err != nil {
		return err
	}
	return stop(f.Client.Stops.Resume, f.size.sessions, 0)
}

func (f *fleet) restartAll(ctx context.Context) error {
	began := time.Now()
	for _, s := range f.Servers {
		s.Kill()
	}
	for _, s := range f.Servers {
		if err := s.Start(); err != nil {
			return err
		}
	}
	recovery, err := outage.AwaitService(ctx, f.Fleet, f.nodes.Leases, began)
	if err != nil {
		return err
	}
	return f.reportRecovery(ctx, recovery)
}

// queue has the dispatcher look for room at every change, and find a core each time that a session ends.
func (f *fleet) queue(ctx context.Context) error {
	if err := f.Create(ctx, f.size.waiting, 0); err != nil {
		return err
	}
	return f.probing(ctx, func() error {
		began, left := time.Now(), min(f.size.sessions, 1000)+1
		replaced, err := f.churn(ctx, func() bool { left--; return left == 0 })
		if err == nil {
			err = f.AwaitMetrics(ctx, scrape.Values{"bulkhead_fleet_queue_depth": float64(f.size.waiting)})
		}
		f.figure("sessions replaced one at a time", "%d in %s, with %d waiting", replaced, round(time.Since(began)), f.size.waiting)
		return err
	})
}
