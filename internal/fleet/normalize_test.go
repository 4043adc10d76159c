package fleet

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func newPool(tenant, name string, grants ...string) *pb.Pool {
	return &pb.Pool{Tenant: tenant, Name: name, Sensitivity: "internal", Image: "builtin:busybox", Tools: grants}
}

func newDestination(tenant, name string) *pb.Destination {
	return &pb.Destination{
		Tenant: tenant, Name: name, Url: "https://" + name + ".test", Owner: "team", Purpose: "work",
		Tools: []*pb.Tool{{Name: "read", Method: "GET", Path: "/**"}},
	}
}

func sample() *pb.Fleet {
	return &pb.Fleet{
		Tenants:      []*pb.Tenant{{Name: "acme"}, {Name: "globex"}},
		Destinations: []*pb.Destination{newDestination("acme", "tickets")},
		Pools:        []*pb.Pool{newPool("acme", "support", "tickets/read"), newPool("globex", "research")},
	}
}

func normalized(t *testing.T, f *pb.Fleet) *pb.Fleet {
	t.Helper()
	f, err := Normalize(f)
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func assertEqual(t *testing.T, want, got any) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func assertError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want one with %q", err, want)
	}
}

func TestNormalizeGivesOneSpelling(t *testing.T) {
	written := &pb.Fleet{
		Tenants: []*pb.Tenant{
			{Name: "globex", Quota: &pb.Quota{}},
			{Name: "acme", Quota: &pb.Quota{Sessions: new(uint32(0)), Memory: new("2048 mi")}},
		},
		Destinations: []*pb.Destination{{
			Tenant: "acme", Name: "books", Url: "HTTPS://Bücher.Test.:443/", Owner: " team ", Purpose: "Read\n  books\n",
			Credential:    &pb.Credential{Secret: "token", As: "Bearer"},
			PrivateRanges: []string{"FD00:0::/8", "10.1.2.3"},
			Tools:         []*pb.Tool{{Name: "write", Method: "Put", Path: "/a"}, {Name: "read", Method: "get", Path: "/A"}},
		}},
		Pools: []*pb.Pool{{
			Tenant: "acme", Name: "p", Sensitivity: "Restricted", Image: " builtin:busybox",
			Tools: []string{"books/write", "books/read"},
		}},
	}
	want := &pb.Fleet{
		Tenants: []*pb.Tenant{
			{Name: "acme", Quota: &pb.Quota{Sessions: new(uint32(0)), Memory: new("2GiB")}},
			{Name: "globex"},
		},
		Destinations: []*pb.Destination{{
			Tenant: "acme", Name: "books", Url: "https://xn--bcher-kva.test", Owner: "team", Purpose: "Read books",
			Credential:    &pb.Credential{Secret: "token", As: "bearer"},
			PrivateRanges: []string{"10.1.2.3/32", "fd00::/8"},
			Tools:         []*pb.Tool{{Name: "read", Method: "GET", Path: "/A"}, {Name: "write", Method: "PUT", Path: "/a"}},
		}},
		Pools: []*pb.Pool{{
			Tenant: "acme", Name: "p", Sensitivity: "restricted", Image: "builtin:busybox",
			Vcpus: 1, Memory: "512MiB", Disk: "1GiB", CpuIsolation: "core", Overcommit: 1, Ttl: durationpb.New(time.Hour),
			Tools: []string{"books/read", "books/write"}, OnDisconnect: "freeze",
		}},
	}
	before := proto.CloneOf(written)
	assertEqual(t, want, normalized(t, written))
	assertEqual(t, want, normalized(t, want))
	assertEqual(t, before, written)
	assertEqual(t, &pb.Fleet{}, normalized(t, nil))
}

