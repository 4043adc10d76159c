package auditserver

import (
	"context"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// What a hostile node can make the servers keep and do.
const (
	nodeBytesPerSecond = 1 << 20
	nodeBurstBytes     = 8 << 20
	// minPieceCost pays for an fsync, on a disk that stops wait for too. An honest node ships ten small pieces a second.
	minPieceCost = 32 << 10
	// maxOpenPieces lets a node try again before its last call is seen to have ended.
	maxOpenPieces = 2
	// Each chain costs an anchor in the log.
	chainEvery = time.Hour
	chainBurst = 16
)

// maxSearches bounds the scans that tenants together can have running. Nobody else waits behind them.
const maxSearches = 2

// allowance is one server's, node's or gateway's.
type allowance struct {
	bytes, chains *rate.Limiter
	open          atomic.Int32
	// newest is the name of the chain that was last paid for.
	newest atomic.Value
}

func (l *leader) allowanceOf(writer string) *allowance {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.allowances[writer] == nil {
		l.allowances[writer] = &allowance{bytes: rate.NewLimiter(nodeBytesPerSecond, nodeBurstBytes), chains: rate.NewLimiter(rate.Every(chainEvery), chainBurst)}
	}
	return l.allowances[writer]
}

// admit waits for the turn of a node's piece.
func (a *allowance) admit(ctx context.Context, size int) (done func(), err error) {
	done = func() { a.open.Add(-1) }
	if a.open.Add(1) > maxOpenPieces || a.bytes.WaitN(ctx, max(size, minPieceCost)) != nil {
		done()
		return nil, transport.Errorf(connect.CodeResourceExhausted, "a node may ship %d bytes a second, one piece at a time; try again", nodeBytesPerSecond)
	}
	return done, nil
}

// begins charges for a chain once, however often its first piece has to be sent.
func (a *allowance) begins(producer string) bool {
	if a.newest.Load() != producer && !a.chains.Allow() {
		return false
	}
	a.newest.Store(producer)
	return true
}

// awaitSearch has a tenant's searches queue behind each other first, so that it has at most one ahead of another tenant's.
func (l *leader) awaitSearch(ctx context.Context, tenant string) (done func(), err error) {
	l.mu.Lock()
	if l.searchers[tenant] == nil {
		l.searchers[tenant] = semaphore.NewWeighted(1)
	}
	own := l.searchers[tenant]
	l.mu.Unlock()
	if err := own.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	if err := l.searches.Acquire(ctx, 1); err != nil {
		own.Release(1)
		return nil, err
	}
	return func() {
		l.searches.Release(1)
		own.Release(1)
	}, nil
}
