package api

// What has become of the evidence of a session that was revoked with keep_evidence.
const (
	EvidenceCapturing = "capturing"
	EvidenceKept      = "kept"
	EvidenceFailed    = "failed"
)

// The kinds of exception.
const (
	ExceptionMinIsolation    = "min_isolation"
	ExceptionLongLease       = "long_lease"
	ExceptionLongLivedKeys   = "long_lived_keys"
	ExceptionShortAudit      = "short_audit"
	ExceptionWeakIsolation   = "weak_isolation"
	ExceptionNoReservedCores = "no_reserved_cores"
	ExceptionPrivateRanges   = "private_ranges"
	ExceptionWildcard        = "wildcard"
	ExceptionPlainHTTP       = "plain_http"
	ExceptionUninspected     = "uninspected"
	ExceptionPrivateCA       = "private_ca"
	ExceptionWebSocket       = "websocket"
	ExceptionAllowInPath     = "allow_in_path"
	ExceptionKeepRunning     = "keep_running"
	ExceptionWorkloadAPI     = "workload_api"
	ExceptionLooseTripwire   = "loose_tripwire"
)

// RefusalExceptionExpired is the reason for which a pool takes no session once its exceptions have expired.
const RefusalExceptionExpired = "exception_expired"
