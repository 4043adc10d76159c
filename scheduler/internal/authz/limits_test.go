package authz

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	public "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
)

// These tests run on synctest's clock, so the times in them are exact and take none.

const (
	list   = public.SessionServiceListSessionsProcedure
	watch  = public.SessionServiceWatchSessionsProcedure
	upload = public.GuestServiceUploadProcedure
	pause  = public.StopServicePauseProcedure
	resume = public.StopServiceResumeProcedure
)

var (
	harness = Caller{Role: Harness, Tenant: "acme"}
	admin   = Caller{Role: TenantAdmin, Tenant: "acme"}
)

// limited is a handler behind a Limiter. It reads each request, and keeps a watch open.
type limited struct {
	*Limiter
	served atomic.Int64
}

func newLimited() *limited {
	return &limited{Limiter: NewLimiter(Limits{CallsPerSecond: 10, OpenCalls: 3, BytesPerSecond: 1000, RequestBytes: 5000, StopsPerSecond: 10})}
}

func (l *limited) call(ctx context.Context, caller Caller, procedure string, size int) (response *httptest.ResponseRecorder, took time.Duration) {
	request := httptest.NewRequestWithContext(context.WithValue(ctx, callKey{}, &call{caller: caller}), http.MethodPost, procedure, bytes.NewReader(make([]byte, size)))
	request.Header.Set("Content-Type", "application/proto")
	response, began := httptest.NewRecorder(), time.Now()
	l.Limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		l.served.Add(1)
		if _, err := io.Copy(io.Discard, r.Body); err != nil {
			w.WriteHeader(http.StatusBadRequest)
		}
		if procedure == watch {
			<-ctx.Done()
		}
	})).ServeHTTP(response, request)
	return response, time.Since(began)
}

func (l *limited) expect(t *testing.T, caller Caller, procedure string, size, status int, wait time.Duration) {
	t.Helper()
	if response, took := l.call(t.Context(), caller, procedure, size); response.Code != status || took.Round(time.Millisecond) != wait {
		t.Errorf("%s by %s: got %d after %s (%s), want %d after %s", procedure, caller.Role, response.Code, took, response.Body, status, wait)
	}
}

func TestATenantThatHasUsedUpItsAllowanceCanStillStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimited()
		for range 20 {
			l.expect(t, harness, list, 100, http.StatusOK, 0)
		}
		l.expect(t, admin, list, 0, http.StatusTooManyRequests, 0)
		if response, _ := l.call(t.Context(), admin, list, 0); response.Header().Get("Retry-After") != "1" {
			t.Errorf("the refusal has headers %v", response.Header())
		}
		for _, stop := range []string{
			pause, public.StopServiceRevokeProcedure, public.StopServiceGetReceiptProcedure,
			public.SessionServiceStopSessionProcedure, public.TokenServiceRevokeTokenProcedure,
		} {
			l.expect(t, admin, stop, 1000, http.StatusOK, 0)
		}
		l.expect(t, Caller{Role: Harness, Tenant: "globex"}, list, 0, http.StatusOK, 0)
		time.Sleep(100 * time.Millisecond)
		l.expect(t, admin, list, 0, http.StatusOK, 0)
	})
}

func TestAFloodOfStopsHoldsUpOnlyItsOwnKind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimited()
		var flood sync.WaitGroup
		for range 500 {
			flood.Go(func() { l.call(t.Context(), harness, resume, 0) })
		}
		if synctest.Wait(); l.served.Load() != stopBurst {
			t.Errorf("%d resumes reached the handler at once, want %d", l.served.Load(), stopBurst)
		}
		l.expect(t, harness, resume, 0, http.StatusTooManyRequests, 0)
		if flood.Wait(); l.served.Load() != stopBurst+50 {
			t.Errorf("%d resumes were served in the end, want five seconds' worth more than %d", l.served.Load(), stopBurst)
		}
		l.expect(t, harness, pause, 0, http.StatusOK, 0)
		l.expect(t, admin, resume, 0, http.StatusOK, 0)
		l.expect(t, harness, resume, 0, http.StatusOK, 100*time.Millisecond)
		for range 500 {
			for _, role := range []Role{Operator, OnCall, Stopper} {
				l.expect(t, Caller{Role: role}, pause, 6000, http.StatusOK, 0)
			}
		}
	})
}

func TestTheOrdinaryAllowanceAddsNoRevocationsOfTokensToTheUrgentLane(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimited()
		for range stopBurst {
			l.expect(t, admin, public.TokenServiceRevokeTokenProcedure, 0, http.StatusOK, 0)
		}
		l.expect(t, admin, public.TokenServiceRevokeTokenProcedure, 0, http.StatusOK, 100*time.Millisecond)
	})
}

func TestAChangeToTheFleetCostsMoreThanARead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimited()
		for range burstSeconds * changesPerSecond {
			l.expect(t, admin, public.FleetServiceApplyProcedure, 0, http.StatusOK, 0)
		}
		l.expect(t, admin, public.FleetServiceDeletePoolProcedure, 0, http.StatusTooManyRequests, 0)
	})
}

func TestOpenCallsAreCountedUntilTheyEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimited()
		watches, hangUp := context.WithCancel(t.Context())
		for range 3 {
			go l.call(watches, harness, watch, 0)
		}
		time.Sleep(2 * forgetAfter)
		l.expect(t, admin, list, 0, http.StatusTooManyRequests, 0)
		l.expect(t, admin, pause, 0, http.StatusOK, 0)
		hangUp()
		synctest.Wait()
		l.expect(t, admin, list, 0, http.StatusOK, 0)
	})
}

func TestLargeRequestsAreRefusedAndUploadsSlowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimited()
		l.expect(t, harness, list, 5001, http.StatusTooManyRequests, 0)
		l.expect(t, harness, upload, 12_000, http.StatusOK, 10*time.Second)
		l.expect(t, harness, list, 1000, http.StatusOK, time.Second)
	})
}

func TestIdleTenantsAreForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimited()
		for i := range 100 {
			l.expect(t, Caller{Role: Harness, Tenant: fmt.Sprint(i)}, list, 0, http.StatusOK, 0)
		}
		time.Sleep(forgetAfter + time.Second)
		if l.expect(t, admin, list, 0, http.StatusOK, 0); len(l.tenants) != 1 {
			t.Errorf("%d tenants are remembered, want 1", len(l.tenants))
		}
	})
}
