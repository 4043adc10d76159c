package e2e

import (
	"encoding/csv"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const usageFleet = `
tenants: [{name: demo}]
destinations:
  - {name: tickets, tenant: demo, url: %q, plain_http: true, private_ranges: [127.0.0.1], owner: test, purpose: test,
     tools: [{name: read, method: GET, path: "/*"}, {name: write, method: POST, path: "/*"}]}
pools:
  - {name: billed, tenant: demo, sensitivity: internal, image: "builtin:busybox", memory: 128MiB, tools: [tickets/*]}
`

// bracket is when the test began something, and when it saw it done.
type bracket struct{ before, after time.Time }

func during(do func()) bracket {
	before := time.Now()
	do()
	return bracket{before, time.Now()}
}

// spans reports whether so many milliseconds can lie between two events, whose times are rounded to one.
func spans(ms uint64, from, to bracket) bool {
	return to.before.Sub(from.after).Milliseconds()-1 <= int64(ms) && int64(ms) <= to.after.Sub(from.before).Milliseconds()+1
}

// byteCounts are sent and received bytes, by a session's label.
type byteCounts map[string][2]uint64

func (c byteCounts) add(label string, sent, received uint64) {
	c[label] = [2]uint64{c[label][0] + sent, c[label][1] + received}
}

func bytesOf(records []*pb.UsageRecord) byteCounts {
	counts := byteCounts{}
	for _, record := range records {
		for _, used := range record.GetDestinations() {
			counts.add(record.GetLabels()["job"]+" "+used.GetDestination(), used.GetBytesSent(), used.GetBytesReceived())
		}
	}
	return counts
}

// startCountingOrigin answers a POST to /JOB with three times its body, and a GET with a stream that stays open.
func startCountingOrigin(t *testing.T) (url string, counted func() byteCounts) {
	var mu sync.Mutex
	counts := byteCounts{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		reply := strings.Repeat(string(body), 3) + "\n"
		mu.Lock()
		counts.add(r.URL.Path[1:]+" tickets", uint64(len(body)), uint64(len(reply)))
		mu.Unlock()
		if fmt.Fprint(w, reply); r.Method == http.MethodGet {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		}
	}))
	t.Cleanup(server.Close)
	return strings.Replace(server.URL, "127.0.0.1", "tickets.test", 1), func() byteCounts {
		mu.Lock()
		defer mu.Unlock()
		return maps.Clone(counts)
	}
}

func TestUsageMatchesTheTestsOwnAccountAcrossALeaderKill(t *testing.T) {
	t.Parallel()
	url, counted := startCountingOrigin(t)
	// No lease may end here: that would cut a reply that the origin has counted.
	f := startFleetOn(t, runc(t), append([]string{"--servers", "3", "--lease", "60s"}, originHosts...)...)
	f.ok("apply", "-f", f.write("fleet.yaml", fmt.Sprintf(usageFleet, url)))

	var records []*pb.UsageRecord
	read := func() {
		output := f.ok("usage", "--json", "--pool", "demo/billed", "--cursor-file", filepath.Join(f.dir, "cursor"))
		records = append(records, decode(f, output, &pb.ListUsageResponse{}).GetRecords()...)
	}
	ids, began, ended := map[string]string{}, map[string]bracket{}, map[string]bracket{}
	start := func(job, script string) {
		began[job] = during(func() {
			ids[job] = f.await(f.detach("demo/billed", script, "--label", "job="+job), api.SessionRunning).GetId()
		})
	}
	post := func(job string, size int) string {
		return fmt.Sprintf("wget -qO /dev/null --post-data %s %s/%s", strings.Repeat("x", size), url, job)
	}
	stop := func(job string) {
		ended[job] = during(func() {
			f.ok("session", "stop", ids[job], "--grace", "0s")
			f.await(ids[job], api.SessionExited)
		})
	}

	// The long session keeps a stream open, and posts all through the failover.
	start("long", fmt.Sprintf("wget -qO /dev/null %s/long & until [ -e /tmp/enough ]; do %s; sleep 0.1; done; touch /tmp/done; wait", url, post("long", 1000)))
	start("before", "sleep infinity")
	f.exec(ids["before"], post("before", 300))
	stop("before")
	read()
	start("held", "sleep infinity")
	f.exec(ids["held"], post("held", 50))
	paused := during(func() { f.stopScope("session", "pause", ids["held"]) })
	f.until("some bytes are in the log", func() bool {
		return len(bytesOf(decode(f, f.ok("usage", "--live", "--json"), &pb.ListLiveUsageResponse{}).GetRecords())) > 0
	})

	_, leader := f.servers()
	f.kill(leader)
	read()
	resumed := during(func() { f.stopScope("session", "resume", ids["held"]) })
	f.exec(ids["held"], post("held", 70))
	stop("held")
	f.exec(ids["long"], "touch /tmp/enough; until [ -e /tmp/done ]; do sleep 0.05; done")
	stop("long")

	want := counted()
	equal(t, "the origin's count of a session's bytes", want["held tickets"], [2]uint64{120, 362})
	f.until(fmt.Sprint("the records add up to ", want), func() bool { read(); return maps.Equal(bytesOf(records), want) })
	seen := map[string]int{}
	for _, record := range records {
		job := record.GetLabels()["job"]
		if seen[record.GetId()]++; record.GetKind() != api.UsageFinal {
			continue
		}
		placed, held := record.GetPlacedMs(), record.GetHeldMs()
		if !spans(placed, began[job], ended[job]) || job == "held" && !spans(held, paused, resumed) || job != "held" && held != 0 ||
			record.GetCoreUs() != 1000*placed || record.GetMemoryMibMs() != 128*placed || record.GetParkedMs() != 0 || record.GetSession() != ids[job] {
			t.Errorf("got %v for a session that began in %v and ended in %v; the pause was from %v to %v", record, began[job], ended[job], paused, resumed)
		}
	}
	for job, id := range ids {
		equal(t, "final records of "+job, seen[id], 1)
	}
	rows, err := csv.NewReader(strings.NewReader(f.ok("usage", "--csv", "--pool", "demo/billed"))).ReadAll()
	check(t, err)
	equal(t, "records that the cursor has read", len(records), len(rows)-1)
	for _, row := range rows[1:] {
		equal(t, "readings of "+row[0], seen[row[0]], 1)
	}
	t.Log("\n" + f.ok("usage"))
}
