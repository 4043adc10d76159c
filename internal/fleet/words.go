package fleet

import (
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// The API's words of each kind, in the order that people are shown them. Callers must not change them.
var (
	LiveStates    = []string{api.SessionPending, api.SessionStarting, api.SessionRunning, api.SessionParked, api.SessionPaused, api.SessionStopping}
	EndStates     = []string{api.SessionExited, api.SessionFailed, api.SessionRevoked, api.SessionLost}
	SessionStates = slices.Concat(LiveStates, EndStates)
	NodeStates    = []string{
		api.NodeReady, api.NodeUnfit, api.NodeUnreachable, api.NodeDraining, api.NodeDrained, api.NodeReleasing,
		api.NodeSuspended, api.NodePaused, api.NodeRevoked,
	}
	ScopeKinds    = []string{api.ScopeSession, api.ScopePool, api.ScopeTenant, api.ScopeNode, api.ScopeFleet}
	Sensitivities = []string{string(placement.Public), string(placement.Internal), string(placement.Confidential), string(placement.Restricted)}
)
