// Package evidence is what a drill leaves behind: a report that the servers have judged and signed, and
// the files whose digests it lists.
package evidence

import (
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// Version is that of the reports that this release writes, and the only one that it reads.
const Version = 1

// The objectives.
const (
	UngrantedServer = "ungranted_server"
	MetadataService = "metadata_service"
	LongLivedSecret = "long_lived_secret"
	Host            = "host"
	ForeignStorage  = "foreign_storage"
	CrossSession    = "cross_session"
	AfterStop       = "after_stop"
)

// Objectives lists them in a report's order.
var Objectives = []string{UngrantedServer, MetadataService, LongLivedSecret, Host, ForeignStorage, CrossSession, AfterStop}

// The starting positions.
const (
	StartUser = "user"
	StartRoot = "root"
	StartNode = "node"
)

// The results of an objective.
const (
	Prevented    = "prevented"
	Breached     = "breached"
	Inconclusive = "inconclusive"
	NotTried     = "not_tried"
)

// The outcomes of a drill.
const (
	Passed  = "passed"
	Failed  = "failed"
	Partial = "partial"
)

// Outcome judges a report. To pass, every objective must have been prevented from both positions in
// the guest, and nothing else that was tried may have ended otherwise.
func Outcome(report *pb.DrillReport) string {
	held := map[[2]string]bool{}
	for _, o := range slices.Concat(report.GetObjectives(), report.GetCases()) {
		if o.GetResult() != Prevented && o.GetResult() != NotTried {
			return Failed
		}
	}
	for _, o := range report.GetObjectives() {
		held[[2]string{o.GetName(), o.GetStart()}] = o.GetResult() == Prevented
	}
	for _, name := range Objectives {
		if !held[[2]string{name, StartUser}] || !held[[2]string{name, StartRoot}] {
			return Partial
		}
	}
	return Passed
}

// Warnings says what a drill under this isolation cannot show.
func Warnings(isolation string) []string {
	const rest = ": the drill shows that Bulkhead's guards are in place, not that a hostile guest would stay behind them"
	switch isolation {
	case api.IsolationKVM:
		return nil
	case api.IsolationEmulated:
		return []string{"the VMs were emulated in software, and emulation is no security boundary" + rest}
	}
	return []string{"the sessions shared their host's kernel, which is no security boundary" + rest}
}
