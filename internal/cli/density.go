package cli

import (
	"context"
	"fmt"
	"sync"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) wakeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "wake ID...",
		Short: "Give parked sessions cores again, and wait until they run",
		Long: `Give parked sessions cores again, one after another, and wait until each runs.

A session that runs already starts its idle time afresh. Waking lifts no hold.`,
		Example: "  bulkhead session wake " + exampleID,
		Args:    takes("ID..."),
		RunE: a.online(func(ctx context.Context, ids []string) error {
			var result error
			for _, id := range ids {
				session, err := a.wake(ctx, id)
				if err != nil {
					a.report(fmt.Errorf("%s: %w", id, err))
					result = exitStatus(exitFailure)
				} else if err := a.printItem(session, func(p *page) { p.linef("%s %s", session.Id, formatOutcome(session)) }); err != nil {
					return err
				}
			}
			return result
		}),
	}
}

func (a *app) wake(ctx context.Context, id string) (*pb.Session, error) {
	if err := a.awaitStart(ctx, id); err != nil {
		return nil, err
	}
	defer a.explainWake(ctx, id)()
	if _, err := a.client.Guest.Wake(ctx, &pb.WakeRequest{Session: id}); err != nil {
		return nil, err
	}
	return a.getSession(ctx, id)
}

func (a *app) poolWarmCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "warm [TENANT/POOL]",
		Short:   "Show the VMs that are booted ahead, and why a pool lacks any",
		Example: "  bulkhead pool warm acme/triage",
		Args:    takes("[TENANT/POOL]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			request := &pb.ListWarmPoolsRequest{}
			if len(args) > 0 {
				request.Pool = args[0]
			}
			response, err := a.client.Sessions.ListWarmPools(ctx, request)
			if err != nil {
				return err
			}
			return a.print(response, func(p *page) {
				renderWarmPools(p, response.Pools)
				if request.Pool != "" && len(response.Pools) == 1 {
					renderWarmVMs(p, response.Pools[0].Vms)
				}
			})
		}),
	}
}

func renderWarmPools(p *page, pools []*pb.WarmPool) {
	p.row("POOL", "WANTED", "READY", "BOOTING", "RETIRING", "PROBLEM")
	for _, pool := range pools {
		count := map[string]int{}
		for _, vm := range pool.Vms {
			count[vm.State]++
		}
		p.row(pool.Pool, pool.Wanted, count[api.WarmReady], count[api.WarmBooting], count[api.WarmRetiring], pool.Problem)
	}
}

func renderWarmVMs(p *page, vms []*pb.WarmVM) {
	if len(vms) == 0 {
		return
	}
	p.gap()
	p.row("VM", "STATE", "NODE", "CPUS", "AGE")
	for _, vm := range vms {
		p.row(vm.Id, vm.State, vm.Node, formatCPUs(vm.Cpus), formatAge(vm.CreatedAt))
	}
}

// explainWake says why a call on a parked session waits for cores, until the session runs or stop is called.
func (a *app) explainWake(ctx context.Context, id string) (stop func()) {
	if !a.explainingWake.TryLock() { // Of the connections that are forwarded, one speaks for all.
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	var explainer sync.WaitGroup
	explainer.Go(func() {
		defer a.explainingWake.Unlock()
		a.explainWhile(ctx, id, func(explanation *pb.Explanation) (waits, over bool) {
			if explanation.State != api.SessionParked {
				return false, true
			}
			session, _ := a.getSession(ctx, id) // No answer says nothing.
			return session.GetWaking() && session.GetState() == api.SessionParked, false
		})
	})
	return func() {
		cancel()
		explainer.Wait()
	}
}

// formatParked is empty for a session that is not parked.
func formatParked(session *pb.Session) string {
	switch {
	case session.ParkedAt == nil:
		return ""
	case session.Waking:
		return "since " + formatTime(session.ParkedAt) + ", and waits for cores; `bulkhead session explain " + session.Id + "` says why"
	default:
		return "since " + formatTime(session.ParkedAt)
	}
}

func formatState(session *pb.Session) string {
	if session.Waking && session.State == api.SessionParked {
		return "parked (waking)"
	}
	return session.State
}
