package cli

import (
	"context"
	"strings"
	"testing"

	"google.golang.org/protobuf/testing/protocmp"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (f *fakeFleet) ListReceipts(context.Context, *pb.ListReceiptsRequest) (*pb.ListReceiptsResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return &pb.ListReceiptsResponse{Receipts: []*pb.Receipt{f.receipt}}, nil
}

func (f *fakeFleet) keepUnconfirmedReceipt(change func(cutOff, confirmed *pb.Party)) {
	receipt, _ := f.act(api.ActionPause, &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopeFleet}, Reason: "cut-off"})
	receipt.Unconfirmed = 1
	change(receipt.Parties[0], receipt.Parties[1])
	f.update(func() { f.receipt = receipt })
}

func TestAConfirmedStopPrintsItsReceiptAndDeadline(t *testing.T) {
	contains(t, newFakeFleet(t).command("fleet pause").exits(0).stdout.String(), "Receipt:       r1\n", "Deadline:      2020-01-02T03:04:18Z")
}

func TestAReceiptSaysWhatTheDeadlineDoesNotFreeze(t *testing.T) {
	f := newFakeFleet(t)
	f.keepUnconfirmedReceipt(func(cutOff, confirmed *pb.Party) {
		cutOff.KeepRunning, cutOff.Removed, confirmed.KeepRunning = 1, true, 2
	})
	contains(t, f.command("receipt show r1 --wait").exits(1, "not confirmed by node n2").stdout.String(),
		"node n1  2         confirmed after 12.3ms\n",
		"(passed); 1 will NOT be frozen by then; it has been removed\n",
		"EXCEPT that 1 session will NOT be frozen by the deadline, because of on_disconnect: keep_running.\n")

	f.keepUnconfirmedReceipt(func(_, confirmed *pb.Party) { confirmed.KeepRunning = 2 })
	equal(t, strings.Contains(f.command("receipt show r1").exits(0).stdout.String(), "NOT"), false)
}

func TestReceiptList(t *testing.T) {
	f := newFakeFleet(t)
	f.keepUnconfirmedReceipt(func(_, _ *pb.Party) {})
	f.command("receipt list").exits(0).prints(`RECEIPT  ACTION  SCOPE      SESSIONS  STATUS            BY   AT                    REASON
r1       pause   the fleet  3         UNCONFIRMED by 1  ana  2020-01-02T03:04:05Z  cut-off
`)
	f.command("receipt list pool acme/web --limit 5").exits(0)
	equal(t, awaitRequest[*pb.ListReceiptsRequest](f), &pb.ListReceiptsRequest{Scope: &pb.Scope{Kind: "pool", Name: "acme/web"}, PageSize: 5}, protocmp.Transform())
	f.command("receipt list pool acme/web extra").exits(2)
}

func TestResumeDryRunAndRate(t *testing.T) {
	f := newFakeFleet(t)
	f.command("tenant pause acme").exits(0)
	f.command("pool pause acme/web").exits(0)
	f.command("pool resume acme/web --dry-run --rate 2").exits(0).prints(`Dry run: nothing was changed

Scope:      pool acme/web
Sessions:   3
Would run:  3, at 2 a second (about 2s)

Would lift:
HOLD  ACTION  SCOPE          KIND      BY   SINCE  REASON
h1    pause   pool acme/web  operator  ana  -      -

Would STILL be held by:
HOLD  ACTION  SCOPE        KIND      BY   SINCE  REASON
h1    pause   tenant acme  operator  ana  -      -
To lift: bulkhead tenant resume acme
`)
	contains(t, f.command("pool resume acme/web --rate 2").exits(0).stdout.String(), "Under way: resume of pool acme/web", "3, at 2 a second", "Lifted:")
	f.command("pool pause acme/web --dry-run").exits(2, "--dry-run")
	f.command("pool resume acme/web --rate -1").exits(2, "--rate")
}

func TestLocalHoldsAreLiftedOnTheirHosts(t *testing.T) {
	f := newFakeFleet(t)
	for kind, name := range map[string]string{api.ScopeNode: "n1", api.ScopePool: "acme/web", api.ScopeTenant: "it's; odd"} {
		f.update(func() {
			f.holds = append(f.holds, &pb.Hold{Scope: &pb.Scope{Kind: kind, Name: name}, Kind: api.HoldLocal, Node: "n1"})
		})
	}
	contains(t, f.command("pool resume acme/web").exits(0).stdout.String(),
		"Nothing to lift: this token may lift none of the holds on pool acme/web\n", "pool acme/web on node n1",
		"To lift: bulkhead node local resume  # as root on n1\n",
		"To lift: bulkhead node local resume --pool acme/web  # as root on n1\n",
		`To lift: bulkhead node local resume --tenant 'it'\''s; odd'  # as root on n1`)
}
