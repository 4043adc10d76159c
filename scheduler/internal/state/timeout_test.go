package state_test

import (
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func setTimeout(id string, length *durationpb.Duration, onlyLonger bool) *wire.Command {
	return &wire.Command{Kind: &wire.Command_SetTimeout{SetTimeout: &wire.SetTimeout{Session: id, Length: length, OnlyLonger: onlyLonger}}}
}

func TestATimeoutStaysWithinTheTTLAndWaitsForAHold(t *testing.T) {
	minutes := func(n time.Duration) *durationpb.Duration { return durationpb.New(n * time.Minute) }
	r, pools := newFleet(t, roomy()), setFleet(1, "a/x")
	pools.GetSetFleet().GetFleet().GetPools()[0].Ttl = minutes(60)
	r.must(pools)
	refused := func(code connect.Code, command *wire.Command) {
		t.Helper()
		if err := r.do(command)[0].Err; connect.CodeOf(err) != code {
			t.Errorf("%v: got %v, want %s", command, err, code)
		}
	}
	// Zero means that the session shows no end.
	wantLeft := func(want time.Duration) {
		t.Helper()
		for _, store := range []*state.Store{r.store, restored(t, encode(t, r.store.Snapshot()))} {
			store.Read(func(s *state.State) {
				session, _ := s.Session("s")
				var left time.Duration
				if end := s.Describe(session).GetExpiresAt(); end != nil {
					left = end.AsTime().Sub(r.now)
				}
				if left != want*time.Minute {
					t.Errorf("it has %s left, want %d minutes", left, want)
				}
			})
		}
	}

	withTimeout := func(length *durationpb.Duration) *wire.Command {
		command := create("", "a/x", "s")
		command.GetCreateSessions().GetSpecs()[0].Timeout = length
		return command
	}
	refused(connect.CodeOutOfRange, withTimeout(minutes(61)))
	r.must(withTimeout(minutes(5)))
	refused(connect.CodeFailedPrecondition, setTimeout("s", minutes(1), false))
	r.must(r.plan())
	wantLeft(0)
	r.now = r.now.Add(time.Minute)
	r.must(report("n1", started("s")))
	wantLeft(5)

	r.now = r.now.Add(2 * time.Minute)
	r.must(setTimeout("s", minutes(1), true))
	wantLeft(3)
	r.must(setTimeout("s", minutes(10), true), pause("pool a/x"))
	wantLeft(0)
	r.now = r.now.Add(3 * time.Hour)
	r.must(resume("pool a/x"))
	wantLeft(10)

	refused(connect.CodeOutOfRange, setTimeout("s", minutes(59), false))
	r.must(setTimeout("s", minutes(1), false))
	wantLeft(1)
	r.must(setTimeout("s", nil, false))
	wantLeft(58)
	r.must(stop("s", 0))
	r.refused(api.RefusalNotRunning, setTimeout("s", minutes(1), false))
}
