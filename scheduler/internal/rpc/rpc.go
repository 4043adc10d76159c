// Package rpc serves the public API. Handlers check and bound their input, then read the state or
// propose a command; who may call them is decided earlier, in authz.
package rpc

import (
	"net/http"
	"strconv"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/approval"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/dispatch"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nomad"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/signing"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
)

// Backend is what the handlers work on.
type Backend struct {
	State      *state.Store
	Raft       *raftstore.Store
	Dispatcher *dispatch.Dispatcher
	Presence   *nodesync.Presence
	Receipts   *receipt.Book
	Keyring    *keyring.Keyring
	Keys       *signing.Keys
	Rotator    *signing.Rotator
	Settings   Settings
	// Nomad is nil in a fleet that has none.
	Nomad     *nomad.Client
	Log       zerolog.Logger
	Approvals *approval.Desk
	CA        *pki.CA
}

// Mount adds every service but the guest's to mux.
func Mount(mux *http.ServeMux, b *Backend, options connect.HandlerOption) {
	mux.Handle(bulkheadv1connect.NewFleetServiceHandler(fleetService{b}, options))
	mux.Handle(bulkheadv1connect.NewExceptionServiceHandler(exceptionService{b}, options))
	mux.Handle(bulkheadv1connect.NewSessionServiceHandler(sessionService{b}, options))
	mux.Handle(bulkheadv1connect.NewStopServiceHandler(stopService{b}, options))
	mux.Handle(bulkheadv1connect.NewNodeServiceHandler(nodeService{b}, options))
	mux.Handle(bulkheadv1connect.NewGatewayServiceHandler(gatewayService{b}, options))
	mux.Handle(bulkheadv1connect.NewArtifactServiceHandler(artifactService{b}, options))
	mux.Handle(bulkheadv1connect.NewSecretServiceHandler(secretService{b}, options))
	mux.Handle(bulkheadv1connect.NewIdentityServiceHandler(identityService{b}, options))
	mux.Handle(bulkheadv1connect.NewTokenServiceHandler(tokenService{Backend: b}, options))
	mux.Handle(bulkheadv1connect.NewUsageServiceHandler(usageService{b}, options))
	mux.Handle(bulkheadv1connect.NewDrillServiceHandler(drillService{b}, options))
	mux.Handle(bulkheadv1connect.NewRecoveryServiceHandler(recoveryService{b}, options))
	mux.Handle(bulkheadv1connect.NewApprovalServiceHandler(approvalService{b}, options))
	mux.Handle(wireconnect.NewAskServiceHandler(approvalService{b}, options))
	mux.Handle(wireconnect.NewNomadServiceHandler(&nomadService{Backend: b}, options))
	mux.Handle(wireconnect.NewRescueServiceHandler(rescueService{b}, options))
}

// newID has 80 random bits.
func newID(prefix string) string { return prefix + random.Text(16) }

func invalid(format string, args ...any) error {
	return transport.Errorf(connect.CodeInvalidArgument, format, args...)
}

func pageSize(requested uint32) int {
	if requested == 0 {
		return defaultPageSize
	}
	return int(min(requested, maxPageSize))
}

// A page token is the sequence number of the last item sent, so paging is stable while items come and go.
func pageToken(sequence uint64) string { return strconv.FormatUint(sequence, 36) }

func parsePageToken(token string) (uint64, error) {
	if token == "" {
		return 0, nil
	}
	sequence, err := strconv.ParseUint(token, 36, 64)
	if err != nil {
		return 0, invalid("page_token is not valid; pass the next_page_token of the previous page")
	}
	return sequence, nil
}

func durationOr(field string, value *durationpb.Duration, fallback, limit time.Duration) (time.Duration, error) {
	if value == nil {
		return fallback, nil
	}
	if !value.IsValid() || value.AsDuration() < 0 || value.AsDuration() > limit {
		return 0, invalid("%s must be between 0s and %s", field, limit)
	}
	return value.AsDuration(), nil
}
