package fleet

import (
	"testing"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

func compiled(t *testing.T, f *pb.Fleet) *Compiled {
	t.Helper()
	c, err := Compile(f)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestCompile(t *testing.T) {
	f := sample()
	f.Tenants[0].Quota = &pb.Quota{Sessions: new(uint32(0)), Vcpus: new(uint32(4)), Memory: new("1GiB")}
	f = normalized(t, f)
	c := compiled(t, f)

	const none = placement.Unlimited
	assertEqual(t, &Tenant{
		Name:         "acme",
		Quota:        placement.Quota{Sessions: 0, VCPUs: 4, Cores: none, MemoryMiB: 1024, ClaimedNodes: none},
		Destinations: map[string]*pb.Destination{"tickets": f.Destinations[0]},
	}, c.Tenants["acme"])
	assertEqual(t, placement.Quota{Sessions: none, VCPUs: none, Cores: none, MemoryMiB: none, ClaimedNodes: none}, c.Tenants["globex"].Quota)

	pool := c.Pools["acme/support"]
	assertEqual(t, &Pool{
		Spec: f.Pools[0], Name: "acme/support", Tenant: "acme", Sensitivity: "internal", Isolation: "core",
		VCPUs: 1, MemoryMiB: 512, DiskMiB: 1024, Overcommit: 1, TTL: time.Hour,
	}, pool)
	for destination, want := range map[string]bool{"tickets": true, "ticket": false, "tickets/read": false, "": false} {
		if pool.Grants(destination) != want {
			t.Errorf("Grants(%q) = %v", destination, !want)
		}
	}
	assertEqual(t, &pb.Fleet{}, compiled(t, nil).Spec)
}

func TestCompileAcceptsWhatNormalizeNowRefuses(t *testing.T) {
	c := compiled(t, &pb.Fleet{
		Tenants:      []*pb.Tenant{{Name: "shared"}},
		Destinations: []*pb.Destination{{Tenant: "shared", Name: "Old_Name", Url: "http://a.test"}},
		Pools:        []*pb.Pool{{Tenant: "shared", Name: "p", Image: "?", Vcpus: 9999, Memory: "1MiB", Disk: "1024MiB"}},
	})
	assertEqual(t, 1, c.Pools["shared/p"].MemoryMiB)
}

func TestCompileRefusesDamageWithoutPanicking(t *testing.T) {
	for want, f := range map[string]*pb.Fleet{
		`pool "/": memory`:              {Pools: []*pb.Pool{nil}},
		`pool "/": disk`:                {Pools: []*pb.Pool{{Memory: "1GiB", Disk: "-1GiB"}}},
		`pool "a/": its tenant`:         {Pools: []*pb.Pool{{Tenant: "a", Memory: "1GiB", Disk: "1GiB"}}},
		`destination "/": its tenant`:   {Destinations: []*pb.Destination{nil}},
		`"12" is not a normalised size`: {Tenants: []*pb.Tenant{nil, {Quota: &pb.Quota{Memory: new("12")}}}},
	} {
		_, err := Compile(f)
		assertError(t, err, want)
	}
}
