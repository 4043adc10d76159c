package fleet

import (
	"cmp"
	"path"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const (
	// MaxArtifactPaths is how many a pool may declare.
	MaxArtifactPaths = 16
	// MaxArtifactMiB is the highest max_size.
	MaxArtifactMiB = 256
	// MaxArtifactEntries bounds the files, links and directories in one artifact.
	MaxArtifactEntries = 10_000
	// MaxFindings is how many an artifact's record lists. The rest are only counted.
	MaxFindings = 8
)

const (
	defaultArtifactSize  = "16MiB"
	defaultKeep          = 7 * 24 * time.Hour
	minKeep, maxKeep     = time.Minute, 366 * 24 * time.Hour
	maxArtifactPathBytes = 255
)

// normalizeArtifacts keeps the order of the paths: the earlier ones have the first claim on max_size.
func normalizeArtifacts(at site, policy *pb.ArtifactPolicy) {
	if policy == nil {
		return
	}
	checkKnownFields(at, policy, policy.Keep)
	if len(policy.Paths) == 0 {
		at.field("paths").failf("is missing; list the files and directories that leave a session, or remove artifacts")
	}
	if at.field("paths").atMost(len(policy.Paths), MaxArtifactPaths) {
		seen := declared{}
		for i, text := range policy.Paths {
			at := at.field("paths").index(i)
			policy.Paths[i] = normalizeArtifactPath(at, text)
			seen.once(at, policy.Paths[i], spell.Quote(text)+" is listed twice; remove one")
		}
	}
	policy.MaxSize = normalizeSize(at.field("max_size"), cmp.Or(policy.MaxSize, defaultArtifactSize), mebibyte, MaxArtifactMiB)
	keep := cmp.Or(policy.Keep, durationpb.New(defaultKeep)).AsDuration()
	if keep < minKeep || keep > maxKeep {
		at.field("keep").failf("%s is out of range; write a duration from %s to %s", formatDuration(keep), formatDuration(minKeep), formatDuration(maxKeep))
	}
	policy.Keep = durationpb.New(keep)
}

func normalizeArtifactPath(at site, text string) string {
	switch {
	case !path.IsAbs(text):
		at.failf("%s is not an absolute path; write one such as /work/out", spell.Quote(text))
	case len(text) > maxArtifactPathBytes || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }):
		at.failf("%s is not fit to print; use at most %d bytes of ordinary text", spell.Quote(text), maxArtifactPathBytes)
	case strings.ContainsAny(text, "*?"):
		at.failf("%s looks like a pattern, and none is expanded; name the directory that the files are in", spell.Quote(text))
	case path.Clean(text) == "/":
		at.failf("%s is the whole guest; name a directory in it", spell.Quote(text))
	default:
		return path.Clean(text)
	}
	return text
}

// ArtifactBytes returns the max_size of a normalised policy.
func ArtifactBytes(policy *pb.ArtifactPolicy) int64 {
	mib, _ := ParseSize(policy.GetMaxSize()) // One that cannot be read allows nothing.
	return int64(mib) << 20
}
