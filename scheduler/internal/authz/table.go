package authz

import (
	"github.com/bulkhead-fleet/bulkhead/api"
	public "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	private "github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

// Role is what a caller is allowed to be.
type Role string

const (
	// Anonymous presented no credential.
	Anonymous Role = "anonymous"
	// Operator holds a token that may do everything but act as a node or a server.
	Operator Role = api.RoleOperator
	// OnCall reads, pauses and resumes anything.
	OnCall Role = api.RoleOnCall
	// TenantAdmin runs one tenant, within what an operator has set.
	TenantAdmin Role = api.RoleTenantAdmin
	// Harness runs sessions in named pools.
	Harness Role = api.RoleHarness
	// Stopper only pauses.
	Stopper Role = api.RoleStopper
	// Auditor only reads.
	Auditor Role = api.RoleAuditor
	// Verifier is a destination, which asks whether to accept sessions' identities.
	Verifier Role = api.RoleVerifier
	// Node presented the certificate of a node in good standing.
	Node Role = "node"
	// Gateway presented the certificate of a gateway that is not revoked.
	Gateway Role = "gateway"
	// Server presented the certificate of one of the fleet's servers.
	Server Role = "server"
	// revokedNode is a revoked node that has yet to confirm that its sessions are gone.
	revokedNode Role = "revoked node"
)

// rule says who may call a procedure. The handlers then confine a token to its tenant and pools,
// and a node to its own sessions.
type rule struct {
	roles []Role
	// fleetWide refuses a tenant's token, whatever its role.
	fleetWide bool
	// whileSuspended admits a token that may have been revoked: a pause too many is better than one too few.
	whileSuspended bool
	// driver confines a node to what Nomad's task driver needs.
	driver bool
}

func only(roles ...Role) rule { return rule{roles: roles} }

var (
	operators    = only(Operator)
	admins       = only(Operator, TenantAdmin)
	runners      = only(Operator, TenantAdmin, Harness)
	readers      = only(Operator, OnCall, TenantAdmin, Harness, Auditor)
	fleetReaders = rule{roles: []Role{Operator, OnCall, Auditor}, fleetWide: true}
	pausers      = rule{roles: []Role{Operator, OnCall, TenantAdmin, Harness, Stopper}, whileSuspended: true}
	anyToken     = rule{roles: []Role{Operator, OnCall, TenantAdmin, Harness, Stopper, Auditor}, whileSuspended: true}
	everyone     = rule{roles: append([]Role{Anonymous, Node, Gateway, Verifier}, anyToken.roles...), whileSuspended: true}
	nodes        = only(Node)
	holders      = only(Node, Gateway)
	supervisors  = only(Operator, OnCall, TenantAdmin)
)

// CallersOf returns the roles that may call a procedure, and whether it refuses a tenant's token.
func CallersOf(procedure string) (roles []Role, fleetWide bool) {
	return table[procedure].roles, table[procedure].fleetWide
}

// table says who may call what. A procedure that is not here is refused to all.
var table = map[string]rule{
	public.FleetServiceApplyProcedure:        admins,
	public.FleetServiceGetFleetProcedure:     readers,
	public.FleetServiceDeletePoolProcedure:   admins,
	public.FleetServiceDeleteTenantProcedure: operators,

	public.FleetServiceGetFleetStatusProcedure: readers,

	public.SessionServiceCreateSessionsProcedure: runners,
	public.SessionServiceGetSessionProcedure:     readers.orDriver(),
	public.SessionServiceListSessionsProcedure:   readers,
	public.SessionServiceWatchSessionsProcedure:  readers.orDriver(),
	public.SessionServiceExplainSessionProcedure: readers,
	public.SessionServiceListWarmPoolsProcedure:  readers,
	public.SessionServiceStopSessionProcedure:    runners.orDriver(),

	public.GuestServiceStartProcessProcedure:   runners.orDriver(),
	public.GuestServiceAttachProcessProcedure:  runners.orDriver(),
	public.GuestServiceWriteStdinProcedure:     runners.orDriver(),
	public.GuestServiceSignalProcessProcedure:  runners.orDriver(),
	public.GuestServiceResizeTerminalProcedure: runners.orDriver(),
	public.GuestServiceUploadProcedure:         runners,
	public.GuestServiceDownloadProcedure:       runners,
	public.GuestServiceForwardProcedure:        runners,
	public.GuestServiceWakeProcedure:           runners,

	public.SessionServiceSetSessionTimeoutProcedure: runners,

	public.GuestServiceListProcessesProcedure: runners,
	public.GuestServiceReadFileProcedure:      runners,
	public.GuestServiceWriteFileProcedure:     runners,
	public.GuestServiceStatFileProcedure:      runners,
	public.GuestServiceListDirectoryProcedure: runners,
	public.GuestServiceMakeDirectoryProcedure: runners,
	public.GuestServiceMoveFileProcedure:      runners,
	public.GuestServiceRemoveFileProcedure:    runners,

	// A harness never reviews, and so never gets a flagged artifact.
	public.ArtifactServiceListArtifactsProcedure:           readers,
	public.ArtifactServiceGetArtifactProcedure:             readers,
	public.ArtifactServiceApproveArtifactProcedure:         admins,
	public.ArtifactServiceRejectArtifactProcedure:          admins,
	public.ArtifactContentServiceDownloadArtifactProcedure: runners,

	// A capture has a session's memory. Whoever is investigated must not be able to delete it.
	public.EvidenceServiceCaptureSessionProcedure: only(Operator, OnCall, TenantAdmin),
	public.EvidenceServiceFetchEvidenceProcedure:  only(Operator, OnCall, TenantAdmin),
	public.EvidenceServiceListEvidenceProcedure:   only(Operator, OnCall, TenantAdmin, Auditor),
	public.EvidenceServiceDeleteEvidenceProcedure: operators,

	public.ExceptionServiceListExceptionsProcedure: only(Operator, OnCall, TenantAdmin, Auditor),

	public.UsageServiceListUsageProcedure:     only(Operator, OnCall, TenantAdmin, Auditor),
	public.UsageServiceListLiveUsageProcedure: only(Operator, OnCall, TenantAdmin, Auditor),

	public.StopServicePauseProcedure:        pausers,
	public.StopServiceRevokeProcedure:       admins,
	public.StopServiceResumeProcedure:       only(Operator, OnCall, TenantAdmin, Harness),
	public.StopServiceGetReceiptProcedure:   anyToken,
	public.StopServiceListReceiptsProcedure: readers,
	public.StopServiceListHoldsProcedure:    readers,

	// A harness sees only what it, or a session of its pools, has asked for.
	public.ApprovalServiceSuperviseProcedure:      supervisors,
	public.ApprovalServiceUnsuperviseProcedure:    supervisors,
	public.ApprovalServiceApproveProcedure:        supervisors,
	public.ApprovalServiceDenyProcedure:           supervisors,
	public.ApprovalServiceListApprovalsProcedure:  only(Operator, OnCall, TenantAdmin, Harness),
	public.ApprovalServiceWatchApprovalsProcedure: only(Operator, OnCall, TenantAdmin, Harness),
	public.ApprovalServiceGetApprovalProcedure:    only(Operator, OnCall, TenantAdmin, Harness),
	private.AskServiceAskProcedure:                only(Gateway, Server),

	public.NodeServiceCreateJoinTokenProcedure: operators,
	public.NodeServiceListJoinTokensProcedure:  fleetReaders,
	public.NodeServiceRevokeJoinTokenProcedure: operators,
	public.NodeServiceGetNodeProcedure:         fleetReaders.orDriver(),
	public.NodeServiceListNodesProcedure:       fleetReaders,
	public.NodeServiceRemoveNodeProcedure:      operators,
	public.NodeServiceDrainNodeProcedure:       operators,
	public.NodeServiceCancelDrainProcedure:     operators,
	public.NodeServiceReleaseNodeProcedure:     operators,

	public.GatewayServiceCreateGatewayTokenProcedure: operators,
	public.GatewayServiceListGatewaysProcedure:       fleetReaders,
	public.GatewayServiceDrainGatewayProcedure:       operators,
	public.GatewayServiceConfirmGatewayProcedure:     operators,
	public.GatewayServiceRevokeGatewayProcedure:      operators,
	public.GatewayServiceRemoveGatewayProcedure:      operators,

	// A harness reaches only the secrets of its own sessions.
	public.SecretServicePutSecretProcedure:    runners,
	public.SecretServiceListSecretsProcedure:  only(Operator, TenantAdmin, Harness, Auditor),
	public.SecretServiceDeleteSecretProcedure: runners,

	public.IdentityServiceIssueX509SVIDProcedure:    only(Operator, TenantAdmin, Node, Gateway),
	public.IdentityServiceIssueJWTSVIDProcedure:     only(Operator, TenantAdmin, Node, Gateway),
	public.IdentityServiceIntrospectProcedure:       only(Operator, TenantAdmin, Verifier),
	public.IdentityServiceWatchRevocationsProcedure: only(Operator, TenantAdmin, Verifier),
	public.IdentityServiceRotateKeysProcedure:       operators,
	public.IdentityServiceGetBundleProcedure:        everyone,

	public.TokenServiceCreateTokenProcedure:  admins,
	public.TokenServiceListTokensProcedure:   only(Operator, OnCall, TenantAdmin, Auditor),
	public.TokenServiceRevokeTokenProcedure:  admins,
	public.TokenServiceConfirmTokenProcedure: operators,
	public.TokenServiceGetOwnTokenProcedure:  {roles: append([]Role{Verifier}, anyToken.roles...), whileSuspended: true},

	public.ServerServiceListServersProcedure:        fleetReaders,
	public.ServerServiceCreateServerTokenProcedure:  operators,
	public.ServerServiceRemoveServerProcedure:       operators,
	public.ServerServiceTransferLeadershipProcedure: operators,

	public.DrillServiceRecordDrillProcedure:    operators,
	public.DrillServiceGetDrillStatusProcedure: readers,

	public.RecoveryServiceBackupProcedure:      operators,
	public.RecoveryServiceConfirmNodeProcedure: operators,

	private.NomadServiceAdmitTaskProcedure: only().orDriver(),

	// A chain has every tenant's events in it.
	public.AuditServiceSearchAuditProcedure:        readers,
	public.AuditServiceTailAuditProcedure:          readers,
	public.AuditServiceExportAuditProcedure:        fleetReaders,
	public.AuditServiceCheckAuditManifestProcedure: fleetReaders,

	private.TrailServiceShipTrailProcedure:          only(Node, Gateway, Server),
	private.TrailCopyServiceListTrailHeadsProcedure: only(Server),
	private.TrailCopyServicePutTrailProcedure:       only(Server),
	private.TrailCopyServiceGetTrailProcedure:       only(Server),

	private.RescueServiceRescueProcedure: only(Server),

	// The server token is in the request.
	private.PeerServiceAdmitProcedure:     only(Anonymous),
	private.PeerServiceStatusProcedure:    only(Server),
	private.PeerServiceReadIndexProcedure: only(Server),

	// The join token is in the request, and the state machine checks it.
	private.SyncServiceJoinProcedure:             only(Anonymous),
	private.SyncServiceRenewCertificateProcedure: holders,
	private.SyncServiceRegisterProcedure:         holders,
	private.SyncServiceFollowProcedure:           holders,
	private.SyncServiceRenewProcedure:            holders,
	private.SyncServiceReportProcedure:           only(Node, revokedNode, Gateway),
	private.SyncServiceConfirmErasureProcedure:   nodes,
}
