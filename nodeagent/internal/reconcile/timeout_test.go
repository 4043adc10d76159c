package reconcile

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestATimeoutCountsFromWhenItWasSetEvenAcrossARestart(t *testing.T) {
	n := newNode(t)
	assignment := n.place("s", poolA)
	n.runAll()
	age := func(by time.Duration) {
		n.update(func() { n.sessions["s"].elapsed += by })
		n.passes()
	}

	age(20 * time.Minute)
	assignment.Timeout = &wire.Timeout{Length: durationpb.New(15 * time.Minute), Sequence: 1}
	n.Apply(n.snapshot())
	age(time.Minute)
	n.wantRunning("s")

	n.restart()
	n.Apply(n.snapshot())
	n.lease()
	n.wantRunning("s")
	age(15 * time.Minute)
	n.wantEnd("s", "it reached its timeout of 15m0s")
}
