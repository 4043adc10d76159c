package api

// The states of an artifact.
const (
	ArtifactClean    = "clean"
	ArtifactFlagged  = "flagged"
	ArtifactApproved = "approved"
	ArtifactRejected = "rejected"
	ArtifactMissing  = "missing"
	ArtifactFailed   = "failed"
	ArtifactExpired  = "expired"
	ArtifactLost     = "lost"
)

// The kinds of an artifact's finding.
const (
	FindingSecret     = "secret"
	FindingExecutable = "executable"
	// FindingEscape is a name or a link in an archive that may lead out of its folder.
	FindingEscape = "escape"
	// FindingUnscanned is content that nothing vouches for.
	FindingUnscanned = "unscanned"
	// FindingHeld means that the session was under a hold when it ended.
	FindingHeld = "held"
)
