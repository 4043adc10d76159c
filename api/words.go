package api

import (
	"errors"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// The states of a session.
const (
	SessionPending  = "pending"
	SessionStarting = "starting"
	SessionRunning  = "running"
	SessionParked   = "parked"
	SessionPaused   = "paused"
	SessionStopping = "stopping"
	SessionExited   = "exited"
	SessionFailed   = "failed"
	SessionRevoked  = "revoked"
	SessionLost     = "lost"
)

// Ended reports whether a session in this state will never run again.
func Ended(state string) bool {
	return state == SessionExited || state == SessionFailed || state == SessionRevoked || state == SessionLost
}

// The kinds of file in a guest.
const (
	FileRegular   = "regular"
	FileDirectory = "directory"
	FileOther     = "other"
)

// The states of a warm VM.
const (
	WarmBooting  = "booting"
	WarmReady    = "ready"
	WarmRetiring = "retiring"
)

// The states of a node or a gateway. Only a ready one is given work.
const (
	NodeReady       = "ready"
	NodeUnfit       = "unfit"
	NodeUnreachable = "unreachable"
	NodeDraining    = "draining"
	NodeDrained     = "drained"
	NodeReleasing   = "releasing"
	NodeSuspended   = "suspended"
	NodePaused      = "paused"
	NodeRevoked     = "revoked"
)

// The kinds of scope that a stop can cover.
const (
	ScopeSession = "session"
	ScopePool    = "pool"
	ScopeTenant  = "tenant"
	ScopeNode    = "node"
	ScopeFleet   = "fleet"
)

// The kinds of party to a receipt.
const (
	PartyNode    = "node"
	PartyGateway = "gateway"
)

// The actions of holds and receipts.
const (
	ActionPause  = "pause"
	ActionRevoke = "revoke"
	ActionResume = "resume"
)

// The kinds of hold, which say what placed one and so who may lift it.
const (
	HoldOperator = "operator"
	HoldTenant   = "tenant"
	HoldHarness  = "harness"
	HoldTripwire = "tripwire"
	HoldLocal    = "local"
	HoldRestore  = "restore"
	HoldRamp     = "ramp"
)

// What a node that has lost its lease does with a pool's VMs.
const (
	OnDisconnectFreeze      = "freeze"
	OnDisconnectKeepRunning = "keep_running"
)

// The roles of tokens.
const (
	RoleOperator    = "operator"
	RoleOnCall      = "on-call"
	RoleTenantAdmin = "tenant-admin"
	RoleHarness     = "harness"
	RoleStopper     = "stopper"
	RoleAuditor     = "auditor"
	RoleVerifier    = "verifier"
)

// The states of a token.
const (
	TokenActive    = "active"
	TokenExpired   = "expired"
	TokenSuspended = "suspended"
)

// The states of a server.
const (
	ServerLeader      = "leader"
	ServerFollower    = "follower"
	ServerCandidate   = "candidate"
	ServerJoining     = "joining"
	ServerUnreachable = "unreachable"
)

// How a session is isolated from its host, strongest first. Only KVM is a security boundary.
const (
	IsolationKVM      = "kvm"
	IsolationEmulated = "emulated"
	IsolationProcess  = "process"
)

// MainProcess is the id of a session's own command.
const MainProcess = "main"

// MaxChunkBytes is the most data that one stdin, upload or forward message may carry.
const MaxChunkBytes = 256 << 10

// MaxSecretBytes is the longest value that a secret may have.
const MaxSecretBytes = 8 << 10

// The kinds of a UsageRecord.
const (
	UsageFinal   = "final"
	UsageTraffic = "traffic"
	UsageLive    = "live"
)

// The reasons of a Refusal.
const (
	RefusalHeld           = "held"
	RefusalQueueFull      = "queue_full"
	RefusalOverQuota      = "over_quota"
	RefusalKeyReused      = "key_reused"
	RefusalInUse          = "in_use"
	RefusalNotRunning     = "not_running"
	RefusalNotGranted     = "not_granted"
	RefusalNodeRevoked    = "node_revoked"
	RefusalNodeDraining   = "node_draining"
	RefusalNotDrained     = "not_drained"
	RefusalNodeReleasing  = "node_releasing"
	RefusalRateLimited    = "rate_limited"
	RefusalUpgradePending = "upgrade_pending"
	RefusalDrillRequired  = "drill_required"
	RefusalDrillStale     = "drill_stale"
	RefusalUsageGap       = "usage_gap"
	// RefusalNoLeader means that the call was not attempted, so that any call may be repeated after it.
	RefusalNoLeader = "no_leader"
)

// RefusalOf returns the typed refusal that err carries, or nil.
func RefusalOf(err error) *pb.Refusal {
	failure, ok := errors.AsType[*connect.Error](err)
	if !ok {
		return nil
	}
	for _, detail := range failure.Details() {
		if value, err := detail.Value(); err == nil {
			if refusal, ok := value.(*pb.Refusal); ok {
				return refusal
			}
		}
	}
	return nil
}
