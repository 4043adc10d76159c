package nomad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	nomadapi "github.com/hashicorp/nomad/api"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// stopsAtOnce leaves connections free for admissions.
const stopsAtOnce = maxConnections / 2

// stopJobs carries out the orders that revokes have left in the log. One that Nomad refuses holds up no other.
func (c Controller) stopJobs(ctx context.Context) (failure error) {
	var orders []*wire.NomadStop
	c.State.Read(func(s *state.State) { orders = s.NomadStops() })
	orders = slices.DeleteFunc(orders, func(order *wire.NomadStop) bool { return order.GetJob().GetStopped() })
	for batch := range slices.Chunk(orders, stopsAtOnce) {
		var calls sync.WaitGroup
		errs := make([]error, len(batch))
		for i, order := range batch {
			calls.Go(func() { errs[i] = c.stopJob(ctx, order) })
		}
		calls.Wait()
		failure = cmp.Or(failure, cmp.Or(errs...))
		if !slices.ContainsFunc(errs, wasAnswered) {
			break // The rest would only wait as long.
		}
	}
	return failure
}

func wasAnswered(err error) bool {
	_, refused := errors.AsType[nomadapi.UnexpectedResponseError](err)
	return err == nil || refused
}

func (c Controller) stopJob(ctx context.Context, order *wire.NomadStop) error {
	job := order.GetJob()
	stopped, err := c.Nomad.stop(ctx, job, func(index uint64) (spared bool) {
		// Whoever ran the job again after the resume meant it to run.
		c.State.Read(func(s *state.State) { spared = index > order.GetJobIndex() && !s.PoolRevoked(job.GetPool()) })
		return spared
	})
	if err != nil {
		return fmt.Errorf("job %q of namespace %s: %w", job.GetId(), job.GetNamespace(), err)
	}
	if stopped {
		c.Log.Info().Str("namespace", job.GetNamespace()).Str("job", job.GetId()).Str("pool", job.GetPool()).Msg("stopped a Nomad job, because its pool was revoked")
		c.Audit.Record(&pb.AuditEvent{
			Kind: audit.KindStop, Action: "stop_nomad_job", Pool: job.GetPool(), Subject: job.GetId(), Details: map[string]string{"namespace": job.GetNamespace()},
		})
	}
	_, err = c.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_SettleNomadStop{SettleNomadStop: &wire.SettleNomadStop{Order: order}}})
	return err
}

// stop does not purge, so the job's history stays and `nomad job start` brings it back. It returns
// false for a job that is gone, stopped already, or spared for its JobModifyIndex.
func (c *Client) stop(ctx context.Context, job *pb.NomadJob, spare func(index uint64) bool) (bool, error) {
	options, err := c.query(ctx, job.GetNamespace())
	if err != nil {
		return false, err
	}
	current, _, err := c.api.Jobs().Info(job.GetId(), options)
	if isNotFound(err, "job") {
		return false, nil
	}
	if err != nil || valueOf(current.Stop) || spare(valueOf(current.JobModifyIndex)) {
		return false, err
	}
	write := &nomadapi.WriteOptions{Namespace: options.Namespace, AuthToken: options.AuthToken}
	_, _, err = c.api.Jobs().Deregister(job.GetId(), false, write.WithContext(ctx))
	return err == nil, err
}
