package metrics

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

func get(h http.Handler, path string) (int, string) {
	answer := httptest.NewRecorder()
	h.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, path, nil))
	return answer.Code, answer.Body.String()
}

func TestAScrapeHoldsWhatIsKnownAndOnlyStatedLabels(t *testing.T) {
	dir := t.TempDir()
	h := handler(Config{Collectors: []prometheus.Collector{Collector(func(s Scrape) {
		s.Flag("yes", "Yes.", true)
		s.Flag("no", "No.", false)
		s.Time("known", "Known.", time.Unix(1000, 0))
		s.Time("unknown", "Unknown.", time.Time{})
		s.Counts("things", "Things.", "state", []string{"a", "b"}, map[string]int{"a": 2, "stray": 1})
		s.Disk(dir)
		s.Disk(dir + "/absent")
	})}}, time.Minute)

	code, body := get(h, "/metrics")
	for _, line := range []string{
		"bulkhead_yes 1\n", "bulkhead_no 0\n", "bulkhead_known 1000\n", `bulkhead_things{state="a"} 2`, `bulkhead_things{state="b"} 0`,
		"bulkhead_disk_free_bytes ", "bulkhead_build_info{", "process_resident_memory_bytes ",
	} {
		if code != http.StatusOK || !strings.Contains(body, "\n"+line) {
			t.Fatalf("no %q in an answer of status %d:\n%s", line, code, body)
		}
	}
	if strings.Contains(body, "bulkhead_unknown") || strings.Contains(body, "stray") {
		t.Errorf("too much was exported:\n%s", body)
	}
}

func TestADaemonThatIsNotReadyIsStillHealthy(t *testing.T) {
	reason := errors.New("it knows no leader")
	h := handler(Config{Ready: func() error { return reason }}, time.Minute)
	if code, body := get(h, "/readyz"); code != http.StatusServiceUnavailable || body != "it knows no leader\n" {
		t.Errorf("/readyz: %d %q", code, body)
	}
	if code, _ := get(h, "/healthz"); code != http.StatusOK {
		t.Errorf("/healthz: %d", code)
	}
	reason = nil
	if code, body := get(h, "/readyz"); code != http.StatusOK || body != "ok\n" {
		t.Errorf("/readyz: %d %q", code, body)
	}
}

func TestADaemonThatHangsSaysSoAndGathersFewCallers(t *testing.T) {
	for _, path := range []string{"/readyz", "/metrics"} {
		synctest.Test(t, func(t *testing.T) {
			var callers atomic.Int32
			freed := make(chan struct{})
			hang := func() {
				callers.Add(1)
				<-freed
			}
			h := handler(Config{
				Ready:      func() error { hang(); return nil },
				Collectors: []prometheus.Collector{Collector(func(Scrape) { hang() })},
			}, answerTimeout)
			for range 3 * maxInFlight {
				if code, _ := get(h, path); code != http.StatusServiceUnavailable {
					t.Errorf("%s of a hung daemon: %d", path, code)
				}
			}
			if got := callers.Load(); got != maxInFlight {
				t.Errorf("%d callers of %s are stuck in the daemon, want %d", got, path, maxInFlight)
			}
			close(freed)
			synctest.Wait()
			if code, _ := get(h, path); code != http.StatusOK {
				t.Errorf("%s afterwards: %d", path, code)
			}
		})
	}
}

func TestStopFreesTheAddress(t *testing.T) {
	Start(Config{})() // With no listener there is nothing to start or stop.

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	stop := Start(Config{Listener: listener})
	response, err := http.Get("http://" + listener.Addr().String() + "/healthz")
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err != nil || string(body) != "ok\n" {
		t.Errorf("/healthz: %q, %v", body, err)
	}
	stop()
	if _, err := listener.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("the listener is still open: %v", err)
	}
}
