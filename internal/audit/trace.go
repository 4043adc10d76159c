package audit

import (
	"regexp"
	"strings"
)

// TraceHeader is the W3C header by which a harness names its trace.
const TraceHeader = "Traceparent"

var traceparent = regexp.MustCompile(`^00-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}$`)

// TraceID returns the trace that a W3C traceparent belongs to, or "" if it is not one.
func TraceID(parent string) string {
	ids := traceparent.FindStringSubmatch(parent)
	if ids == nil || strings.Trim(ids[1], "0") == "" || strings.Trim(ids[2], "0") == "" {
		return ""
	}
	return ids[1]
}
