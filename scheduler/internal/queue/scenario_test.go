package queue_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"

	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
)

// TestScenarios runs the transcripts in testdata. Regenerate them with -rewrite and review the diff.
func TestScenarios(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		s := newScheduler(t)
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			return s.run(command{t, d})
		})
	})
}

// command is "verb NAME key=value...".
type command struct {
	t *testing.T
	*datadriven.TestData
}

func arg[T any](c command, key string, value T) T {
	c.MaybeScanArgs(c.t, key, &value)
	return value
}

func (c command) request() placement.Request {
	r := request(arg(c, "tenant", "acme"), arg(c, "vcpus", 1))
	r.Node, r.Sensitivity = arg(c, "node", ""), placement.Sensitivity(arg(c, "sensitivity", "internal"))
	r.Pool = r.Tenant + "/" + arg(c, "pool", "default")
	r.Group, r.MemoryMiB, r.Parks, r.Overcommit = arg(c, "group", ""), arg(c, "mib", r.MemoryMiB), arg(c, "parks", false), arg(c, "overcommit", 1)
	return r
}

// run carries out a command, and prints what the pass after it started.
func (s *scheduler) run(c command) string {
	var out []string
	plan := func() (started []string) {
		for _, d := range s.plan(noLimit) {
			started, out = append(started, d.Session), append(out, strings.TrimSuffix(d.Session+"@"+d.Placement.Node+"/"+d.Placement.WarmVM, "/"))
		}
		out = append(out, s.others...)
		return started
	}
	switch name := c.CmdArgs[0].Key; c.Cmd {
	case "explain":
		return s.explain(name)
	case "node":
		s.join(name, arg(c, "cores", 4), placement.Partition{Sensitivity: placement.Internal, Tenancy: arg(c, "tenancy", "shared")})
	case "quota":
		s.cluster.SetQuota(name, placement.Quota{Sessions: -1, VCPUs: arg(c, "vcpus", -1), Cores: arg(c, "cores", -1), MemoryMiB: arg(c, "mib", -1)})
	case "submit": // takes several names
		for _, a := range c.CmdArgs {
			if r := c.request(); len(a.Vals) == 0 {
				r.Session = a.Key
				s.submit(r)
			}
		}
	case "stream": // n short sessions, one after the other, for as long as they start
		for i := range arg(c, "n", 10) {
			r := c.request()
			r.Session = fmt.Sprint(name, i+1)
			s.submit(r)
			if !slices.Contains(plan(), r.Session) {
				break
			}
			s.stop(r.Session)
		}
	case "stop":
		s.stop(name)
	case "park": // also a warm VM that has booted
		if !s.cluster.Park(name) {
			c.Fatalf(c.t, "%s cannot park", name)
		}
	case "wake":
		s.wakes = append(s.wakes, queue.Wake{Request: s.running[slices.IndexFunc(s.running, named(name))].Request, Node: s.nodeOf[name]})
	case "warm": // the tenant's pool wants n
		r := c.request()
		r.Tenant, r.Pool, r.Warm = name, name+"/default", true
		s.wanted = append(s.wanted, queue.Shortfall{Request: r, Missing: arg(c, "n", 1), Boots: func(string) int { return 1 }})
	case "hold", "resume":
		s.held[name] = c.Cmd == "hold"
	default:
		c.Fatalf(c.t, "unknown command %q", c.Cmd)
	}
	plan()
	return strings.Join(out, " ")
}

func (s *scheduler) explain(session string) string {
	var words []string
	at := slices.IndexFunc(s.waiting, named(session))
	if at < 0 {
		return "not waiting"
	}
	for _, o := range s.planner.Explain(s.cluster, s.waiting[at], s.exclude).Obstacles {
		words = append(words, strings.TrimSuffix(fmt.Sprintf("%s=%d", o.Rule, o.Nodes), "=0"))
	}
	return strings.Join(words, " ")
}
