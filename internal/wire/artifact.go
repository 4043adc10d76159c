package wire

import (
	"encoding/hex"
	"hash"
	"regexp"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// ScanVersion is the version of a ScanResult.
const ScanVersion = 1

var digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// Digest names the content that a SHA-256 has been fed.
func Digest(sum hash.Hash) string { return "sha256:" + hex.EncodeToString(sum.Sum(nil)) }

// IsDigest reports whether Digest could have returned the text, which is then safe as a file's name.
func IsDigest(text string) bool { return digestPattern.MatchString(text) }

// Unscanned is the result of a scan that did not happen.
func Unscanned(rule string) *ScanResult {
	return &ScanResult{Version: ScanVersion, FindingCount: 1, Findings: []*pb.ArtifactFinding{{Kind: api.FindingUnscanned, Rule: rule}}}
}
