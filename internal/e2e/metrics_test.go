package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

// monitored is the --metrics-listen address of a daemon.
type monitored string

// monitor starts a daemon again with a metrics listener.
func (f *fleet) monitor(daemon string) (address monitored) {
	f.t.Helper()
	f.kill(daemon)
	f.commands[daemon] = append(f.commands[daemon], "--metrics-listen", "127.0.0.1:0")
	f.restart(daemon)
	f.until(daemon+" serves metrics", func() bool {
		for line := range strings.Lines(f.read(f.dir + "/" + daemon + ".log")) {
			var entry struct{ Message, Address string }
			if json.Unmarshal([]byte(line), &entry) == nil && entry.Message == "serving metrics" {
				address = monitored(entry.Address)
			}
		}
		return address != ""
	})
	return address
}

func (m monitored) await(t *testing.T, want scrape.Values) (values scrape.Values) {
	t.Helper()
	testkit.Eventually(t, func() (err error) {
		values, err = scrape.Metrics(t.Context(), string(m))
		return errors.Join(err, values.Match(want))
	})
	return values
}

// awaitReadiness waits for /readyz to give a reason, or to pass if that is empty.
func (m monitored) awaitReadiness(t *testing.T, reason string) {
	t.Helper()
	testkit.Eventually(t, func() error {
		err := scrape.Ready(t.Context(), string(m))
		if (err == nil) != (reason == "") || err != nil && !strings.Contains(err.Error(), reason) {
			return fmt.Errorf("got %w, want %q", err, reason)
		}
		return nil
	})
}

var metricName = regexp.MustCompile(`\bbulkhead_[a-z_]*[a-z]\b`)

func TestMonitoring(t *testing.T) {
	f := startFleet(t, "--lease", "4s")
	server, node, gateway := f.monitor("server-1"), f.monitor("node-1"), f.monitor("gateway-1")
	gateway.awaitReadiness(t, "")
	server.awaitReadiness(t, "")
	node.awaitReadiness(t, "")
	id := f.detach("demo/default", "sleep infinity")
	f.await(id, api.SessionRunning)

	f.run("the rules and the manual name just what is exported", func(t *testing.T, f *fleet) {
		f.ok("token", "create", "lasting", "--role", "auditor", "--ttl", "720h")
		values := server.await(t, scrape.Values{`bulkhead_fleet_sessions{state="running"}`: 1})
		maps.Copy(values, node.await(t, scrape.Values{"bulkhead_node_sessions": 1, "bulkhead_node_frozen_sessions": 0, "bulkhead_node_ready": 1}))
		// The gateway counts refusals from the first, and this is no tunnel.
		_ = scrape.Ready(t.Context(), decode(f, f.ok("gateway", "list", "--json"), &pb.ListGatewaysResponse{}).GetGateways()[0].GetAddress())
		maps.Copy(values, gateway.await(t, scrape.Values{"bulkhead_gateway_ready": 1, `bulkhead_gateway_refusals_total{rule="identity"}`: 1}))
		exported, families := map[string]bool{}, map[string]bool{}
		for series := range values {
			if name := scrape.NameOf(series); metricName.MatchString(name) {
				exported[name], families[regexp.MustCompile(`_(bucket|sum|count)$`).ReplaceAllString(name, "")] = true, true
			}
		}
		for _, name := range metricName.FindAllString(f.read(testkit.RepoPath(t, "deploy", "prometheus", "alerts.yml")), -1) {
			if !exported[name] {
				t.Errorf("a rule names %s, which is not exported", name)
			}
		}
		documented := metricName.FindAllString(f.read(testkit.RepoPath(t, "docs", "monitoring.md")), -1)
		slices.Sort(documented)
		equal(t, "the documented metrics", strings.Join(slices.Compact(documented), "\n"), strings.Join(slices.Sorted(maps.Keys(families)), "\n"))
	})

	f.run("a hold freezes sessions, and leaves the node ready", func(t *testing.T, f *fleet) {
		f.stopScope("session", "pause", id)
		node.await(t, scrape.Values{"bulkhead_node_frozen_sessions": 1, "bulkhead_node_ready": 1})
		f.stopScope("session", "resume", id)
		node.await(t, scrape.Values{"bulkhead_node_frozen_sessions": 0})
	})

	f.run("a node is not ready without its watchdog", func(t *testing.T, f *fleet) {
		f.kill("watchdog-1")
		node.awaitReadiness(t, "no watchdog")
		node.await(t, scrape.Values{"bulkhead_node_watchdog_present": 0, "bulkhead_node_ready": 0})
		f.restart("watchdog-1")
		node.awaitReadiness(t, "")
	})

	f.run("or without a lease", func(t *testing.T, f *fleet) {
		f.kill("server-1")
		node.awaitReadiness(t, "no lease")
		gateway.awaitReadiness(t, "no lease")
		node.await(t, scrape.Values{"bulkhead_node_lease_remaining_seconds": 0, "bulkhead_node_frozen_sessions": 1, "bulkhead_node_watchdog_present": 1})
	})

	f.run("an address that is taken is refused", func(_ *testing.T, f *fleet) {
		f.refused("--metrics-listen", "server", "run", "--data-dir", f.dir+"/other", "--listen", "127.0.0.1:0", "--metrics-listen", string(node))
	})
}

func TestEachAlertHasARunbook(t *testing.T) {
	f := &fleet{t: t}
	anchors := map[string]bool{}
	for _, anchor := range anchorsOf(f.read(testkit.RepoPath(t, "docs", "operations.md"))) {
		anchors["docs/operations.md#"+anchor] = true
	}
	alerts := strings.Split(f.read(testkit.RepoPath(t, "deploy", "prometheus", "alerts.yml")), "- alert: ")[1:]
	if len(alerts) == 0 {
		t.Fatal("there are no alerts")
	}
	for _, alert := range alerts {
		_, rest, _ := strings.Cut(alert, "runbook: ")
		if runbook, _, _ := strings.Cut(rest, "\n"); !anchors[runbook] {
			t.Errorf("%s: there is no runbook at %q", strings.Fields(alert)[0], runbook)
		}
	}
}
