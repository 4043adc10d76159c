// Package fleet validates, merges, compares and indexes the Fleet message: the tenants,
// destinations and pools that operators declare. It does no I/O, and never changes its arguments.
//
// A fleet enters through Normalize or Merge, which hold every rule. What they return is stored,
// and Compile reads it back without judging it again, so a stricter release still replays an old log.
package fleet

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	maxObjects = 10_000 // of each kind
	// The whole fleet travels in one message and one log entry.
	maxFleetBytes = 2 << 20
)

const declaredTwice = "is declared twice; remove or rename one"

// Normalize validates f and returns a canonical copy: defaults filled in, one spelling for each
// value, lists sorted. It is idempotent. The error is Problems.
func Normalize(f *pb.Fleet) (*pb.Fleet, error) {
	at := newSite()
	f = clone(f)
	if checkCounts(at, f) {
		normalizeObjects(at, f)
		checkReferences(at, f)
	}
	return finish(at, f)
}

func clone(f *pb.Fleet) *pb.Fleet {
	if f == nil {
		return &pb.Fleet{}
	}
	return proto.CloneOf(f)
}

func checkCounts(at site, f *pb.Fleet) bool {
	return at.field("tenants").atMost(len(f.Tenants), maxObjects) &&
		at.field("destinations").atMost(len(f.Destinations), maxObjects) &&
		at.field("pools").atMost(len(f.Pools), maxObjects)
}

// normalizeObjects respells each object in place. It moves nothing, so that paths stay true.
func normalizeObjects(at site, f *pb.Fleet) {
	checkKnownFields(at, f)
	tenants, destinations, pools := declared{}, declared{}, declared{}
	for i, t := range f.Tenants {
		at := at.object("tenant", i, "", t.Name)
		tenants.once(at, t.Name, declaredTwice)
		normalizeTenant(at, t)
	}
	for i, d := range f.Destinations {
		at := at.object("destination", i, d.Tenant, d.Name)
		checkOwned(at, d, destinations)
		normalizeDestination(at, d)
	}
	for i, p := range f.Pools {
		at := at.object("pool", i, p.Tenant, p.Name)
		checkOwned(at, p, pools)
		normalizePool(at, p)
	}
}

// finish sorts a fleet that has passed every other check.
func finish(at site, f *pb.Fleet) (*pb.Fleet, error) {
	if size := proto.Size(f); size > maxFleetBytes {
		at.failf("the fleet takes %d bytes and the limit is %d; remove objects or shorten env values", size, maxFleetBytes)
	}
	if err := at.err(); err != nil {
		return nil, err
	}
	slices.SortFunc(f.Tenants, func(a, b *pb.Tenant) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(f.Destinations, compareOwned)
	slices.SortFunc(f.Pools, compareOwned)
	for _, t := range f.Tenants {
		slices.Sort(t.NomadNamespaces)
	}
	for _, d := range f.Destinations {
		slices.Sort(d.PrivateRanges)
		slices.SortFunc(d.Tools, compareTools)
	}
	for _, p := range f.Pools {
		slices.Sort(p.Tools)
	}
	return f, nil
}

func compareTools(a, b *pb.Tool) int { return cmp.Compare(a.Name, b.Name) }

func compareOwned[T owned](a, b T) int {
	return cmp.Or(cmp.Compare(a.GetTenant(), b.GetTenant()), cmp.Compare(a.GetName(), b.GetName()))
}

func normalizeTenant(at site, t *pb.Tenant) {
	checkKnownFields(at, t, t.Quota)
	checkName(at.field("name"), t.Name)
	if t.Name == placement.Shared || t.Name == placement.Claimable {
		at.field("name").failf("%q is reserved for the tenancy of nodes; choose another name", t.Name)
	}
	checkNomadNamespaces(at.field("nomad_namespaces"), t.NomadNamespaces)
	if proto.Size(t.Quota) == 0 {
		t.Quota = nil
	} else if t.Quota.Memory != nil {
		t.Quota.Memory = new(normalizeSize(at.field("quota").field("memory"), *t.Quota.Memory, 0, maxSize))
	}
}

func checkOwned(at site, object owned, seen declared) {
	named := checkName(at.field("name"), object.GetName())
	if at.field("tenant").require(object.GetTenant(), "name the tenant that owns it") && named {
		seen.once(at, fullName(object), declaredTwice)
	}
}

func checkName(at site, name string) bool {
	return at.require(name, "give it a name") && at.check(ValidateName(name))
}

// checkKnownFields refuses what a newer client set: it may be a restriction that we would not enforce.
func checkKnownFields(at site, messages ...proto.Message) {
	for _, m := range messages {
		if len(m.ProtoReflect().GetUnknown()) > 0 {
			at.failf("sets a field that this release does not know; upgrade the servers first")
		}
	}
}

func normalizeSize(at site, size string, least, most int) string {
	mib, err := ParseSize(size)
	if !at.check(err) {
		return size
	}
	if mib < least || mib > most {
		at.failf("%s is out of range; write a size from %s to %s", FormatSize(mib), FormatSize(least), FormatSize(most))
	}
	return FormatSize(mib)
}

// normalizeWord returns the choice that word spells, in any letter case.
func normalizeWord(at site, word string, choices []string) string {
	word = strings.TrimSpace(word)
	if i := slices.IndexFunc(choices, func(choice string) bool { return strings.EqualFold(word, choice) }); i >= 0 {
		return choices[i]
	}
	last := len(choices) - 1
	fix := "write " + strings.Join(choices[:last], ", ") + " or " + choices[last]
	if at.require(word, fix) {
		at.unknown(spell.Quote(word)+" is not known", word, choices, fix)
	}
	return word
}