func TestNormalizeReportsOneProblemForOneFault(t *testing.T) {
	type parts struct {
		*pb.Fleet
		p *pb.Pool
		d *pb.Destination
	}
	for _, test := range []struct {
		spoil      func(parts)
		path, want string
	}{
		{func(f parts) { f.Tenants = append(f.Tenants, &pb.Tenant{Name: "shared"}) }, "tenants.2.name", "reserved"},
		{func(f parts) { f.Tenants = append(f.Tenants, &pb.Tenant{Name: "claimable"}) }, "tenants.2.name", "reserved"},
		{func(f parts) { f.Tenants = append(f.Tenants, &pb.Tenant{Name: "acme"}) }, "tenants.2", "tenant acme: is declared twice"},
		{func(f parts) { f.Tenants = append(f.Tenants, nil) }, "tenants.2.name", "tenant #3: name: is missing"},
		{func(f parts) { f.Tenants[0].Name = "Acme" }, "tenants.0.name", `as in "acme"`},
		{func(f parts) { f.Tenants[0].Quota = &pb.Quota{Memory: new("")} }, "tenants.0.quota.memory", "not a size"},
		{func(f parts) { f.p.Name = "My_Pool" }, "pools.0.name", `as in "my-pool"`},
		{func(f parts) { f.p.Tenant = "" }, "pools.0.tenant", "is missing"},
		{func(f parts) { f.p.Tenant = "acne" }, "pools.0.tenant", `did you mean "acme"?`},
		{func(f parts) { f.p.Sensitivity = "" }, "pools.0.sensitivity", "is missing; write public, internal, confidential or restricted"},
		{func(f parts) { f.p.Sensitivity = "internl" }, "pools.0.sensitivity", `did you mean "internal"?`},
		{func(f parts) { f.p.Image = "" }, "pools.0.image", "is missing"},
		{func(f parts) { f.p.Image = "registry.test/a@sha256:12" }, "pools.0.image", "pool acme/support: image: "},
		{func(f parts) { f.p.Vcpus = 256 }, "pools.0.vcpus", "from 1 to 255"},
		{func(f parts) { f.p.Memory = "512" }, "pools.0.memory", `pool acme/support: memory: "512" has no unit; write 512MiB`},
		{func(f parts) { f.p.Memory = "127MiB" }, "pools.0.memory", "from 128MiB to 4TiB"},
		{func(f parts) { f.p.Disk = "15MiB" }, "pools.0.disk", "from 16MiB to 8TiB"},
		{func(f parts) { f.p.OnDisconnect = "keep-running" }, "pools.0.on_disconnect", "keep_running"},
		{func(f parts) { f.p.CpuIsolation = "thread" }, "pools.0.cpu_isolation", "core, cache or node"},
		{func(f parts) { f.p.Overcommit = 257 }, "pools.0.overcommit", "from 1 to 256"},
		{func(f parts) { f.p.Ttl = durationpb.New(0) }, "pools.0.ttl", "from 1s to 720h"},
		{func(f parts) { f.p.Ttl = &durationpb.Duration{Seconds: 1 << 62} }, "pools.0.ttl", "out of range"},
		{func(f parts) { f.p.Warm = 1001 }, "pools.0.warm", "from 0 to 1000"},
		{func(f parts) { f.p.ParkAfter = durationpb.New(0) }, "pools.0.park_after", "leave it out so that sessions never park"},
		{func(f parts) { f.p.ParkAfter = &durationpb.Duration{Seconds: 1 << 62} }, "pools.0.park_after", "out of range"},
		{func(f parts) { f.p.ParkAfter, f.p.CpuIsolation = &durationpb.Duration{Seconds: 60}, "cache" }, "pools.0.park_after", "cpu_isolation cache"},
		{func(f parts) { f.p.ParkAfter, f.p.CpuIsolation = &durationpb.Duration{Seconds: 60}, "node" }, "pools.0.park_after", "cpu_isolation node"},
		{func(f parts) { f.p.Env = map[string]string{"A=B": ""} }, "pools.0.env.A=B", "not a variable name"},
		{func(f parts) { f.p.Tools = []string{"tickets"} }, "pools.0.tools.0", "write DESTINATION/TOOL"},
		{func(f parts) { f.p.Tools = []string{"tickets/raed"} }, "pools.0.tools.0", `did you mean "read"?`},
		{func(f parts) { f.p.Tools = []string{"tickets/read", "tickets/read"} }, "pools.0.tools.1", "listed twice"},
		{func(f parts) { f.Pools[1].Tools = f.p.Tools }, "pools.1.tools.0", `tenant "globex" has no destination "tickets"`},
		{func(f parts) { f.Pools[1].Tools = []string{"acme/tickets/read"} }, "pools.1.tools.0", "own tenant"},
		{func(f parts) { f.Pools = append(f.Pools, newPool("acme", "support")) }, "pools.2", "declared twice"},
		{func(f parts) { f.d.Tenant = "initech" }, "destinations.0.tenant", "no tenant"},
		{func(f parts) { f.d.Url = "" }, "destinations.0.url", "is missing"},
		{func(f parts) { f.d.Owner = " " }, "destinations.0.owner", "is missing"},
		{func(f parts) { f.d.Purpose = "\x1b[2J" }, "destinations.0.purpose", "control character"},
		{func(f parts) { f.d.Credential = &pb.Credential{Secret: "s"} }, "destinations.0.credential.as", "bearer, basic, header, jwt-svid or mtls"},
		{func(f parts) { f.d.Credential = &pb.Credential{Secret: "globex/s", As: "basic"} }, "destinations.0.credential.secret", "not a valid name"},
		{func(f parts) { f.d.PrivateRanges = []string{"10.0.0.1/8"} }, "destinations.0.private_ranges.0", "10.0.0.0/8 for the network or 10.0.0.1/32"},
		{func(f parts) { f.d.PrivateRanges = []string{"0.0.0.0/0"} }, "destinations.0.private_ranges.0", "every address"},
		{func(f parts) { f.d.PrivateRanges = []string{"::ffff:10.0.0.0/104"} }, "destinations.0.private_ranges.0", "IPv6 form"},
		{func(f parts) { f.d.PrivateRanges = []string{"010.0.0.0/8"} }, "destinations.0.private_ranges.0", "not a CIDR"},
		{func(f parts) { f.d.PrivateRanges = []string{"::1", "::1/128"} }, "destinations.0.private_ranges.1", "listed twice"},
		{func(f parts) { f.d.Tools[0].Method = "CONNECT" }, "destinations.0.tools.0.method", "destination acme/tickets: tool read: method"},
		{func(f parts) { f.d.Tools[0].Path = "/a/../b" }, "destinations.0.tools.0.path", "dot segment"},
		{func(f parts) { f.d.Tools = append(f.d.Tools, f.d.Tools[0]) }, "destinations.0.tools.1", "declared twice"},
		{func(f parts) {
			twin := newDestination("acme", "twin")
			twin.Url = "https://TICKETS.test:443"
			f.Destinations, f.p.Tools = append(f.Destinations, twin), append(f.p.Tools, "twin/read")
		}, "pools.0.tools.1", "cannot be told apart"},
		{func(f parts) {
			f.d.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
		}, "destinations.0", "upgrade the servers"},
		{func(f parts) { f.Pools = make([]*pb.Pool, maxObjects+1) }, "pools", "at most 10000"},
		{func(f parts) {
			for i := range maxFleetBytes/maxEnvBytes + 1 {
				p := newPool("acme", fmt.Sprint("p", i))
				p.Env = map[string]string{"A": strings.Repeat("a", maxEnvBytes-1)}
				f.Pools = append(f.Pools, p)
			}
		}, "", "the limit is 2097152"},
	} {
		t.Run(test.path, func(t *testing.T) {
			f := sample()
			test.spoil(parts{f, f.Pools[0], f.Destinations[0]})
			got, err := Normalize(f)
			problems, _ := errors.AsType[Problems](err)
			if got != nil || len(problems) != 1 {
				t.Fatalf("want one problem, got %v", err)
			}
			assertEqual(t, test.path, strings.Join(problems[0].Path, "."))
			assertError(t, err, test.want)
		})
	}
}

func TestProblemsAreBounded(t *testing.T) {
	_, err := Normalize(&pb.Fleet{Pools: make([]*pb.Pool, 1000)})
	problems, _ := errors.AsType[Problems](err)
	if len(problems) != MaxProblems+1 {
		t.Fatalf("got %d problems", len(problems))
	}
	assertError(t, problems[MaxProblems], "more problems")
}
