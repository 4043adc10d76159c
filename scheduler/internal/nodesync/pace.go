package nodesync

import (
	"context"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/time/rate"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
)

// callsPerSecond is how fast one node's calls are let through. Each procedure has its
// own pace, so that no flood of reports delays a renewal.
var callsPerSecond = map[string]int{
	wireconnect.SyncServiceReportProcedure:           200,
	wireconnect.SyncServiceRenewProcedure:            50,
	wireconnect.SyncServiceRegisterProcedure:         20,
	wireconnect.SyncServiceFollowProcedure:           5,
	wireconnect.SyncServiceRenewCertificateProcedure: 2,
	wireconnect.SyncServiceConfirmErasureProcedure:   2,
}

const (
	// callBytes of a request's body count as one more call.
	callBytes    = 16 << 10
	burstSeconds = 4
	// maxPaceWait is the longest that a call waits for its turn. One that would wait longer is refused.
	maxPaceWait = 250 * time.Millisecond
	// A node may have offerBurst offers written to the log at once, and then one each offerPeriod.
	offerBurst  = 20
	offerPeriod = 5 * time.Second
	// maxFollows leaves room for streams that a node has given up, unknown to this server.
	maxFollows = 4
)

// allowance is what one node may still cost this leader.
type allowance struct {
	calls  map[string]*rate.Limiter
	offers *rate.Limiter
	// These are for trips.
	stops, loggedTrips *rate.Limiter

	mu      sync.Mutex
	follows []*context.CancelFunc
}

func (v *Service) allowanceOf(node string) *allowance {
	if known, ok := v.allowances.Load(node); ok {
		return known.(*allowance)
	}
	fresh := &allowance{calls: map[string]*rate.Limiter{}, offers: rate.NewLimiter(rate.Every(offerPeriod), offerBurst)}
	fresh.stops, fresh.loggedTrips = rate.NewLimiter(stopRate, stopBurst), rate.NewLimiter(loggedRate, loggedBurst)
	for procedure, calls := range callsPerSecond {
		fresh.calls[procedure] = rate.NewLimiter(rate.Limit(calls*callBytes), burstSeconds*calls*callBytes)
	}
	known, _ := v.allowances.LoadOrStore(node, fresh)
	return known.(*allowance)
}

// Handler returns the service's path and its handler, which paces a node's calls before it decodes them.
func (v *Service) Handler(options connect.HandlerOption) (string, http.Handler) {
	// A compressed request would cost far more than its size.
	path, next := wireconnect.NewSyncServiceHandler(v, options, connect.WithCompression("gzip", nil, nil))
	return path, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if callsPerSecond[r.URL.Path] > 0 {
			pace := v.allowanceOf(authz.CallerOf(r.Context()).Holder()).calls[r.URL.Path]
			r.Body = &pacedBody{ReadCloser: r.Body, ctx: r.Context(), pace: pace, owed: callBytes}
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), controllerKey{}, http.NewResponseController(w))))
	})
}

type controllerKey struct{}

// pacedBody charges for the call with its first read.
type pacedBody struct {
	io.ReadCloser
	ctx  context.Context
	pace *rate.Limiter
	owed int
}

func (b *pacedBody) Read(buffer []byte) (int, error) {
	n, err := b.ReadCloser.Read(buffer[:min(len(buffer), callBytes)])
	if cost := b.owed + n; !b.pace.AllowN(time.Now(), cost) && !b.await(cost) {
		return 0, transport.Errorf(connect.CodeResourceExhausted, "this node calls too fast; it must slow down")
	}
	b.owed = 0
	return n, err
}

func (b *pacedBody) await(cost int) bool {
	ctx, cancel := context.WithTimeout(b.ctx, maxPaceWait)
	defer cancel()
	return b.pace.WaitN(ctx, cost) == nil
}

func (a *allowance) admitOffer() error {
	if a.offers.Allow() {
		return nil
	}
	return transport.Errorf(connect.CodeResourceExhausted, "this node's offer changes too often; the servers take another every %s", offerPeriod)
}

// admitFollow ends the node's oldest stream if it has too many.
func (a *allowance) admitFollow(ctx context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancel(ctx)
	var evict context.CancelFunc = func() {
		cancel()
		// A stream that the node does not read is stuck in a write, which no context ends.
		if controller, ok := ctx.Value(controllerKey{}).(*http.ResponseController); ok {
			_ = controller.SetWriteDeadline(time.Now().Add(time.Second))
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.follows = append(a.follows, &evict); len(a.follows) > maxFollows {
		(*a.follows[0])()
		a.follows = a.follows[1:]
	}
	return ctx, func() {
		cancel()
		a.mu.Lock()
		defer a.mu.Unlock()
		a.follows = slices.DeleteFunc(a.follows, func(other *context.CancelFunc) bool { return other == &evict })
	}
}
