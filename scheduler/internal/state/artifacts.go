package state

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// artifactID is that of a session's artifact at the i-th of its pool's paths.
func artifactID(session string, i int) string {
	return fmt.Sprintf("a-%s-%d", strings.TrimPrefix(session, "s-"), i+1)
}

// recordArtifacts is called as a session ends, while its holds still stand. The pool says which
// paths there are, so a node can add none.
func (s *State) recordArtifacts(session *Session, exported []*wire.ExportedPath) {
	policy := session.Pool.Spec.GetArtifacts()
	room := uint64(fleet.ArtifactBytes(policy))
	for i, path := range policy.GetPaths() {
		at := slices.IndexFunc(exported, func(e *wire.ExportedPath) bool { return e.GetPath() == path })
		if at < 0 {
			continue
		}
		artifact := judgeExport(exported[at], room, s.Held(session))
		room -= artifact.GetSizeBytes()
		artifact.Id, artifact.Path, artifact.CreatedAt = artifactID(session.ID, i), path, timestamp(s.now)
		artifact.Session, artifact.Pool, artifact.Node = session.ID, session.Spec.GetPool(), session.Placement.Node
		if artifact.GetDigest() != "" {
			artifact.ExpiresAt = timestamp(s.now + int64(policy.GetKeep().AsDuration()))
		}
		record := &wire.ArtifactRecord{
			Sequence: s.nextSequence(), Artifact: artifact,
			Enrolment: s.nodes[artifact.Node].Identity().Enrolment, Traceparent: session.Spec.GetTraceparent(),
		}
		s.artifacts.add(record)
		s.witnessExport(record)
	}
}

// judgeExport calls an artifact clean only if a scan says so.
func judgeExport(exported *wire.ExportedPath, room uint64, held bool) *pb.Artifact {
	switch {
	case exported.GetMissing():
		return &pb.Artifact{State: api.ArtifactMissing, Reason: "the session had nothing at that path"}
	case exported.GetFailure() != "" || !wire.IsDigest(exported.GetDigest()) || exported.GetSizeBytes() > room:
		return &pb.Artifact{State: api.ArtifactFailed, Reason: cmp.Or(exported.GetFailure(), "its node's account of it is not valid")}
	}
	scan := cmp.Or(exported.GetScan(), wire.Unscanned("not_run"))
	artifact := &pb.Artifact{
		State: api.ArtifactClean, Digest: exported.GetDigest(), SizeBytes: exported.GetSizeBytes(), Directory: exported.GetDirectory(),
		Findings: scan.GetFindings(), FindingCount: max(scan.GetFindingCount(), uint32(len(scan.GetFindings()))),
	}
	if held {
		artifact.Findings = slices.Concat([]*pb.ArtifactFinding{{Kind: api.FindingHeld, Rule: "ended_under_hold"}}, artifact.Findings)
		artifact.FindingCount = max(artifact.FindingCount+1, artifact.FindingCount)
	}
	if artifact.FindingCount > 0 {
		artifact.State, artifact.Findings = api.ArtifactFlagged, artifact.Findings[:min(len(artifact.Findings), fleet.MaxFindings)]
	}
	return artifact
}

// reviewArtifact decides only what is flagged, and only once. So a review that a restore has lost
// leaves the artifact flagged, and never sets free one that was rejected.
func (s *State) reviewArtifact(command *wire.ReviewArtifact) error {
	record, err := s.Artifact(command.GetId())
	if err != nil {
		return err
	}
	verdict, action := api.ArtifactRejected, "reject"
	if command.GetApprove() {
		verdict, action = api.ArtifactApproved, "approve"
	}
	switch state := record.GetArtifact().GetState(); state {
	case verdict:
		return nil
	case api.ArtifactFlagged:
	default:
		return transport.Errorf(connect.CodeFailedPrecondition, "cannot %s artifact %s: it is %s, and only a flagged one takes a review", action, command.GetId(), state)
	}
	record = proto.CloneOf(record)
	record.ReviewedByTenant, record.Artifact.State = command.GetRole() == api.RoleTenantAdmin, verdict
	record.Artifact.Review = &pb.ArtifactReview{Approved: command.GetApprove(), Who: command.GetWho(), Reason: command.GetReason(), Time: timestamp(s.now)}
	s.artifacts.replace(record)
	s.witness(func() *pb.AuditEvent {
		event := ArtifactEvent(record, action)
		event.Who, event.Role, event.Reason = command.GetWho(), command.GetRole(), command.GetReason()
		return event
	})
	return nil
}

// Artifact returns the record with this id, or an error for the caller.
func (s *State) Artifact(id string) (*wire.ArtifactRecord, error) {
	if record := s.artifacts.byID[id]; record != nil {
		return record, nil
	}
	return nil, NoArtifact(id)
}

// NoArtifact is the error for an id that names no artifact, or none that the caller may know of.
func NoArtifact(id string) error {
	return notFound("artifact", transport.Clip(id, 64), "`bulkhead artifact list` shows the latest")
}

// Artifacts returns, oldest first, the records after a sequence number: all, or one session's. The
// caller must not keep the slice.
func (s *State) Artifacts(session string, after uint64) (records []*wire.ArtifactRecord) {
	if session == "" {
		return s.artifacts.records[s.artifacts.position(after+1):]
	}
	for i := range fleet.MaxArtifactPaths {
		if record := s.artifacts.byID[artifactID(session, i)]; record.GetSequence() > after && record.GetArtifact().GetSession() == session {
			records = append(records, record)
		}
	}
	return records
}

// ArtifactState adds what the record cannot know: that the content's time is up, or its node gone.
func (s *State) ArtifactState(record *wire.ArtifactRecord, now time.Time) string {
	artifact := record.GetArtifact()
	switch node := s.nodes[artifact.GetNode()]; {
	case artifact.GetDigest() == "" || artifact.GetState() == api.ArtifactRejected:
	case now.After(artifact.GetExpiresAt().AsTime()):
		return api.ArtifactExpired
	case node == nil || node.Revoked || node.Identity().Enrolment != record.GetEnrolment():
		return api.ArtifactLost
	}
	return artifact.GetState()
}

// ArtifactEvent begins an audit event about an artifact, which may have outlived its session's record.
func ArtifactEvent(record *wire.ArtifactRecord, action string) *pb.AuditEvent {
	artifact := record.GetArtifact()
	return &pb.AuditEvent{
		Kind: audit.KindArtifact, Action: action, Subject: artifact.GetId(), Traceparent: record.GetTraceparent(),
		Session: artifact.GetSession(), Pool: artifact.GetPool(), Node: artifact.GetNode(),
		Details: map[string]string{"path": artifact.GetPath(), "digest": artifact.GetDigest()},
	}
}

func (s *State) witnessExport(record *wire.ArtifactRecord) {
	s.witness(func() *pb.AuditEvent {
		artifact, event := record.GetArtifact(), ArtifactEvent(record, "export")
		event.Reason, event.Details["state"] = artifact.GetReason(), artifact.GetState()
		event.Details["bytes"] = strconv.FormatUint(artifact.GetSizeBytes(), 10)
		switch artifact.GetState() {
		case api.ArtifactFlagged:
			event.Outcome, event.Details["findings"] = audit.Denied, strconv.FormatUint(uint64(artifact.GetFindingCount()), 10)
			if findings := artifact.GetFindings(); len(findings) > 0 {
				event.Rule = findings[0].GetKind()
			}
		case api.ArtifactFailed:
			event.Outcome = audit.Failed
		}
		return event
	})
}
