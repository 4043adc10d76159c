package webhook

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

var secret = []byte("0123456789abcdef")

// start returns a running sender, and a way to end it and read its log.
func start(t *testing.T, receiver http.HandlerFunc) (_ *Sender, finish func() string) {
	server := httptest.NewServer(receiver)
	t.Cleanup(server.Close)
	var log strings.Builder
	s := New(Config{URL: server.URL + "/private-path", Secret: secret}, zerolog.New(zerolog.SyncWriter(&log)))
	s.firstPause = time.Microsecond
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { s.Run(ctx) })
	finish = func() string {
		cancel()
		running.Wait()
		return log.String()
	}
	t.Cleanup(func() { finish() })
	return s, finish
}

func (s *Sender) await(t *testing.T, delivered, failed, dropped uint64) {
	t.Helper()
	testkit.Eventually(t, func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		if want := map[string]uint64{"delivered": delivered, "failed": failed, "dropped": dropped}; !maps.Equal(s.outcomes, want) {
			return fmt.Errorf("got %v, want %v", s.outcomes, want)
		}
		return nil
	})
}

func TestItTriesAgainOnlyWhileThatMayHelp(t *testing.T) {
	for _, c := range []struct {
		status, times, attempts int32
		delivered               uint64
	}{
		{http.StatusServiceUnavailable, 2, 3, 1}, {http.StatusTooManyRequests, 100, attempts, 0},
		{http.StatusForbidden, 1, 1, 0}, {http.StatusTemporaryRedirect, 1, 1, 0},
	} {
		var calls atomic.Int32
		s, _ := start(t, func(w http.ResponseWriter, _ *http.Request) {
			if calls.Add(1) <= c.times {
				w.Header().Set("Location", "/elsewhere")
				w.WriteHeader(int(c.status))
			}
		})
		s.Send(&pb.Trip{Action: api.ActionPause})
		s.await(t, c.delivered, 1-c.delivered, 0)
		if calls.Load() != c.attempts {
			t.Errorf("status %d: %d attempts, want %d", c.status, calls.Load(), c.attempts)
		}
	}
}

func TestAReceiverThatHangsMakesNobodyWaitAndLoggedTripsCrowdOutNoStop(t *testing.T) {
	hanging := make(chan struct{}, attempts)
	s, _ := start(t, func(_ http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), `"log"`) {
			hanging <- struct{}{}
			<-r.Context().Done()
		}
	})
	s.client.Timeout = 0
	s.Send(&pb.Trip{Action: api.ActionLog})
	<-hanging
	for range queueLength + 7 {
		s.Send(&pb.Trip{Action: api.ActionLog})
	}
	s.Send(&pb.Trip{Action: api.ActionRevoke})
	s.await(t, 1, 0, 7)
}

func TestTheLogDoesNotShowTheURL(t *testing.T) {
	s, finish := start(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	s.Send(&pb.Trip{Id: "t-1"})
	s.await(t, 0, 1, 0)
	if log := finish(); !strings.Contains(log, "t-1") || strings.Contains(log, "private-path") {
		t.Errorf("the log is %s", log)
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	for url, fine := range map[string]bool{
		"https://hooks.example.test/a": true, "http://127.0.0.1:9/a": true, "http://[::1]/a": true,
		"http://hooks.example.test/a": false, "hooks.example.test": false, "https://": false, "ftp://127.0.0.1": false, "": false,
	} {
		if err := (Config{URL: url, Secret: secret}).Check(); (err == nil) != fine {
			t.Errorf("%q: %v", url, err)
		}
	}
	if (Config{URL: "https://hooks.example.test", Secret: secret[1:]}).Check() == nil || (Config{}).Check() != nil {
		t.Error("a URL needs a long secret, and no URL needs none")
	}
}
