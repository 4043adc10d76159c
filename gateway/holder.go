package gateway

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

// reportPause lets a run of stops share reports, within the pace that the servers allow. The first does not wait.
const reportPause = 5 * time.Millisecond

var (
	errStopping  = errors.New("the gateway is stopping")
	errSuspended = errors.New("the gateway is suspended after a restore or recovery; an operator can run `bulkhead gateway confirm`")
	errNoLease   = errors.New("the gateway holds no lease; its log says why")
)

// holder is the gateway as a lease.Holder. It passes the state on to the proxy, and reports how far that has come.
type holder struct {
	proxy      *proxy.Proxy
	identities *identities
	log        zerolog.Logger
	// stopping closes when the gateway is told to end.
	stopping <-chan struct{}
	// news signals that a report is due.
	news chan struct{}

	mu                 sync.Mutex
	applied            *wire.Position
	awaited, suspended bool
	until              time.Duration
}

// Apply counts a position as reached only once the proxy has stopped all that it holds.
func (h *holder) Apply(update *wire.FollowResponse) {
	h.identities.apply(update)
	h.proxy.Apply(update.GetEgress(), update.GetHeld(), update.GetSnapshot())
	h.mu.Lock()
	defer h.mu.Unlock()
	if update.GetSuspended() && !h.suspended {
		h.log.Warn().Msg(errSuspended.Error())
	}
	h.applied, h.awaited, h.suspended = update.GetPosition(), update.GetAwaited(), update.GetSuspended()
	h.signal()
}

// Extend may be what a resume's receipt has waited for.
func (h *holder) Extend(_ context.Context, until time.Duration) error {
	h.proxy.Extend(until)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.until = until
	h.signal()
	return nil
}

// signal needs the lock.
func (h *holder) signal() {
	if h.awaited {
		select {
		case h.news <- struct{}{}:
		default:
		}
	}
}

func (h *holder) describe(request *wire.RenewRequest) {
	request.Tunnels = uint32(h.proxy.Stats().Tunnels)
	if h.isStopping() {
		request.Problem = errStopping.Error()
	}
}

func (h *holder) isStopping() bool {
	select {
	case <-h.stopping:
		return true
	default:
		return false
	}
}

func (h *holder) leaseLeft() time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	return max(h.until-host.Uptime(), 0)
}

// ready says why the gateway takes no new tunnel just now.
func (h *holder) ready() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.isStopping():
		return errStopping
	case h.suspended:
		return errSuspended
	case h.until <= host.Uptime():
		return errNoLease
	}
	return nil
}

// progress confirms a resume only while the gateway can forward again.
func (h *holder) progress() *wire.Progress {
	h.mu.Lock()
	defer h.mu.Unlock()
	progress := &wire.Progress{Frozen: h.applied, Destroyed: h.applied}
	if !h.suspended && h.until > host.Uptime() {
		progress.Thawed = h.applied
	}
	return progress
}

func (h *holder) keepReporting(ctx context.Context, servers wireconnect.SyncServiceClient) error {
	for {
		select {
		case <-h.news:
		case <-ctx.Done():
			return ctx.Err()
		}
		err := lease.RetryCall(ctx, h.log, "report", func(ctx context.Context) error {
			_, err := servers.Report(ctx, &wire.ReportRequest{Progress: h.progress()})
			return err
		})
		if err != nil {
			return err
		}
		time.Sleep(reportPause)
	}
}
