package nodeagent

import (
	"errors"
	"path/filepath"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/audit/spool"
)

const (
	auditDir = "audit"
	// lastWords is how long an agent that is stopping ships its trail. The next agent ships the rest.
	lastWords = 500 * time.Millisecond
	// lastWordsEver is that for a node that is about to be erased.
	lastWordsEver = time.Minute
)

// openTrail records and ships until closeTrail is called, with why the agent is stopping.
func (a *agent) openTrail() (closeTrail func(cause error), err error) {
	a.trail, err = spool.Open(spool.Config{
		Dir: filepath.Join(a.layout.data, auditDir), Writer: "node/" + a.enrolment.GetName(), MaxBytes: a.AuditSpoolBytes, Log: a.Log,
	})
	if err != nil {
		return nil, err
	}
	a.audit = a.trail
	stop := a.trail.Ship(a.uplink.Trail)
	return func(cause error) {
		if errors.Is(cause, errReleased) {
			stop(lastWordsEver)
		} else {
			stop(lastWords)
		}
		a.trail.Close()
	}, nil
}
