package raftstore

import (
	"errors"

	"connectrpc.com/connect"
	"github.com/hashicorp/raft"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// unavailable is the error of a write that may or may not have been applied, unless Raft says that it was not.
func unavailable(cause error) error {
	if errors.Is(cause, raft.ErrNotLeader) || errors.Is(cause, raft.ErrLeadershipTransferInProgress) {
		return NoLeader(cause.Error())
	}
	return transport.Errorf(connect.CodeUnavailable, "this server could not finish the write (%w), which may or may not have been applied", cause)
}

// NoLeader refuses a call that has not been attempted, and so is safe to repeat on any server.
func NoLeader(why string) error {
	return transport.Refuse(connect.CodeUnavailable, &pb.Refusal{Reason: api.RefusalNoLeader},
		"no leader took the call (%s); try again, or see `bulkhead server members`", why)
}
