package cli

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

var acknowledged = time.Date(2020, 1, 2, 3, 4, 5, 1, time.UTC)

// act confirms on node n1, and on n2 too unless the reason is "cut-off".
func (f *fakeFleet) act(action string, request *pb.StopRequest) (*pb.Receipt, error) {
	reachable := request.Reason != "cut-off"
	receipt := &pb.Receipt{
		Id: "r1", Action: action, Scope: request.Scope, Confirmed: reachable, Sessions: 3, Who: "ana", Reason: request.Reason,
		AcknowledgedAt: timestamppb.New(acknowledged), Deadline: timestamppb.New(acknowledged.Add(12 * time.Second)),
		Parties: []*pb.Party{
			{Kind: "node", Name: "n2", Sessions: 1, Confirmed: reachable},
			{Kind: "node", Name: "n1", Sessions: 2, Confirmed: true, ConfirmedAfter: durationpb.New(12345 * time.Microsecond)},
		},
	}
	f.update(func() {
		if action == api.ActionResume {
			receipt.Freed, receipt.Rate, receipt.DryRun = 3, request.Rate, request.DryRun
			for _, hold := range f.holds {
				if proto.Equal(hold.Scope, request.Scope) && hold.Kind != api.HoldLocal {
					receipt.Lifted = append(receipt.Lifted, hold)
				} else {
					receipt.Remaining = append(receipt.Remaining, hold)
				}
			}
			if !request.DryRun {
				f.holds = receipt.Remaining
			}
		} else {
			receipt.Hold = &pb.Hold{Id: "h1", Scope: request.Scope, Action: action, Kind: "operator", Who: "ana", Reason: request.Reason}
			f.holds = append(f.holds, receipt.Hold)
		}
	})
	return receipt, nil
}

func (f *fakeFleet) Pause(_ context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return f.act(api.ActionPause, request)
}

func (f *fakeFleet) Resume(_ context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return f.act(api.ActionResume, request)
}

func (f *fakeFleet) Revoke(_ context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return f.act(api.ActionRevoke, request)
}

// leaderless stands for a receipt while there is no leader to ask.
var leaderless = &pb.Receipt{}

// GetReceipt waits for the test to say how the stop turned out.
func (f *fakeFleet) GetReceipt(ctx context.Context, _ *pb.GetReceiptRequest) (receipt *pb.Receipt, err error) {
	err = f.until(ctx, func() bool { receipt = f.receipt; return receipt != nil })
	if receipt == leaderless {
		return nil, transport.Errorf(connect.CodeUnavailable, "leadership was lost")
	}
	return receipt, err
}

func (f *fakeFleet) ListHolds(context.Context, *pb.ListHoldsRequest) (*pb.ListHoldsResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return &pb.ListHoldsResponse{Holds: f.holds}, nil
}

func TestEveryScopeCanBeStopped(t *testing.T) {
	f := newFakeFleet(t)
	for kind, name := range map[string]string{"session": "s1", "pool": "acme/web", "tenant": "acme", "node": "n1", "fleet": ""} {
		for _, action := range []string{"pause", "revoke", "resume"} {
			receipt := f.command(strings.Join([]string{kind, action, name, "--yes --reason why --json"}, " ")).exits(0).stdout.String()
			contains(t, receipt, `"action": "`+action+`"`, `"confirmed": true`)
			equal(t, awaitRequest[*pb.StopRequest](f),
				&pb.StopRequest{Scope: &pb.Scope{Kind: kind, Name: name}, Reason: "why", Wait: durationpb.New(firstWait)},
				protocmp.Transform(), protocmp.IgnoreFields(&pb.StopRequest{}, "idempotency_key"))
		}
	}
}

func TestUnconfirmedPauseFails(t *testing.T) {
	f := newFakeFleet(t)
	f.command("pool pause acme/web --reason cut-off --no-wait").exits(1, "not confirmed by node n2", "bulkhead receipt show r1").prints(`UNCONFIRMED: pause of pool acme/web, by node n2

Receipt:       r1
Sessions:      3
Acknowledged:  2020-01-02T03:04:05Z
Deadline:      2020-01-02T03:04:18Z (passed)
Hold:          h1
By:            ana
Reason:        cut-off

PARTY    SESSIONS  STATUS
node n1  2         confirmed after 12.3ms
node n2  1         UNCONFIRMED, deadline 2020-01-02T03:04:18Z (passed)

Sessions on an unconfirmed node may run until the deadline.
By then its lease has ended and, if the host is honest, they are frozen.
`)
}

func TestPauseNamesTheMissingAtOnceAndWaitsForThem(t *testing.T) {
	for outcome, exitCode := range map[string]int{"back": 0, "cut-off": 1} {
		t.Run(outcome, func(t *testing.T) {
			f := newFakeFleet(t)
			pause := f.command("fleet pause --reason cut-off").start()
			pause.stderr.await(t, "waiting for node n2 until the deadline, 2020-01-02T03:04:18Z")
			equal(t, awaitRequest[*pb.GetReceiptRequest](f), &pb.GetReceiptRequest{Id: "r1"}, protocmp.Transform())
			final, _ := f.act(api.ActionPause, &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeFleet}, Reason: outcome})
			f.update(func() { f.receipt = final })
			receipt := pause.exits(exitCode).stdout.String()
			equal(t, strings.Contains(receipt, "UNCONFIRMED"), exitCode != 0)

			f.command("receipt show r1").exits(0).prints(receipt)
			equal(t, awaitRequest[*pb.GetReceiptRequest](f).Wait, durationpb.New(0), protocmp.Transform())
		})
	}
}

func TestAStopGoesOnWaitingThroughAFailover(t *testing.T) {
	f := newFakeFleet(t)
	f.update(func() { f.receipt = leaderless })
	pause := f.command("fleet pause --reason cut-off").start()
	testkit.Eventually(t, func() error {
		if len(requestsOf[*pb.GetReceiptRequest](f)) < 3 {
			return errors.New("it has not asked again")
		}
		return nil
	})
	final, _ := f.act(api.ActionPause, &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeFleet}})
	f.update(func() { f.receipt = final })
	pause.exits(0)
	equal(t, len(requestsOf[*pb.StopRequest](f)), 1)
}

func TestResumeSaysWhatStillHolds(t *testing.T) {
	f := newFakeFleet(t)
	f.command("tenant pause acme --reason audit").exits(0)
	f.command("pool pause acme/web").exits(0)
	contains(t, f.command("pool resume acme/web").exits(0).stdout.String(),
		"Confirmed: resume of pool acme/web\n", "Lifted:\n", "STILL HELD by:\n", "To lift: bulkhead tenant resume acme\n")
	contains(t, f.command("pool resume acme/web").exits(0).stdout.String(), "Nothing to lift")
	f.command("hold list").exits(0).prints(`HOLD  ACTION  SCOPE        KIND      BY   SINCE  REASON
h1    pause   tenant acme  operator  ana  -      audit
`)
}

func TestRevokeNeedsConfirmation(t *testing.T) {
	f := newFakeFleet(t)
	f.command("pool revoke acme/web").input("acme/web\n").exits(1, "add --yes")
	f.command("pool revoke acme/web").typing("y").exits(1, `Type "acme/web"`, "nothing was revoked")
	f.command("fleet revoke").typing("").exits(1, "nothing was revoked")
	equal(t, len(requestsOf[*pb.StopRequest](f)), 0)

	f.command("pool revoke acme/web").typing("acme/web").exits(0)
	f.command("fleet revoke").typing("fleet").exits(0)
	equal(t, len(requestsOf[*pb.StopRequest](f)), 2)
}
