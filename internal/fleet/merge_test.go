package fleet

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// summary is the difference between two fleets, without the fields.
func summary(old, updated *pb.Fleet) []string {
	var lines []string
	for _, c := range Diff(old, updated) {
		lines = append(lines, fmt.Sprintf("%s %s %s", c.Action, c.Kind, c.Name))
	}
	return lines
}

func TestMergeReplacesWholeObjectsAndKeepsTheRest(t *testing.T) {
	current := normalized(t, sample())
	got, err := Merge(current, &pb.Fleet{Pools: []*pb.Pool{newPool("acme", "support"), newPool("acme", "batch", "tickets/read")}}, false)
	if err != nil {
		t.Fatal(err)
	}
	want := sample()
	want.Pools[0].Tools = nil
	want.Pools = append(want.Pools, newPool("acme", "batch", "tickets/read"))
	assertEqual(t, normalized(t, want), got)

	got.Tenants[0].Name = "changed"
	assertEqual(t, normalized(t, sample()), current)
}

func TestMergePrunes(t *testing.T) {
	current := normalized(t, sample())
	got, err := Merge(current, &pb.Fleet{Tenants: []*pb.Tenant{{Name: "globex"}}}, true)
	if err != nil {
		t.Fatal(err)
	}
	assertEqual(t, []string{
		"delete tenant acme", "delete destination acme/tickets", "delete pool acme/support", "delete pool globex/research",
	}, summary(current, got))
}

func TestMergeRefuses(t *testing.T) {
	toolless := newDestination("acme", "tickets")
	toolless.Tools = nil
	for want, test := range map[string]struct {
		applied *pb.Fleet
		prune   bool
	}{
		"pool acme/a: is declared twice":                              {&pb.Fleet{Pools: []*pb.Pool{newPool("acme", "a"), newPool("acme", "a")}}, false},
		`pool acme/a: tenant: there is no tenant "acme"`:              {&pb.Fleet{Pools: []*pb.Pool{newPool("acme", "a")}}, true},
		`pool acme/support: tools: destination "tickets" has no tool`: {&pb.Fleet{Destinations: []*pb.Destination{toolless}}, false},
		"cannot prune without a fleet":                                {nil, true},
	} {
		_, err := Merge(normalized(t, sample()), test.applied, test.prune)
		assertError(t, err, want)
	}
}

func TestMergeKeepsWhatAnOlderReleaseAccepted(t *testing.T) {
	current := normalized(t, sample())
	current.Pools[0].Memory = "64MiB"
	got, err := Merge(current, &pb.Fleet{Tenants: []*pb.Tenant{{Name: "initech"}}}, false)
	if err != nil {
		t.Fatal(err)
	}
	assertEqual(t, []string{"create tenant initech"}, summary(current, got))

	current.Tenants = append(current.Tenants, &pb.Tenant{Name: "Old_Name"})
	_, err = Merge(current, &pb.Fleet{Pools: []*pb.Pool{newPool("nobody", "a")}}, false)
	assertError(t, err, "no tenant")
}

func TestWithout(t *testing.T) {
	f := normalized(t, sample())
	expect := func(wantErr error, want ...string) func(*pb.Fleet, error) {
		return func(got *pb.Fleet, err error) {
			t.Helper()
			if !errors.Is(err, wantErr) {
				t.Errorf("got %v, want %v", err, wantErr)
			} else if err == nil {
				assertEqual(t, want, summary(f, got))
			}
		}
	}
	expect(nil, "delete pool acme/support")(WithoutPool(f, "acme/support"))
	expect(ErrNotFound)(WithoutPool(f, "globex/support"))
	expect(ErrNotFound)(WithoutTenant(nil, "acme", true))
	expect(ErrInUse)(WithoutTenant(f, "acme", false))
	expect(nil, "delete tenant acme", "delete destination acme/tickets", "delete pool acme/support")(WithoutTenant(f, "acme", true))
	assertEqual(t, normalized(t, sample()), f)

	_, err := WithoutTenant(f, "globex", false)
	assertError(t, err, "--cascade")
	f.Pools = nil
	expect(ErrInUse)(WithoutTenant(f, "acme", false))
	expect(nil, "delete tenant globex")(WithoutTenant(f, "globex", false))
}

func TestDiff(t *testing.T) {
	old, updated := sample(), sample()
	old.Pools[0].Env = map[string]string{"GONE": "1", "SAME": "1"}
	updated.Pools[0].Env = map[string]string{"EMPTY": "", "SAME": "1"}
	updated.Pools[0].Ttl = durationpb.New(90 * time.Minute)
	updated.Pools[0].Tools = nil
	updated.Pools = updated.Pools[:1]
	updated.Destinations[0].Tools[0].Path = "/a"
	updated.Tenants = append(updated.Tenants, &pb.Tenant{Name: "bank", Quota: &pb.Quota{Cores: new(uint32(0))}})
	old, updated = normalized(t, old), normalized(t, updated)

	assertEqual(t, []*pb.Change{
		{Action: "create", Kind: "tenant", Name: "bank", Fields: []*pb.FieldChange{{Field: "quota.cores", New: "0"}}},
		{Action: "update", Kind: "destination", Name: "acme/tickets", Fields: []*pb.FieldChange{{Field: "tools.read.path", Old: "/**", New: "/a"}}},
		{Action: "update", Kind: "pool", Name: "acme/support", Fields: []*pb.FieldChange{
			{Field: "env.EMPTY", New: `""`},
			{Field: "env.GONE", Old: `"1"`},
			{Field: "tools", Old: "tickets/read"},
			{Field: "ttl", Old: "1h", New: "1h30m"},
		}},
		{Action: "delete", Kind: "pool", Name: "globex/research"},
	}, Diff(old, updated))
	assertEqual(t, 0, len(Diff(old, old)))
	assertEqual(t, 5, len(Diff(nil, old)))
}
