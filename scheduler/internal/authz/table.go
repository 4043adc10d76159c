package authz

import (
	public "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	private "github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

// Role is what a caller is allowed to be.
type Role string

const (
	// Anonymous presented no credential.
	Anonymous Role = "anonymous"
	// Operator holds a token that may do everything but act as a node.
	Operator Role = "operator"
	// Node presented the certificate of a node in good standing.
	Node Role = "node"
	// Server presented the certificate of one of the fleet's servers.
	Server Role = "server"
	// revokedNode is a revoked node that has yet to confirm that its sessions are gone.
	revokedNode Role = "revoked node"
)

var (
	everyone  = []Role{Anonymous, Operator, Node}
	operators = []Role{Operator}
	nodes     = []Role{Node}
	// The handlers confine a node to its own sessions.
	operatorsAndNodes = []Role{Operator, Node}
)

// table says who may call what. A procedure that is not here is refused to all.
var table = map[string][]Role{
	public.FleetServiceApplyProcedure:        operators,
	public.FleetServiceGetFleetProcedure:     operators,
	public.FleetServiceDeletePoolProcedure:   operators,
	public.FleetServiceDeleteTenantProcedure: operators,

	public.SessionServiceCreateSessionsProcedure: operators,
	public.SessionServiceGetSessionProcedure:     operators,
	public.SessionServiceListSessionsProcedure:   operators,
	public.SessionServiceWatchSessionsProcedure:  operators,
	public.SessionServiceExplainSessionProcedure: operators,
	public.SessionServiceStopSessionProcedure:    operators,

	public.GuestServiceStartProcessProcedure:   operators,
	public.GuestServiceAttachProcessProcedure:  operators,
	public.GuestServiceWriteStdinProcedure:     operators,
	public.GuestServiceSignalProcessProcedure:  operators,
	public.GuestServiceResizeTerminalProcedure: operators,
	public.GuestServiceUploadProcedure:         operators,
	public.GuestServiceDownloadProcedure:       operators,
	public.GuestServiceForwardProcedure:        operators,

	public.StopServicePauseProcedure:      operators,
	public.StopServiceRevokeProcedure:     operators,
	public.StopServiceResumeProcedure:     operators,
	public.StopServiceGetReceiptProcedure: operators,
	public.StopServiceListHoldsProcedure:  operators,

	public.NodeServiceCreateJoinTokenProcedure: operators,
	public.NodeServiceGetNodeProcedure:         operators,
	public.NodeServiceListNodesProcedure:       operators,
	public.NodeServiceRemoveNodeProcedure:      operators,
	public.NodeServiceDrainNodeProcedure:       operators,
	public.NodeServiceCancelDrainProcedure:     operators,
	public.NodeServiceReleaseNodeProcedure:     operators,

	public.IdentityServiceIssueX509SVIDProcedure: operatorsAndNodes,
	public.IdentityServiceIssueJWTSVIDProcedure:  operatorsAndNodes,
	public.IdentityServiceGetBundleProcedure:     everyone,

	public.StopServiceListReceiptsProcedure:         operators,
	public.NodeServiceListJoinTokensProcedure:       operators,
	public.NodeServiceRevokeJoinTokenProcedure:      operators,
	public.TokenServiceCreateTokenProcedure:         operators,
	public.TokenServiceListTokensProcedure:          operators,
	public.TokenServiceRevokeTokenProcedure:         operators,
	public.TokenServiceConfirmTokenProcedure:        operators,
	public.TokenServiceGetOwnTokenProcedure:         operators,
	public.ServerServiceListServersProcedure:        operators,
	public.ServerServiceCreateServerTokenProcedure:  operators,
	public.ServerServiceRemoveServerProcedure:       operators,
	public.ServerServiceTransferLeadershipProcedure: operators,
	public.RecoveryServiceBackupProcedure:           operators,
	public.RecoveryServiceConfirmNodeProcedure:      operators,

	// The server token is in the request.
	private.PeerServiceAdmitProcedure:     {Anonymous},
	private.PeerServiceStatusProcedure:    {Server},
	private.PeerServiceReadIndexProcedure: {Server},

	private.SyncServiceRenewCertificateProcedure: nodes,
	// The join token is in the request, and the state machine checks it.
	private.SyncServiceJoinProcedure:           {Anonymous},
	private.SyncServiceRegisterProcedure:       nodes,
	private.SyncServiceFollowProcedure:         nodes,
	private.SyncServiceRenewProcedure:          nodes,
	private.SyncServiceReportProcedure:         {Node, revokedNode},
	private.SyncServiceConfirmErasureProcedure: nodes,
}
