package pause

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

// samples are the times of pauses, and of the resumes between them.
type samples struct {
	pauses, resumes []time.Duration
	// leaderCPU and ownCPU are for a pause and a resume, and all else that went on meanwhile.
	leaderCPU, ownCPU time.Duration
}

func (f *fleet) sample(ctx context.Context, name string, count int) (s samples, _ error) {
	leader, _, err := f.Roles(ctx)
	if err != nil {
		return s, err
	}
	err = f.profile(ctx, leader, name, func() error {
		leaderBefore, leaderErr := measure.CPU(leader.PID())
		ownBefore, ownErr := measure.CPU(os.Getpid())
		for range count {
			paused, err := f.timeStop(ctx, f.Client.Stops.Pause, f.sessions())
			if err != nil {
				return err
			}
			resumed, err := f.timeStop(ctx, f.Client.Stops.Resume, 0)
			if err != nil {
				return err
			}
			s.pauses, s.resumes = append(s.pauses, paused), append(s.resumes, resumed)
		}
		leaderAfter, leaderAfterErr := measure.CPU(leader.PID())
		ownAfter, ownAfterErr := measure.CPU(os.Getpid())
		s.leaderCPU, s.ownCPU = (leaderAfter-leaderBefore)/time.Duration(count), (ownAfter-ownBefore)/time.Duration(count)
		return errors.Join(leaderErr, ownErr, leaderAfterErr, ownAfterErr)
	})
	f.bench.Logf("%s: a pause took %.0f ms at the median and %.0f at p99; with its resume, %.0f ms of the leader's CPU and %.0f of the nodes'", name,
		measure.Milliseconds(measure.Median(s.pauses)), measure.Milliseconds(measure.Percentile(s.pauses, 99)), measure.Milliseconds(s.leaderCPU), measure.Milliseconds(s.ownCPU))
	return s, err
}

// timeStop fails unless the receipt is full, and so many sessions are frozen afterwards.
func (f *fleet) timeStop(ctx context.Context, call func(context.Context, *pb.StopRequest) (*pb.Receipt, error), wantFrozen int) (time.Duration, error) {
	began := time.Now()
	receipt, err := call(ctx, &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeTenant, Name: tenant}})
	took := time.Since(began)
	if err != nil {
		return 0, err
	}
	if !receipt.GetConfirmed() || len(receipt.GetParties()) != f.nodes || int(receipt.GetSessions()) != f.sessions() {
		return 0, fmt.Errorf("the %s's receipt covers %d sessions on %d nodes, of which %d have not confirmed",
			receipt.GetAction(), receipt.GetSessions(), len(receipt.GetParties()), receipt.GetUnconfirmed())
	}
	if _, frozen := f.Count(); frozen != wantFrozen {
		return 0, fmt.Errorf("after a %s, %d sessions are frozen, not %d; %d nodes have had their lease run out, as they do if the machine is busy",
			receipt.GetAction(), frozen, wantFrozen, f.leases.Lost())
	}
	return took, nil
}
