package authz

import (
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Artifact is State.Artifact for the caller, to whom another's artifact does not exist.
func (c Caller) Artifact(s *state.State, id string) (*wire.ArtifactRecord, error) {
	if record, err := s.Artifact(id); err == nil && c.OwnsPool(record.GetArtifact().GetPool()) {
		return record, nil
	}
	return nil, state.NoArtifact(id)
}

// Reviews reports whether the caller may approve artifacts, and so see flagged ones.
func (c Caller) Reviews() bool { return c.Role == Operator || c.Role == TenantAdmin }

// aboutDownload files the download of one of the caller's artifacts under its session. For any other call it returns nil.
func (e Event) aboutDownload(s *state.State) *pb.AuditEvent {
	request, _ := e.request.(*pb.DownloadArtifactRequest)
	if request == nil {
		return nil
	}
	record, err := e.Caller.Artifact(s, request.GetId())
	if err != nil {
		return nil
	}
	if request.GetForReview() {
		return state.ArtifactEvent(record, "download_for_review")
	}
	return state.ArtifactEvent(record, "download")
}
