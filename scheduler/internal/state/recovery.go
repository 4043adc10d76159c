package state

import (
	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Suspended reports whether a claimable node waits to be confirmed after a restore or recovery.
func (s *State) Suspended(*Node) bool { return false } // PLACEHOLDER

func (s *State) recover(*wire.Recover) error {
	return transport.Errorf(connect.CodeUnimplemented, "PLACEHOLDER")
}

func (s *State) raiseEpoch(*wire.RaiseEpoch) error {
	return transport.Errorf(connect.CodeUnimplemented, "PLACEHOLDER")
}

func (s *State) confirmNode(*wire.ConfirmNode) error {
	return transport.Errorf(connect.CodeUnimplemented, "PLACEHOLDER")
}
