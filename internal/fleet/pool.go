package fleet

import (
	"cmp"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	defaultVCPUs      = 1
	defaultMemory     = "512MiB"
	defaultDisk       = "1GiB"
	defaultIsolation  = string(placement.IsolateCore)
	defaultOvercommit = 1
	defaultTTL        = time.Hour

	maxVCPUs             = 255
	minMemory, maxMemory = 128 * mebibyte, 4 * tebibyte
	minDisk, maxDisk     = 16 * mebibyte, 8 * tebibyte
	maxOvercommit        = 256
	minTTL, maxTTL       = time.Second, 30 * 24 * time.Hour
	minParkAfter         = time.Second
	maxWarm              = 1000
	maxImageBytes        = 1024
	maxGrants            = 256
)

var (
	isolations    = []string{string(placement.IsolateCore), string(placement.IsolateCache), string(placement.IsolateNode)}
	onDisconnects = []string{api.OnDisconnectFreeze, api.OnDisconnectKeepRunning}
)

func normalizePool(at site, p *pb.Pool) {
	checkKnownFields(at, p, p.Ttl, p.ParkAfter)
	// Sensitivity has no default, as a guess could put secret work on a public node.
	p.Sensitivity = normalizeWord(at.field("sensitivity"), p.Sensitivity, Sensitivities)
	p.Image = normalizeImage(at.field("image"), p.Image)
	p.Vcpus = checkCount(at.field("vcpus"), cmp.Or(p.Vcpus, defaultVCPUs), maxVCPUs)
	p.Memory = normalizeSize(at.field("memory"), cmp.Or(p.Memory, defaultMemory), minMemory, maxMemory)
	p.Disk = normalizeSize(at.field("disk"), cmp.Or(p.Disk, defaultDisk), minDisk, maxDisk)
	p.CpuIsolation = normalizeWord(at.field("cpu_isolation"), cmp.Or(p.CpuIsolation, defaultIsolation), isolations)
	p.Overcommit = checkCount(at.field("overcommit"), cmp.Or(p.Overcommit, defaultOvercommit), maxOvercommit)
	p.Ttl = normalizeTTL(at.field("ttl"), p.Ttl)
	if p.Warm > maxWarm {
		at.field("warm").failf("%d is out of range; write a number from 0 to %d", p.Warm, maxWarm)
	}
	p.ParkAfter = normalizeParkAfter(at.field("park_after"), p)
	p.OnDisconnect = normalizeWord(at.field("on_disconnect"), cmp.Or(p.OnDisconnect, api.OnDisconnectFreeze), onDisconnects)
	normalizePoolExceptions(at, p)
	checkEnv(at.field("env"), p.Env)
	checkGrants(at.field("tools"), p.Tools)
	normalizeArtifacts(at.field("artifacts"), p.Artifacts)
	normalizeTripwires(at.field("tripwires"), p)
}

func normalizeImage(at site, image string) string {
	image = strings.TrimSpace(image)
	if !at.require(image, "write builtin:busybox, REGISTRY/REPOSITORY:TAG or oci:PATH") {
		return image
	}
	if len(image) <= maxImageBytes {
		parsed, err := ref.Parse(image)
		if !at.check(err) {
			return image
		}
		image = parsed.String()
	}
	if len(image) > maxImageBytes {
		at.failf("is %d bytes long; use at most %d", len(image), maxImageBytes)
	}
	return image
}

func checkCount(at site, n, most uint32) uint32 {
	if n > most {
		at.failf("%d is out of range; write a number from 1 to %d", n, most)
	}
	return n
}

func normalizeTTL(at site, ttl *durationpb.Duration) *durationpb.Duration {
	if ttl == nil {
		return durationpb.New(defaultTTL)
	}
	d := ttl.AsDuration()
	if d < minTTL || d > maxTTL {
		at.failf("%s is out of range; write a duration from %s to %s", formatDuration(d), formatDuration(minTTL), formatDuration(maxTTL))
	}
	return durationpb.New(d)
}

func normalizeParkAfter(at site, p *pb.Pool) *durationpb.Duration {
	if p.ParkAfter == nil {
		return nil
	}
	d := p.ParkAfter.AsDuration()
	if d < minParkAfter || d > maxTTL {
		at.failf("%s is out of range; write a duration from %s to %s, or leave it out so that sessions never park",
			formatDuration(d), formatDuration(minParkAfter), formatDuration(maxTTL))
	}
	if isolation := placement.Isolation(p.CpuIsolation); isolation == placement.IsolateCache || isolation == placement.IsolateNode {
		at.failf("hands a session's caches to strangers while it lives, which cpu_isolation %s is there to prevent; remove one of the two", isolation)
	}
	return durationpb.New(d)
}

func checkGrants(at site, grants []string) {
	if !at.atMost(len(grants), maxGrants) {
		return
	}
	seen := declared{}
	for i, grant := range grants {
		if _, _, ok := splitGrant(grant); ok {
			seen.once(at.index(i), grant, spell.Quote(grant)+" is listed twice; remove one")
		} else {
			at.index(i).failf("%s is not a grant; write DESTINATION/TOOL or DESTINATION/*, naming a destination of the pool's own tenant", spell.Quote(grant))
		}
	}
}

func splitGrant(grant string) (destination, tool string, ok bool) {
	destination, tool, _ = strings.Cut(grant, "/")
	return destination, tool, destination != "" && tool != "" && !strings.Contains(tool, "/")
}
