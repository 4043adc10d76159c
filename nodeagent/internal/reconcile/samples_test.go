package reconcile

import (
	"errors"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

func TestSampleOfTheRecords(t *testing.T) {
	position := &wire.Position{Epoch: 2, Index: 41}
	run := &wire.Run{
		Version: record.Version, Vm: "vm-1", Isolation: "kvm", Position: position, Elapsed: durationpb.New(time.Minute),
		Argv: []string{"agent", "--yes"}, Env: []string{"MODE=test"}, User: "1000", Workdir: "/app",
		Wakes: 1, Cpus: []uint32{2, 6}, Parked: true, Outcome: &wire.Outcome{ExitCode: new(int32(3))},
		Assignment: &wire.Assignment{
			Session: "s-1", Started: true, Spec: &pb.SessionSpec{Pool: "acme/main", Group: "g"},
			Pool: &pb.Pool{Tenant: "acme", Name: "main", Vcpus: 1, Memory: "128MiB"}, Placement: &wire.Placement{Node: "n1", Cpus: []uint32{2, 6}},
		},
	}
	testkit.Samples(t, "sessions", record.Version, func(t *testing.T, dir string) {
		r := records{dir}
		ended, err := loadSpent(r.spentDir(), maxSpent)
		must(t, err)
		must(t, errors.Join(r.saveRun(run), r.savePosition(position), r.saveClaim("acme"), ended.add("s-0")))
	}, func(t *testing.T, dir string) {
		r := records{dir}
		runs, runsErr := r.loadRuns()
		followed, positionErr := r.loadPosition()
		claim, claimErr := r.loadClaim()
		ended, spentErr := loadSpent(r.spentDir(), maxSpent)
		must(t, errors.Join(runsErr, positionErr, claimErr, spentErr))
		if len(runs) != 1 || !proto.Equal(runs[0], run) {
			t.Errorf("got runs %v, want %v", runs, run)
		}
		if !proto.Equal(followed, position) || claim != "acme" || !ended.has("s-0") {
			t.Errorf("got position %v, claim %q and spent sessions %v", followed, claim, ended.order)
		}
	})
}
