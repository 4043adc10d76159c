package state

import (
	"context"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Result is what became of one command. A command with an error has changed nothing.
type Result struct {
	Err error
	// Sessions are the ids that a create stands for, or those of a plan that were placed.
	Sessions []string
	// Accepted counts all the parts of a plan that were.
	Accepted int
	// Stop is set for a hold that was added or lifted.
	Stop *Stop
	// Receipt is the stop's or, for a repeat, the first one's. A repeat has no Stop.
	Receipt *wire.ReceiptRecord
	// Secret is the one that was stored.
	Secret *wire.SealedSecret
	// Trips are the reported stops that were news, and the pauses of pools that followed.
	Trips []*pb.Trip
}

// Proposer commits a command to the log, and returns what applying it did.
type Proposer interface {
	Propose(context.Context, *wire.Command) (Result, error)
}

func (s *State) apply(command *wire.Command) Result {
	if bootstrap := command.GetBootstrap(); bootstrap != nil {
		return Result{Err: s.bootstrap(bootstrap)}
	}
	if s.cluster == nil {
		return Result{Err: transport.Errorf(connect.CodeUnavailable, "the fleet is not set up yet")}
	}
	var result Result
	switch kind := command.GetKind().(type) {
	case *wire.Command_SetLease:
		result.Err = s.setLease(kind.SetLease)
	case *wire.Command_SetSigningKeys:
		result.Err = s.setSigningKeys(kind.SetSigningKeys)
	case *wire.Command_SetFleet:
		result.Err = s.setFleet(kind.SetFleet)
	case *wire.Command_AddJoinGrant:
		result.Err = s.addJoinGrant(kind.AddJoinGrant)
	case *wire.Command_JoinNode:
		result.Err = s.joinNode(kind.JoinNode)
	case *wire.Command_RegisterNode:
		result.Err = s.registerNode(kind.RegisterNode)
	case *wire.Command_RemoveNode:
		result.Err = s.removeNode(kind.RemoveNode)
	case *wire.Command_DrainNode:
		result.Err = s.drainNode(kind.DrainNode)
	case *wire.Command_CancelDrain:
		result.Err = s.cancelDrain(kind.CancelDrain.GetName())
	case *wire.Command_ExpireDrain:
		s.expireDrain(kind.ExpireDrain)
	case *wire.Command_ReleaseNode:
		result.Err = s.releaseNode(kind.ReleaseNode.GetName())
	case *wire.Command_RecordErasure:
		result.Err = s.recordErasure(kind.RecordErasure)
	case *wire.Command_CreateSessions:
		result.Sessions, result.Err = s.createSessions(kind.CreateSessions)
	case *wire.Command_PlaceSessions:
		result = s.applyPlan(kind.PlaceSessions)
	case *wire.Command_ReportSessions:
		s.reportSessions(kind.ReportSessions)
	case *wire.Command_StopSession:
		result.Err = s.stopSession(kind.StopSession)
	case *wire.Command_SetTimeout:
		result.Err = s.setTimeout(kind.SetTimeout)
	case *wire.Command_AddHold:
		result = s.applyAddHold(kind.AddHold)
	case *wire.Command_LiftHolds:
		result = s.applyLiftHolds(kind.LiftHolds)
	case *wire.Command_TakeTrips:
		result.Trips = s.takeTrips(kind.TakeTrips)
	case *wire.Command_Supervise:
		result = s.supervise(kind.Supervise)
	case *wire.Command_Unsupervise:
		result = s.unsupervise(kind.Unsupervise)
	case *wire.Command_AdvanceRamp:
		s.advanceRamp(kind.AdvanceRamp)
	case *wire.Command_ConfirmReceipts:
		s.confirmReceipts(kind.ConfirmReceipts)
	case *wire.Command_LoseNode:
		s.loseNode(kind.LoseNode)
	case *wire.Command_AddToken:
		result.Err = s.addToken(kind.AddToken)
	case *wire.Command_RevokeToken:
		result.Err = s.revokeToken(kind.RevokeToken)
	case *wire.Command_ConfirmToken:
		result.Err = s.confirmToken(kind.ConfirmToken)
	case *wire.Command_RevokeJoinGrant:
		result.Err = s.revokeJoinGrant(kind.RevokeJoinGrant)
	case *wire.Command_Recover:
		result.Err = s.recover(kind.Recover)
	case *wire.Command_AddRescueToken:
		result.Err = s.addRescueToken(kind.AddRescueToken)
	case *wire.Command_RaiseEpoch:
		result.Err = s.raiseEpoch(kind.RaiseEpoch)
	case *wire.Command_ConfirmNode:
		result.Err = s.confirmNode(kind.ConfirmNode)
	case *wire.Command_AddServerGrant:
		result.Err = s.addServerGrant(kind.AddServerGrant)
	case *wire.Command_UseServerGrant:
		result.Err = s.useServerGrant(kind.UseServerGrant)
	case *wire.Command_JoinGateway:
		result.Err = s.joinGateway(kind.JoinGateway)
	case *wire.Command_ChangeGateway:
		result.Err = s.changeGateway(kind.ChangeGateway)
	case *wire.Command_CountTraffic:
		result.Err = s.countTraffic(kind.CountTraffic)
	case *wire.Command_PutSecret:
		result.Secret, result.Err = s.putSecret(kind.PutSecret)
	case *wire.Command_DeleteSecret:
		result.Err = s.deleteSecret(kind.DeleteSecret)
	case *wire.Command_RecordDrill:
		result.Err = s.recordDrill(kind.RecordDrill)
	case *wire.Command_AdmitNomadTask:
		result.Sessions, result.Err = s.admitNomadTask(kind.AdmitNomadTask)
	case *wire.Command_OrderNomadStop:
		result.Err = s.orderNomadStop(kind.OrderNomadStop)
	case *wire.Command_SettleNomadStop:
		s.settleNomadStop(kind.SettleNomadStop)
	case *wire.Command_FollowNomadDrain:
		result.Err = s.followNomadDrain(kind.FollowNomadDrain)
	case *wire.Command_ReviewArtifact:
		result.Err = s.reviewArtifact(kind.ReviewArtifact)
	case *wire.Command_AnchorTrail:
		s.anchorTrail(kind.AnchorTrail)
	case *wire.Command_RaiseLogVersion:
		s.raiseLogVersion(kind.RaiseLogVersion.GetVersion())
	}
	return result
}
