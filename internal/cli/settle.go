package cli

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const (
	// firstWait is long enough for healthy nodes to confirm, and short enough to name the others at once.
	firstWait = time.Second
	askAgain  = 250 * time.Millisecond
)

type stopCall = func(context.Context, *pb.StopRequest) (*pb.Receipt, error)

// order sends a stop. If no answer comes, it says that the stop is in doubt.
func (a *app) order(ctx context.Context, action string, call stopCall, request *pb.StopRequest) (*pb.Receipt, error) {
	defer a.showProgress(ctx, saying("asking for the "+action+" of "+formatScope(request.Scope)))()
	receipt, err := call(ctx, request)
	if isOutage(err) && !request.DryRun {
		return nil, fmt.Errorf("the %s was not acknowledged and may not have happened: %w", action, err)
	}
	return receipt, err
}

// settle prints a receipt, having waited for its missing parties if asked to, and fails unless it is confirmed.
func (a *app) settle(ctx context.Context, receipt *pb.Receipt, wait bool) error {
	if wait && !receipt.Confirmed {
		a.notef("the %s is recorded as receipt %s; waiting for %s until the deadline, %s",
			receipt.Action, receipt.Id, unconfirmedParties(receipt), formatDeadline(receipt))
		// The stop stands even if the server is lost now, so the receipt in hand is still worth printing.
		if final, err := a.awaitReceipt(ctx, receipt); err != nil {
			a.report(fmt.Errorf("cannot wait for confirmations: %w", err))
		} else {
			receipt = final
		}
	}
	if err := a.printReceipt(receipt); err != nil {
		return err
	}
	if !receipt.Confirmed {
		return fmt.Errorf("the %s is not confirmed by %s; check again with `bulkhead receipt show %s`",
			receipt.Action, unconfirmedParties(receipt), receipt.Id)
	}
	return nil
}

// awaitReceipt outlasts any number of failovers, for as long as the deadline could still be ahead.
func (a *app) awaitReceipt(ctx context.Context, receipt *pb.Receipt) (*pb.Receipt, error) {
	defer a.showProgress(ctx, a.countConfirmations(receipt))()
	giveUp := time.Now().Add(receipt.Deadline.AsTime().Sub(receipt.AcknowledgedAt.AsTime()))
	for {
		final, err := a.client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: receipt.Id})
		if !isOutage(err) || time.Now().After(giveUp) {
			return final, err
		}
		if !sleep(ctx, askAgain) {
			return nil, err
		}
	}
}

// countConfirmations describes a receipt as the servers last showed it.
func (a *app) countConfirmations(receipt *pb.Receipt) func(context.Context) string {
	return func(ctx context.Context) string {
		ctx, cancel := context.WithTimeout(ctx, firstWait)
		defer cancel()
		if latest, err := a.client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: receipt.Id, Wait: durationpb.New(0)}); err == nil {
			receipt = latest
		}
		confirmed := 0
		for _, party := range receipt.Parties {
			if party.Confirmed {
				confirmed++
			}
		}
		return fmt.Sprintf("%d of %d have confirmed the %s; deadline %s", confirmed, len(receipt.Parties), receipt.Action, formatDeadline(receipt))
	}
}
