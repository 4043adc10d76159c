package audit

import (
	"fmt"
	"slices"
	"strings"
)

var kinds = []string{
	KindCall, KindSession, KindPlacement, KindExec, KindDNS, KindConnection, KindRequest, KindIdentity,
	KindStop, KindTripwire, KindCapture, KindArtifact, KindApproval, KindDrill, KindDropped,
}

// CheckKind keeps a misspelt search from finding that nothing has happened.
func CheckKind(kind string) error {
	if slices.Contains(kinds, kind) {
		return nil
	}
	return fmt.Errorf("no event has kind %.40q; choose one of %s", kind, strings.Join(kinds, ", "))
}
