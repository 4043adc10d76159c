package nodeagent

import (
	"context"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// reofferPeriod is how often an offer that the servers did not accept is made again.
const reofferPeriod = 30 * time.Second

// teller keeps the servers told of what the node offers, and of what has become of its sessions.
type teller struct {
	*agent
	// offered is the last offer that the servers answered, and problem is why they did not accept it.
	offered *wire.RegisterRequest
	problem string
}

func (t *teller) run(ctx context.Context) error {
	reoffer := time.NewTicker(reofferPeriod)
	defer reoffer.Stop()
	for {
		select {
		case <-t.reconciler.News():
		case <-reoffer.C:
		case <-ctx.Done():
			return nil
		}
		if err := t.retry(ctx, "report", t.tell); err != nil {
			return err
		}
	}
}

// tell sends a new offer ahead of the endings that it caused. Otherwise the servers would give the
// freed core, which is no longer there, to the next session.
func (t *teller) tell(ctx context.Context) error {
	report := t.reconciler.Report()
	if t.offer.Load() != t.offered {
		if err := t.register(ctx); err != nil {
			return err
		}
	}
	if _, err := t.servers.Report(ctx, report); err != nil || t.problem == "" {
		return err
	}
	// The sessions that stood in the offer's way may just have ended.
	return t.register(ctx)
}

// report is all that a revoked node may still do.
func (t *teller) report(ctx context.Context) error {
	_, err := t.servers.Report(ctx, t.reconciler.Report())
	return err
}

func (t *teller) register(ctx context.Context) error {
	offer := t.offer.Load()
	response, err := t.servers.Register(ctx, offer)
	if err != nil {
		return err
	}
	if problem := response.GetProblem(); problem != "" && problem != t.problem {
		t.Log.Warn().Str("problem", problem).Msg("the servers did not accept this node's capacity")
	}
	t.offered, t.problem = offer, response.GetProblem()
	t.monitor.refusal.Store(t.problem)
	return nil
}

func (a *agent) retry(ctx context.Context, action string, attempt func(context.Context) error) error {
	return lease.RetryCall(ctx, a.Log, action, attempt)
}
