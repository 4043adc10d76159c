package fleet

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func withArtifacts(policy *pb.ArtifactPolicy) *pb.Fleet {
	pool := newPool("acme", "support")
	pool.Artifacts = policy
	return &pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme"}}, Pools: []*pb.Pool{pool}}
}

func TestArtifactsGetDefaultsAndKeepTheirOrder(t *testing.T) {
	got := normalized(t, withArtifacts(&pb.ArtifactPolicy{Paths: []string{"/work//out/", "/a/../patch"}}))
	want := &pb.ArtifactPolicy{Paths: []string{"/work/out", "/patch"}, MaxSize: "16MiB", Keep: durationpb.New(168 * time.Hour)}
	assertEqual(t, want, got.GetPools()[0].GetArtifacts())
}

func TestMistakesInArtifactsNameTheirFix(t *testing.T) {
	for want, policy := range map[string]*pb.ArtifactPolicy{
		"paths: is missing":    {MaxSize: "1MiB"},
		"not an absolute path": {Paths: []string{"out"}},
		"the whole guest":      {Paths: []string{"/work/.."}},
		"looks like a pattern": {Paths: []string{"/work/*.patch"}},
		"not fit to print":     {Paths: []string{"/work/\x1b[2J"}},
		"listed twice":         {Paths: []string{"/out", "/out/"}},
		"keep at most 16":      {Paths: strings.Fields(strings.Repeat("/out ", 17))},
		"from 1MiB to 256MiB":  {Paths: []string{"/out"}, MaxSize: "1GiB"},
		"keep: 0s is out of":   {Paths: []string{"/out"}, Keep: durationpb.New(0)},
	} {
		_, err := Normalize(withArtifacts(policy))
		assertError(t, err, want)
	}
}
