package authz

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strconv"
	"sync"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	public "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	// burstSeconds is how much of its rates a tenant can save up.
	burstSeconds = 2
	// changesPerSecond is how many changes to the fleet use up a second's calls.
	changesPerSecond = 5
	// stopBurst keeps what one tenant can put in Raft's urgent lane at once, over all of its roles
	// and kinds of stop, within one batch.
	stopBurst    = 64
	maxStopBytes = 64 << 10
	// maxStopWait is how long a stop queues behind its like before it is refused.
	maxStopWait = 5 * time.Second
	// forgetAfter is long enough for an idle tenant's buckets to be as good as new.
	forgetAfter = 2 * time.Minute
	// minRequestBytes fits the largest chunk of input, in JSON.
	minRequestBytes = 1 << 20
)

// Limits are what one server allows each tenant's tokens together. Other callers have none.
type Limits struct {
	CallsPerSecond int
	// OpenCalls counts streams, and other calls that have yet to be answered.
	OpenCalls int
	// BytesPerSecond slows the reading of requests, and refuses none.
	BytesPerSecond int
	// RequestBytes bounds each request but those that stream.
	RequestBytes int
	// StopsPerSecond is kept apart from the rest, for each role and each kind of stop.
	StopsPerSecond int
}

// DefaultLimits leave room for a harness that runs thousands of sessions.
func DefaultLimits() Limits {
	return Limits{CallsPerSecond: 1000, OpenCalls: 10_000, BytesPerSecond: 64 << 20, RequestBytes: 4 << 20, StopsPerSecond: 100}
}

// Complete gives the limits that are zero their defaults, and refuses those that could not work.
func (l *Limits) Complete(maxRequestBytes int) error {
	d := DefaultLimits()
	*l = Limits{
		CallsPerSecond: cmp.Or(l.CallsPerSecond, d.CallsPerSecond), OpenCalls: cmp.Or(l.OpenCalls, d.OpenCalls),
		BytesPerSecond: cmp.Or(l.BytesPerSecond, d.BytesPerSecond), RequestBytes: cmp.Or(l.RequestBytes, d.RequestBytes),
		StopsPerSecond: cmp.Or(l.StopsPerSecond, d.StopsPerSecond),
	}
	switch {
	case min(l.CallsPerSecond, l.OpenCalls, l.BytesPerSecond, l.StopsPerSecond) < 0:
		return errors.New("cannot use a negative limit for tenants")
	case l.RequestBytes < minRequestBytes || l.RequestBytes > maxRequestBytes:
		return fmt.Errorf("cannot limit a tenant's requests to %d bytes: the limit must be from %dMiB to %dMiB", l.RequestBytes, minRequestBytes>>20, maxRequestBytes>>20)
	}
	return nil
}

// Limiter keeps tenants within Limits. It remembers only those that have called lately.
type Limiter struct {
	limits Limits

	mu      sync.Mutex
	tenants map[string]*allowance
	swept   time.Time
}

// allowance is one tenant's. The limiter's lock guards it.
type allowance struct {
	calls, bytes *rate.Limiter
	// reserves are apart, so that a harness that floods cannot hold up its admin's stop, nor resumes a pause.
	reserves map[reserve]*rate.Limiter
	open     int
	lastUsed time.Time
}

type reserve struct {
	role      Role
	procedure string
}

// NewLimiter takes limits that are complete.
func NewLimiter(limits Limits) *Limiter {
	return &Limiter{limits: limits, tenants: map[string]*allowance{}}
}

// Limit wraps a handler that is itself wrapped in Guard.
func (l *Limiter) Limit(next http.Handler) http.Handler {
	errorWriter := connect.NewErrorWriter()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		call := callOf(r.Context())
		if !call.caller.Confined() {
			next.ServeHTTP(w, r)
			return
		}
		done, err := l.admit(call.caller, w, r)
		if err != nil {
			call.refused = err
			_ = errorWriter.Write(w, r, err) // The caller has hung up if this fails.
			return
		}
		defer done()
		next.ServeHTTP(w, r)
	})
}

func (l *Limiter) admit(caller Caller, w http.ResponseWriter, r *http.Request) (done func(), err error) {
	procedure := r.URL.Path
	if procedure != public.GuestServiceUploadProcedure && procedure != public.GuestServiceWriteFileProcedure && procedure != public.GuestServiceForwardProcedure {
		if r.ContentLength > int64(l.limits.RequestBytes) {
			return nil, transport.Errorf(connect.CodeResourceExhausted, "the request is %d bytes and a tenant's may be %d; split it into several", r.ContentLength, l.limits.RequestBytes)
		}
		r.Body = http.MaxBytesReader(w, r.Body, int64(l.limits.RequestBytes))
	}

	cost := 1
	switch procedure {
	// These share Raft's urgent lane with the operator's stops, so no ordinary allowance may add to them.
	case public.StopServicePauseProcedure, public.StopServiceRevokeProcedure, public.StopServiceResumeProcedure, public.TokenServiceRevokeTokenProcedure,
		public.ApprovalServiceSuperviseProcedure:
		return func() {}, l.awaitReserve(caller, w, r)
	// These end things too, or say whether a stop has held.
	case public.SessionServiceStopSessionProcedure, public.StopServiceGetReceiptProcedure:
		if _, done, err := l.open(caller.Tenant, cost); err == nil {
			return done, nil
		}
		return func() {}, l.awaitReserve(caller, w, r)
	// These write the whole fleet to the log, or send all of its grants to every gateway, however little they change.
	case public.ApprovalServiceUnsuperviseProcedure, public.FleetServiceApplyProcedure, public.FleetServiceDeletePoolProcedure:
		cost = max(l.limits.CallsPerSecond/changesPerSecond, 1)
	}
	bucket, done, err := l.open(caller.Tenant, cost)
	if err == nil {
		r.Body = pacedBody{r.Body, r.Context(), bucket}
	}
	return done, err
}

