package nodeagent

import (
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

var errReleased = errors.New("the node was released")

// releaseWatch is a lease.Holder that also listens for the order to erase the node.
type releaseWatch struct {
	lease.Holder
	released context.CancelCauseFunc
}

func (w releaseWatch) Apply(update *wire.FollowResponse) {
	w.Holder.Apply(update)
	if update.GetReleased() {
		w.released(errReleased)
	}
}

// holdLease is lease.Run that also ends, with errReleased, when the servers release the node.
func holdLease(ctx context.Context, config lease.Config) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	config.Holder = releaseWatch{config.Holder, cancel}
	err := lease.Run(ctx, config)
	if errors.Is(context.Cause(ctx), errReleased) {
		return errReleased
	}
	return err
}

// manageUntilReleased erases the node only once nothing is left running that could write to it.
func (a *agent) manageUntilReleased(ctx context.Context, machines *vm.Host) error {
	if !a.enrolment.GetReleased() {
		if err := a.manage(ctx, machines); !errors.Is(err, errReleased) {
			return err
		}
	}
	a.Log.Info().Msg("this node was released; erasing it")
	if err := a.release(ctx, machines); err != nil {
		return fmt.Errorf("%w; start the agent again to finish the release", err)
	}
	partition := wire.DecodePartition(a.enrolment.GetPartition())
	a.Log.Warn().Msgf("this node is released and erased; to join again, start the agent with a token from `bulkhead node token --partition %s`", partition)
	return nil
}

// release can be repeated from any point. The enrolment goes last, since confirming needs its key.
func (a *agent) release(ctx context.Context, machines *vm.Host) error {
	ids, err := machines.List()
	for _, id := range ids {
		err = errors.Join(err, machines.Destroy(ctx, id))
	}
	if err != nil {
		return err
	}
	a.enrolment.Released = true
	// A full disk must not stand in the way of emptying it. Until the node confirms, the servers repeat the order.
	_ = record.Save(a.layout.enrolment(), a.enrolment)
	if err := a.layout.eraseTenantData(); err != nil {
		return err
	}
	if err := record.Save(a.layout.enrolment(), a.enrolment); err != nil {
		return err
	}
	if err := a.confirmErasure(ctx); err != nil {
		return err
	}
	crashpoint.Reach("erase: confirmed")
	return durable.Remove(a.layout.enrolment())
}

func (a *agent) confirmErasure(ctx context.Context) error {
	var expired error
	err := a.retry(ctx, "confirm the erasure", func(ctx context.Context) error {
		_, err := a.servers.ConfirmErasure(ctx, &wire.ConfirmErasureRequest{})
		if expired = a.uplink.CheckExpired(err); expired != nil {
			return nil
		}
		return err
	})
	if lease.Revoked(err) { // The servers are done with this node, as they are after a confirmation whose answer was lost.
		return nil
	}
	return errors.Join(err, expired)
}
