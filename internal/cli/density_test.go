package cli

import (
	"context"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (f *fakeFleet) Wake(ctx context.Context, request *pb.WakeRequest) (*pb.WakeResponse, error) {
	return &pb.WakeResponse{}, f.needRunning(ctx, request.Session)
}

func (f *fakeFleet) ListWarmPools(_ context.Context, request *pb.ListWarmPoolsRequest) (*pb.ListWarmPoolsResponse, error) {
	pools := []*pb.WarmPool{
		{Pool: "acme/web", Wanted: 2, Vms: []*pb.WarmVM{
			{Id: "w1", State: api.WarmReady, Node: "n1"}, {Id: "w2", State: api.WarmBooting, Node: "n1", Cpus: []uint32{1}},
		}},
		{Pool: "acme/big", Wanted: 1, Problem: "too little memory is free"},
	}
	if request.Pool != "" {
		pools = pools[:1]
	}
	return &pb.ListWarmPoolsResponse{Pools: pools}, nil
}

func (f *fakeFleet) park(id string) {
	f.setState(id, api.SessionRunning)
	f.setState(id, api.SessionParked, func(s *pb.Session) { s.ParkedAt, s.WarmStart = timestamppb.Now(), true })
}

func TestCommandsSayWhyAParkedSessionWaits(t *testing.T) {
	for _, line := range []string{"session wake s1", "session exec s1 -- true"} {
		t.Run(line, func(t *testing.T) {
			f := newFakeFleet(t)
			f.park("s1")
			f.update(func() { f.explanation = "no core is free" })
			f.command(line).start().stderr.await(t, "session s1 is waiting: no core is free\n")
			contains(t, f.command("session list").exits(0).stdout.String(), "parked (waking)")
			contains(t, f.command("session show s1").exits(0).stdout.String(), "waits for cores", "Warm start:")
		})
	}
}

func TestSessionWakeGoesOnPastARefusal(t *testing.T) {
	f := newFakeFleet(t)
	f.setState("s1", api.SessionPaused)
	f.park("s2")
	f.command("session wait s2 --for running").exits(0).prints("s2 parked\n")
	f.update(func() { f.explanation = "no core is free" })
	wake := f.command("session wake s9 s1 s2").start()
	wake.stderr.await(t, "session s2 is waiting")
	f.setState("s2", api.SessionRunning)
	wake.exits(1, "no session s9", "session s1 is paused").prints("s2 running\n")
}

func TestRunSaysOnceThatItsSessionIsParked(t *testing.T) {
	f := fleetWithRunningSession(t)
	for _, state := range []string{api.SessionParked, api.SessionRunning, api.SessionParked, api.SessionPaused, api.SessionParked, api.SessionRunning} {
		f.announce(state)
	}
	f.exit(mainProcess, 0)
	said := f.command("run --pool acme/web").exits(0).stderr.String()
	for _, part := range []string{"`bulkhead session wake s1`", "is paused", "is resumed"} {
		if strings.Count(said, part) != 1 {
			t.Errorf("%q is not there exactly once in:\n%s", part, said)
		}
	}
}

func TestPoolWarm(t *testing.T) {
	f := newFakeFleet(t)
	f.command("pool warm").exits(0).prints(`POOL      WANTED  READY  BOOTING  RETIRING  PROBLEM
acme/web  2       1      1        0         -
acme/big  1       0      0        0         too little memory is free
`)
	contains(t, f.command("pool warm acme/web").exits(0).stdout.String(), `VM  STATE    NODE  CPUS  AGE
w1  ready    n1    -     -
w2  booting  n1    1     -
`)
}
