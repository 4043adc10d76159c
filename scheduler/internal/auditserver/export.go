package auditserver

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	manifestVersion = 1
	manifestPurpose = "audit manifest"
	// maxExports bounds the disk that exports keep from retention.
	maxExports = 4
)

// ExportAudit implements bulkheadv1connect.AuditServiceHandler.
func (l *leader) ExportAudit(ctx context.Context, _ *pb.ExportAuditRequest, stream *connect.ServerStream[pb.ExportAuditResponse]) error {
	if !l.exports.TryAcquire(1) {
		return transport.Errorf(connect.CodeResourceExhausted, "%d exports or verifications are running, which is the limit; wait for one to end", maxExports)
	}
	defer l.exports.Release(1)
	if err := l.anchorChains(ctx); err != nil {
		return err
	}
	first := &pb.ExportAuditResponse{}
	sendManifest := func() (err error) {
		if first != nil {
			err, first = stream.Send(first), nil
		}
		return err
	}
	err := l.store.Export(func() { first.Manifest = l.manifest() }, func(lines []byte) error {
		if err := sendManifest(); err != nil {
			return err
		}
		return stream.Send(&pb.ExportAuditResponse{Lines: lines})
	})
	if err != nil {
		return err
	}
	return sendManifest()
}

func (l *leader) manifest() *pb.AuditManifest {
	manifest := &pb.AuditManifest{Version: manifestVersion, Time: timestamppb.Now()}
	l.State.Read(func(s *state.State) {
		manifest.Epoch, manifest.Anchors = s.Position().GetEpoch(), s.SortedAuditAnchors()
	})
	manifest.SealedBy, manifest.Seal = l.Keyring.Seal(manifestPurpose, digestOf(manifest))
	return manifest
}

// digestOf spells the fields out, since no release promises the protobuf encoding of another.
func digestOf(manifest *pb.AuditManifest) []byte {
	sum := sha256.New()
	fmt.Fprintln(sum, manifest.GetVersion(), manifest.GetTime().GetSeconds(), manifest.GetTime().GetNanos(), manifest.GetEpoch())
	for _, a := range manifest.GetAnchors() {
		fmt.Fprintf(sum, "%q %d %q %d %d %d %d\n", a.GetProducer(), a.GetSequence(), a.GetHash(), a.GetExpired(), a.GetTime().GetSeconds(), a.GetTime().GetNanos(), a.GetEpoch())
	}
	return sum.Sum(nil)
}

// CheckAuditManifest implements bulkheadv1connect.AuditServiceHandler.
func (l *leader) CheckAuditManifest(_ context.Context, manifest *pb.AuditManifest) (*pb.CheckAuditManifestResponse, error) {
	if manifest.GetVersion() > manifestVersion {
		return nil, transport.Errorf(connect.CodeFailedPrecondition,
			"the export has version %d and these servers read %d; verify it with the release that made it", manifest.GetVersion(), manifestVersion)
	}
	sealed, err := l.Keyring.Unseal(manifestPurpose, manifest.GetSealedBy(), manifest.GetSeal())
	if err != nil || !bytes.Equal(sealed, digestOf(manifest)) {
		return nil, transport.Errorf(connect.CodeFailedPrecondition, "the export's anchors were changed, or are another fleet's; nothing in it can be verified")
	}
	return &pb.CheckAuditManifestResponse{}, nil
}
