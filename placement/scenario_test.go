package placement_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// machine is a regular host. Thread t of core c is CPU t*cores+c, and only the last narrow cores
// lack siblings.
type machine struct{ cores, smt, narrow, caches, numa, mib int }

func (m machine) node(name string) placement.Node {
	n := placement.Node{Name: name, Partition: placement.Partition{Sensitivity: placement.Internal, Tenancy: placement.Shared}}
	for core := range m.cores {
		for thread := range m.smt {
			if thread == 0 || core < m.cores-m.narrow {
				n.CPUs = append(n.CPUs, placement.CPU{
					ID: thread*m.cores + core, Core: core, Cache: core - core%(m.cores/m.caches), NUMA: core / (m.cores / m.numa),
				})
			}
		}
	}
	for numa := range m.numa {
		n.Memory = append(n.Memory, placement.Memory{NUMA: numa, MiB: m.mib / m.numa})
	}
	return n
}

// TestScenarios runs the transcripts in testdata. Regenerate them with -rewrite and review the diff.
func TestScenarios(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		s := scenario{placement.NewCluster(), map[string]placement.Rule{}}
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			return s.run(command{t, d})
		})
	})
}

type scenario struct {
	*placement.Cluster
	excluded map[string]placement.Rule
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

func (c command) name() string { return c.CmdArgs[0].Key }

func (c command) node() placement.Node {
	n := machine{arg(c, "cores", 2), arg(c, "smt", 2), arg(c, "narrow", 0), arg(c, "caches", 1), arg(c, "numa", 1), arg(c, "mib", 1000)}.node(c.name())
	n.Partition = placement.Partition{Sensitivity: placement.Sensitivity(arg(c, "sensitivity", "internal")), Tenancy: arg(c, "tenancy", "shared")}
	n.Reserved, n.OverheadMiB, n.ClaimedBy = arg(c, "reserved", []int{}), arg(c, "overhead", 0), arg(c, "claimed-by", "")
	return n
}

func (c command) request() placement.Request {
	tenant := arg(c, "tenant", "acme")
	return placement.Request{
		Session: c.name(), Tenant: tenant, Pool: tenant + "/" + arg(c, "pool", "default"), Group: arg(c, "group", ""), Node: arg(c, "node", ""),
		Sensitivity: placement.Sensitivity(arg(c, "sensitivity", "internal")), Isolation: placement.Isolation(arg(c, "isolation", "")),
		VCPUs: arg(c, "vcpus", 1), MemoryMiB: arg(c, "mib", 100), Overcommit: arg(c, "overcommit", 0),
	}
}

func (s scenario) run(c command) string {
	var err error
	switch c.Cmd {
	case "start":
		return s.start(c.t, c.request())
	case "usage":
		return fmt.Sprintf("%+v", s.Usage(c.name()))
	case "capacity":
		capacity, _ := s.Capacity(c.name())
		return fmt.Sprintf("%+v", capacity)
	case "node":
		err = s.SetNode(c.node())
	case "assign", "restore":
		r, record := c.request(), s.Assign
		if c.Cmd == "restore" {
			record = s.Restore
		}
		err = record(r, placement.Placement{Node: arg(c, "on", ""), CPUs: arg(c, "cpus", []int{}), Memory: []placement.Memory{{MiB: r.MemoryMiB}}})
	case "release":
		s.Release(c.name())
	case "remove":
		s.RemoveNode(c.name())
	case "exclude":
		s.excluded[c.name()] = placement.Rule(arg(c, "rule", ""))
	case "quota":
		s.SetQuota(c.name(), placement.Quota{
			Sessions: arg(c, "sessions", -1), VCPUs: arg(c, "vcpus", -1), Cores: arg(c, "cores", -1), MemoryMiB: arg(c, "mib", -1), ClaimedNodes: arg(c, "claims", -1),
		})
	default:
		c.Fatalf(c.t, "unknown command %q", c.Cmd)
	}
	if err != nil {
		return err.Error()
	}
	return ""
}

func (s scenario) start(t *testing.T, r placement.Request) string {
	exclude := func(node string) placement.Rule { return s.excluded[node] }
	p, ok := s.Place(r, exclude)
	if !ok {
		words := []string{"waits:"}
		for _, o := range s.Explain(r, exclude).Obstacles {
			words = append(words, strings.TrimSuffix(fmt.Sprintf("%s=%d", o.Rule, o.Nodes), "=0"))
		}
		return strings.Join(words, " ")
	}
	must(t, s.Assign(r, p))
	out := fmt.Sprintf("%s cpus=%v", p.Node, p.CPUs)
	for _, m := range p.Memory {
		out += fmt.Sprintf(" numa%d=%dMiB", m.NUMA, m.MiB)
	}
	return out
}
