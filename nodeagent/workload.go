package nodeagent

import (
	"fmt"
	"path/filepath"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/workloadapi"
)

// WorkloadSocket returns the path at which this host serves the SPIFFE Workload API for a session.
func WorkloadSocket(session string) (string, error) {
	if err := fleet.ValidateName(session); err != nil {
		return "", fmt.Errorf("cannot use that session id: %w", err)
	}
	found, err := filepath.Glob(filepath.Join("/run/bulkhead/*/vms/*", workloadapi.SocketName(session)))
	if err != nil || len(found) == 0 {
		return "", fmt.Errorf("there is no session %s with an agent on this host; run this as root on the node that `bulkhead session show` names", session)
	}
	return found[0], nil
}