// open charges a call to the tenant's ordinary allowance.
func (l *Limiter) open(tenant string, cost int) (body *rate.Limiter, done func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.allowanceOf(tenant)
	if a.open >= l.limits.OpenCalls {
		return nil, nil, rateLimited(time.Second, "tenant %s has %d calls and streams open on this server, which is its limit", tenant, a.open)
	}
	if wait, ok := take(a.calls, cost, 0); !ok {
		return nil, nil, rateLimited(wait, "tenant %s may make %d such calls a second", tenant, l.limits.CallsPerSecond/cost)
	}
	a.open++
	return a.bytes, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		a.open, a.lastUsed = a.open-1, time.Now()
	}, nil
}

func (l *Limiter) awaitReserve(caller Caller, w http.ResponseWriter, r *http.Request) error {
	// The body comes first, or slow ones could take their turns one by one and then arrive together.
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxStopBytes))
	if err != nil {
		return transport.Errorf(connect.CodeInvalidArgument, "cannot read the request, which may be at most %d bytes: %w", maxStopBytes, err)
	}
	r.Body = io.NopCloser(bytes.NewReader(body))

	l.mu.Lock()
	a, key := l.allowanceOf(caller.Tenant), reserve{caller.Role, r.URL.Path}
	if a.reserves[key] == nil {
		a.reserves[key] = rate.NewLimiter(rate.Limit(l.limits.StopsPerSecond), stopBurst)
	}
	wait, ok := take(a.reserves[key], 1, maxStopWait)
	l.mu.Unlock()
	if !ok {
		return rateLimited(wait-maxStopWait, "the %s tokens of tenant %s may make %d such calls a second, and a stop of a whole pool takes only one", caller.Role, caller.Tenant, l.limits.StopsPerSecond)
	}
	select {
	case <-time.After(wait):
		return nil
	case <-r.Context().Done():
		return transport.Errorf(connect.CodeUnavailable, "the call ended while it waited for its turn")
	}
}

// take returns how far off the bucket's next turn is, and takes it if that is soon enough.
func take(bucket *rate.Limiter, cost int, patience time.Duration) (wait time.Duration, ok bool) {
	now := time.Now()
	turn := bucket.ReserveN(now, cost)
	if wait = turn.DelayFrom(now); wait > patience {
		turn.CancelAt(now)
	}
	return wait, wait <= patience
}

func (l *Limiter) allowanceOf(tenant string) *allowance {
	now := time.Now()
	if now.Sub(l.swept) > forgetAfter {
		l.swept = now
		maps.DeleteFunc(l.tenants, func(_ string, a *allowance) bool { return a.open == 0 && now.Sub(a.lastUsed) > forgetAfter })
	}
	a := l.tenants[tenant]
	if a == nil {
		a = &allowance{
			calls:    rate.NewLimiter(rate.Limit(l.limits.CallsPerSecond), burstSeconds*l.limits.CallsPerSecond),
			bytes:    rate.NewLimiter(rate.Limit(l.limits.BytesPerSecond), burstSeconds*l.limits.BytesPerSecond),
			reserves: map[reserve]*rate.Limiter{},
		}
		l.tenants[tenant] = a
	}
	a.lastUsed = now
	return a
}

func rateLimited(wait time.Duration, format string, args ...any) error {
	wait = wait.Truncate(time.Millisecond) + time.Millisecond
	err := transport.Refuse(connect.CodeResourceExhausted, &pb.Refusal{Reason: api.RefusalRateLimited, RetryAfter: durationpb.New(wait)},
		"%s; try again in %s", fmt.Sprintf(format, args...), wait)
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		failure.Meta().Set("Retry-After", strconv.Itoa(int((wait+time.Second-1)/time.Second)))
	}
	return err
}

// pacedBody slows a client down by reading no faster than its tenant's rate.
type pacedBody struct {
	io.ReadCloser
	ctx    context.Context
	bucket *rate.Limiter
}

func (b pacedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p[:min(len(p), b.bucket.Burst())])
	return n, cmp.Or(b.bucket.WaitN(b.ctx, n), err)
}
