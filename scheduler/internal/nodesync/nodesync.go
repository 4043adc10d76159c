// Package nodesync is the server's side of the sync protocol: joining, following, leases and reports.
// A node may be hostile, so whatever it sends is bounded and speaks only for itself.
package nodesync

import (
	"crypto/tls"
	"sync"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// maxTextBytes bounds a node's account of a failure or a problem.
	maxTextBytes = 2048
	maxWordBytes = 255
)

// Service implements wireconnect.SyncServiceHandler.
type Service struct {
	State    *state.Store
	Raft     *raftstore.Store
	CA       *pki.CA
	Presence *Presence
	Receipts *receipt.Book
	// Keyring unseals secrets for gateways.
	Keyring *keyring.Keyring
	// ToGateway must accept only the gateway that it is given.
	ToGateway func(pki.Gateway) *tls.Config
	// Servers returns the address of each server.
	Servers func() []string
	// CertificateLifetime is that of the certificates that nodes are given.
	CertificateLifetime time.Duration
	// Tripped is told of each trip once it has been acted on. It must not block.
	Tripped func(*pb.Trip)

	// allowances holds an *allowance for each node and gateway that has called.
	allowances sync.Map
}
