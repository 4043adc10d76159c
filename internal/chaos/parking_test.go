package chaos

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
)

// takeTurnsThroughFaults has two sessions and their pool's warm VMs share the core beside a busy VM.
func (f *fleet) takeTurnsThroughFaults(agent *daemon, busy vm) {
	const name = "acme/idle"
	t, pool := f.t, newPool(name, "internal", 1)
	defer f.watchCores()()
	pool.Warm, pool.ParkAfter = 1, durationpb.New(time.Second)
	f.addPool(pool)
	claim := func() string {
		id := f.create(&pb.SessionSpec{Pool: name, Command: []string{"sleep", "1000000"}})
		if !f.awaitSession(id, api.SessionParked).GetWarmStart() {
			t.Fatalf("session %s claimed no warm VM", id)
		}
		return id
	}
	f.awaitWarmVM(name)
	first := claim()
	f.awaitWarmVM(name)
	f.awaitServers().kill()
	second := claim()
	f.heal()

	// The second wakes while the first is held, and while their agent restarts and loses its warm VM.
	lost := f.awaitWarmVM(name)
	scope := &pb.Scope{Kind: api.ScopeSession, Name: first}
	if receipt := get(f.Stops.Pause(t.Context(), &pb.StopRequest{Scope: scope}))(t); !receipt.GetConfirmed() {
		t.Fatalf("the pause of a parked session is not confirmed: %v", receipt)
	}
	agent.kill()
	agent.revive()
	f.execute(second, "echo kept >/tmp/note")
	if _, err := f.Guest.StartProcess(t.Context(), &pb.StartProcessRequest{Session: first, Process: "held", Command: []string{"true"}}); api.RefusalOf(err).GetReason() != api.RefusalHeld {
		t.Errorf("an exec in a held and parked session gave %v", err)
	}
	get(f.Stops.Resume(t.Context(), &pb.StopRequest{Scope: scope}))(t)
	f.execute(first, "! test -e /tmp/note")
	f.execute(second, "grep kept /tmp/note")
	f.poll(func(ctx context.Context) error {
		vms, err := f.warmVMs(ctx, name)
		if err == nil && slices.ContainsFunc(vms, func(vm *pb.WarmVM) bool { return vm.GetId() == lost }) {
			err = fmt.Errorf("the servers still count on warm VM %s", lost)
		}
		return err
	})

	f.awaitConfirmation(get(f.Stops.Revoke(t.Context(), &pb.StopRequest{Scope: poolScope(name)}))(t))
	if left := f.vmms(); !slices.Equal(left, []int{busy.vmm}) {
		t.Errorf("the revoke is confirmed, and the VMMs are %v, not only %d", left, busy.vmm)
	}
}

func (f *fleet) warmVMs(ctx context.Context, pool string) ([]*pb.WarmVM, error) {
	list, err := f.Sessions.ListWarmPools(ctx, &pb.ListWarmPoolsRequest{Pool: pool})
	if err != nil {
		return nil, err
	}
	return list.GetPools()[0].GetVms(), nil
}

func (f *fleet) awaitWarmVM(pool string) (id string) {
	f.t.Helper()
	f.poll(func(ctx context.Context) error {
		vms, err := f.warmVMs(ctx, pool)
		if len(vms) != 1 || vms[0].GetState() != api.WarmReady {
			return fmt.Errorf("the warm VMs are %v (%w)", vms, err)
		}
		id = vms[0].GetId()
		return nil
	})
	return id
}

func (f *fleet) execute(session, script string) {
	f.t.Helper()
	request := &pb.StartProcessRequest{Session: session, Process: fmt.Sprint("p", time.Now().UnixNano()), Command: []string{"sh", "-c", script}}
	get(f.Guest.StartProcess(f.t.Context(), request))(f.t)
	if code := get(f.Attach(f.t.Context(), session, request.GetProcess(), api.AttachOptions{}))(f.t); code != 0 {
		f.t.Fatalf("%q ended with code %d in session %s", script, code, session)
	}
}

// watchCores is P2 as the host sees it, until the function that it returns is called.
func (f *fleet) watchCores() (stop func()) {
	sampler := hosttest.FreezerOf(filepath.Join(f.dir, realNodeName)).SampleCores(f.t, 20*time.Millisecond)
	return func() {
		sampler.Stop()
		if seen := sampler.Seen(); len(seen.Shared) > 0 {
			f.t.Errorf("P2 is broken: the host saw %s", seen.Shared[0])
		} else if len(seen.Unfrozen) < 4 && !f.t.Failed() {
			f.t.Errorf("only %d VMs were seen unfrozen, which is too few for the check to mean anything", len(seen.Unfrozen))
		}
	}
}
