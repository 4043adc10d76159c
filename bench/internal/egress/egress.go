// Package egress measures what it costs to add a credential to an HTTPS request, and to issue an SVID.
//
// One client sends GETs with a placeholder key, eight at a time, through a proxy to a TLS origin on loopback. The
// origin answers with 1 KiB, and only if the real key has taken the placeholder's place. A run fails unless the client
// got every reply and the origin counted every request. The figure is the CPU time, user and system, of the proxy's
// processes, over the number of requests. Neither the client's nor the origin's counts. The proxies take turns within
// each run, after a warm-up, and each verifies the origin's certificate. All keys are P-256, and all TLS is 1.3.
//
//   - Bulkhead is the node agent plus the gateway of a `bulkhead dev`, with the client in a session under runc. Both
//     have their default settings, so each request is checked, its reply is searched for the key, and its audit record
//     is spooled and shipped. The clock runs until the server has stored a record for every request. Each measurement
//     has a new session, and fits its burst of audit records. What the server spends on them is a figure of its own.
//   - mitmproxy is a quiet mitmdump in reverse mode, with the built-in modify_headers and no script. It records nothing.
//   - nginx has one worker, no access log, and a pool of connections to the origin. It shows what C can do.
//
// The ratio is that over kept HTTP/1.1 connections, which is mitmproxy's cheapest case. HTTP/2, and a connection for
// each request, are reported too. This nginx speaks only HTTP/1.1 to an origin.
//
// SVIDs are asked for through the API of that fleet's server, 32 at a time, for one running session. Each call passes
// the leader's checks and is audited, and each measurement fits the session's burst of records.
package egress

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

const callers = 8

// Suite has gateway_vs_mitmproxy.
var Suite = measure.Suite{Name: "egress", Run: run, Isolated: true}

// A load is one way of calling. A session may record 10,000 requests and open 500 connections in a burst.
type load struct {
	name             string
	requests, warmUp int
	http2, reconnect bool
}

func loads(b *measure.Bench) []load {
	return []load{
		{name: "HTTP/1.1", requests: measure.Size(b, 6000, 40), warmUp: measure.Size(b, 400, 8)},
		{name: "HTTP/2", requests: measure.Size(b, 2000, 40), warmUp: measure.Size(b, 400, 8), http2: true},
		{name: "a connection for each", requests: measure.Size(b, 400, 16), warmUp: 8, reconnect: true},
	}
}

// A proxy is ready for one load.
type proxy struct {
	// pids are the processes whose CPU is read, by the names of their figures.
	pids map[string]int
	// call runs the client, and returns once the proxy has nothing left to do for that many requests.
	call func(ctx context.Context, requests int) error
	stop func()
}

// A rig is what all the proxies share.
type rig struct {
	*measure.Bench
	origin *origin
	client string
	fleet  *devfleet.Fleet
}

func run(ctx context.Context, b *measure.Bench) (err error) {
	r := &rig{Bench: b}
	if r.client, err = buildClient(ctx, b.Dir); err != nil {
		return err
	}
	if r.origin, err = startOrigin(b.Dir); err != nil {
		return err
	}
	defer r.origin.close()
	containerd, err := devfleet.StartContainerd(ctx, b)
	if err != nil {
		return err
	}
	defer containerd.Stop()
	if r.fleet, err = devfleet.Start(ctx, b, append([]string{"--add-host", originHost + "=127.0.0.1"}, devfleet.RuncFlags...)...); err != nil {
		return err
	}
	defer r.fleet.Close()
	if err := r.grant(ctx); err != nil {
		return err
	}
	for i, l := range loads(b) {
		costs, err := r.compare(ctx, l)
		if err != nil {
			return fmt.Errorf("%s: %w", l.name, err)
		}
		r.report(l, costs, i == 0)
	}
	return r.measureSVIDs(ctx)
}

func buildClient(ctx context.Context, dir string) (path string, _ error) {
	path = filepath.Join(dir, "client")
	cmd := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-ldflags=-s", "-o", path, "./bench/internal/egress/client")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("cannot build the client: %w\n%s", err, output)
	}
	return path, nil
}

func (r *rig) clientArgs(l load, requests int) []string {
	return []string{
		"-url", r.origin.url(l.http2) + "/tickets/41", "-reply-bytes", strconv.Itoa(replyBytes), "-requests", strconv.Itoa(requests),
		"-callers", strconv.Itoa(callers), "-http2=" + strconv.FormatBool(l.http2), "-reconnect=" + strconv.FormatBool(l.reconnect),
	}
}

// costs are each process's microseconds of CPU for a request, in each run.
type costs map[string][]float64

func (r *rig) compare(ctx context.Context, l load) (costs, error) {
	found := costs{}
	for run := range r.Runs {
		for _, start := range []func(context.Context, load) (proxy, error){r.startSession, r.startMitmproxy, r.startNginx} {
			p, err := start(ctx, l)
			if err != nil {
				return nil, err
			}
			err = r.charge(ctx, p, l, found)
			if p.stop(); err != nil {
				return nil, err
			}
		}
		found[both] = append(found[both], found[gate][run]+found[gateway][run])
		r.Logf("%s: %.0f µs a request (gate %.0f, gateway %.0f), mitmproxy %.0f, nginx %.0f",
			l.name, found[both][run], found[gate][run], found[gateway][run], found[mitmproxy][run], found[nginx][run])
	}
	return found, nil
}

func (r *rig) charge(ctx context.Context, p proxy, l load, to costs) error {
	if err := p.call(ctx, l.warmUp); err != nil {
		return err
	}
	r.origin.served.Store(0)
	spent, err := cpuDuring(p.pids, func() error { return p.call(ctx, l.requests) })
	if err != nil {
		return err
	}
	if served := r.origin.served.Load(); served != int64(l.requests) {
		return fmt.Errorf("the origin got its credential %d times in %d requests", served, l.requests)
	}
	for name, cpu := range spent {
		to[name] = append(to[name], microseconds(cpu)/float64(l.requests))
	}
	return nil
}

func cpuDuring(pids map[string]int, work func() error) (spent map[string]time.Duration, err error) {
	spent = map[string]time.Duration{}
	for name, pid := range pids {
		if spent[name], err = measure.CPU(pid); err != nil {
			return nil, err
		}
	}
	if err := work(); err != nil {
		return nil, err
	}
	for name, pid := range pids {
		after, err := measure.CPU(pid)
		if err != nil {
			return nil, err
		}
		spent[name] = after - spent[name]
	}
	return spent, nil
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// The names of figures.
const (
	both      = "gate and gateway"
	gate      = "gate"
	gateway   = "gateway"
	server    = "server, for the audit trail"
	mitmproxy = "mitmproxy"
	nginx     = "nginx"
)

func (r *rig) report(l load, found costs, targeted bool) {
	figure := func(name, label string) measure.Figure {
		return measure.Figure{Name: l.name + ": " + name, Unit: "µs of CPU a request", Label: label, Runs: found[name]}
	}
	if theirs, ours := figure(mitmproxy, ""), figure(both, devfleet.Runc); targeted {
		r.Ratio("gateway_vs_mitmproxy", measure.AtLeast(10), theirs, ours)
	} else {
		r.Figure(theirs)
		r.Figure(ours)
	}
	for _, name := range []string{gate, gateway, server} {
		r.Figure(figure(name, devfleet.Runc))
	}
	r.Figure(figure(nginx, ""))
}
