package nodesync

import (
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	maxRuleBytes        = 64
	maxFindingPathBytes = 160
)

// boundedExports copies only what is known, and no more of it than a record holds.
func boundedExports(exports []*wire.ExportedPath) (copies []*wire.ExportedPath) {
	for _, e := range exports[:min(len(exports), fleet.MaxArtifactPaths)] {
		copied := &wire.ExportedPath{
			Path: transport.Clip(e.GetPath(), maxWordBytes), Digest: transport.Clip(e.GetDigest(), maxWordBytes), SizeBytes: e.GetSizeBytes(),
			Directory: e.GetDirectory(), Missing: e.GetMissing(), Failure: audit.Printable(e.GetFailure(), maxWordBytes),
		}
		if scan := e.GetScan(); scan.GetVersion() == wire.ScanVersion {
			findings := scan.GetFindings()
			copied.Scan = &wire.ScanResult{Version: wire.ScanVersion, FindingCount: max(scan.GetFindingCount(), uint32(len(findings)))}
			for _, f := range findings[:min(len(findings), fleet.MaxFindings)] {
				copied.Scan.Findings = append(copied.Scan.Findings, &pb.ArtifactFinding{
					Kind: audit.Printable(f.GetKind(), maxRuleBytes), Rule: audit.Printable(f.GetRule(), maxRuleBytes),
					Path: audit.Printable(f.GetPath(), maxFindingPathBytes), Line: f.GetLine(),
				})
			}
		}
		copies = append(copies, copied)
	}
	return copies
}
