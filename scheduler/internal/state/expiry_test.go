package state_test

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func TestAHoldDuringTheBootAddsNothingToALifetime(t *testing.T) {
	r, pools := newFleet(t, roomy()), setFleet(1, "a/x")
	pools.GetSetFleet().GetFleet().GetPools()[0].Ttl = durationpb.New(time.Hour)
	r.must(pools, create("", "a/x", "s"))
	r.must(r.plan())
	r.now = r.now.Add(time.Minute)
	r.must(pause("pool a/x"))
	r.now = r.now.Add(3 * time.Hour)
	r.must(resume("pool a/x"))
	r.now = r.now.Add(time.Minute)
	r.must(report("n1", started("s")))

	for _, store := range []*state.Store{r.store, restored(t, encode(t, r.store.Snapshot()))} {
		store.Read(func(s *state.State) {
			session, _ := s.Session("s")
			if left := s.Describe(session).GetExpiresAt().AsTime().Sub(r.now); left != time.Hour {
				t.Errorf("it has %s left of an hour", left)
			}
		})
	}
}
