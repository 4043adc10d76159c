package cli

import (
	"cmp"
	"context"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
)

// explainedGuest says on stderr why a call into a guest takes long, if that is for want of an approval.
type explainedGuest struct {
	bulkheadv1connect.GuestServiceClient
	app *app
}

func (g explainedGuest) StartProcess(ctx context.Context, request *pb.StartProcessRequest) (*pb.StartProcessResponse, error) {
	defer g.app.startAwaitsApproval.Store(false)
	defer g.app.explainApproval(ctx, request.Session, request.Process)()
	return g.GuestServiceClient.StartProcess(ctx, request)
}

func (g explainedGuest) WriteStdin(ctx context.Context, request *pb.WriteStdinRequest) (*pb.WriteStdinResponse, error) {
	defer g.app.explainApproval(ctx, request.Session, request.Process)()
	return g.GuestServiceClient.WriteStdin(ctx, request)
}

// explainApproval asks the servers nothing unless the call turns out to be slow.
func (a *app) explainApproval(ctx context.Context, session, process string) (stop func()) {
	return inBackground(ctx, func(ctx context.Context) {
		if !sleep(ctx, a.explainEvery) {
			return
		}
		// If this fails and that lasts, the call itself fails and says why.
		for update := range a.client.WatchApprovals(ctx, &pb.ApprovalFilter{Session: session}) {
			asked, what := update.GetApproval(), "input"
			if asked.GetState() != api.ApprovalPending || cmp.Or(asked.GetExec().GetProcess(), asked.GetInput().GetProcess()) != process {
				continue
			}
			if asked.GetExec() != nil {
				what = "command"
				a.startAwaitsApproval.Store(true)
			}
			a.notef("pool %s is supervised, so this %s waits for approval until %s; someone else can run `bulkhead approval approve %s`",
				asked.Pool, what, formatTime(asked.ExpiresAt), asked.Id)
		}
	})
}
