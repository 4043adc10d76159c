package churn

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

const (
	parkingPool = "tenant-00/parking"
	// steeredPool's sessions are ended through the API.
	steeredPool = "tenant-00/steered"
	realPool    = "tenant-00/real"

	lifetime     = 10 * time.Second
	fidgetPeriod = time.Second
	// maxPlain, maxSteered and maxReal bound the sessions of each kind, so that a slow machine does not fill the queue.
	maxPlain, maxSteered, maxReal = 5500, 100, 2
)

// load is what the fleet is put through.
type load struct {
	*rig.Fleet
	ends  *rig.Ender
	tally tally

	serial, poolSerial   atomic.Int64
	plain, steered, real atomic.Int64
	// realAtRest is held for reading while a session is on the real node, whose size is small beside one.
	realAtRest sync.RWMutex
	// These are the ids of the first receipts for a session and for a pool.
	firstNarrow, firstWide atomic.Pointer[string]
}

type stream struct {
	rate float64
	call func(context.Context) error
}

func (l *load) streams() []stream {
	return []stream{{100, l.create}, {20, l.end}, {10, l.steer}, {5, l.pausePool}, {1, l.runCommand}}
}

func newLoad(ctx context.Context, f *rig.Fleet, nodes int) (*load, error) {
	parking := rig.Pool(parkingPool)
	parking.ParkAfter, parking.Warm = durationpb.New(time.Minute), 4
	runc := rig.Pool(realPool)
	runc.Sensitivity, runc.Image, runc.Vcpus, runc.Memory = realSensitivity, "builtin:busybox", 1, "256MiB"
	if _, err := f.Client.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: &pb.Fleet{Pools: []*pb.Pool{parking, runc, rig.Pool(steeredPool)}}}); err != nil {
		return nil, err
	}
	l := &load{Fleet: f, ends: rig.NewEnder(f)}
	if err := f.JoinNodes(ctx, nodes, coresPerNode, l.observe); err != nil {
		return nil, err
	}
	for _, node := range f.Nodes {
		go node.Fidget(ctx, fidgetPeriod)
	}
	return l, nil
}

func (l *load) observe(event simnode.Event) {
	switch {
	case event.Kind == simnode.Started && event.Pool != steeredPool:
		l.ends.Add(event)
	case event.Kind == simnode.Ended && event.Cause == simnode.Exited:
		l.plain.Add(-1)
		l.tally[exits].Add(1)
	case event.Kind == simnode.Woken:
		l.tally[wakes].Add(1)
	}
}

func (l *load) createOne(ctx context.Context, spec *pb.SessionSpec) (id string, _ error) {
	spec.Group = strings.ToLower(rand.Text())
	for i := range 8 {
		spec.Labels[fmt.Sprint("note-", i)] = strings.Repeat(spec.GetGroup(), 9)
	}
	created, err := l.Client.Sessions.CreateSessions(ctx, &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{spec}})
	if err != nil {
		return "", err
	}
	return created.GetSessions()[0].GetId(), nil
}

// admit counts one more, unless that would be too many.
func admit(count *atomic.Int64, limit int64) bool {
	admitted := count.Add(1) <= limit
	if !admitted {
		count.Add(-1)
	}
	return admitted
}

func (l *load) create(ctx context.Context) error {
	if !admit(&l.plain, maxPlain) {
		return nil
	}
	serial, pool := int(l.serial.Add(1)), parkingPool
	if serial%10 != 0 {
		pool = rig.PoolName(serial / 10)
	}
	_, err := l.createOne(ctx, rig.SessionSpec(pool))
	if api.RefusalOf(err).GetReason() == api.RefusalHeld { // Its pool is paused just now.
		l.plain.Add(-1)
		return nil
	}
	return err
}

func (l *load) end(context.Context) error {
	l.ends.End(lifetime)
	return nil
}

func (l *load) steer(ctx context.Context) error {
	if !admit(&l.steered, maxSteered) {
		return nil
	}
	defer l.steered.Add(-1)
	id, err := l.createOne(ctx, rig.SessionSpec(steeredPool))
	if err != nil {
		return err
	}
	if _, err := l.await(ctx, id, api.SessionRunning); err != nil {
		return err
	}
	scope := &pb.Scope{Kind: api.ScopeSession, Name: id}
	if err := l.pauseAndResume(ctx, scope, &l.firstNarrow); err != nil {
		return err
	}
	if l.tally[steers].Add(1)%2 == 0 {
		_, err = l.Client.Stops.Revoke(ctx, &pb.StopRequest{Scope: scope})
	} else {
		_, err = l.Client.Sessions.StopSession(ctx, &pb.StopSessionRequest{Id: id})
	}
	return err
}

func (l *load) pausePool(ctx context.Context) error {
	defer l.tally[poolPauses].Add(1)
	return l.pauseAndResume(ctx, &pb.Scope{Kind: api.ScopePool, Name: rig.PoolName(int(l.poolSerial.Add(1)))}, &l.firstWide)
}

func (l *load) pauseAndResume(ctx context.Context, scope *pb.Scope, first *atomic.Pointer[string]) error {
	for _, call := range []func(context.Context, *pb.StopRequest) (*pb.Receipt, error){l.Client.Stops.Pause, l.Client.Stops.Resume} {
		receipt, err := call(ctx, &pb.StopRequest{Scope: scope})
		if err != nil {
			return err
		}
		if !receipt.GetConfirmed() {
			return fmt.Errorf("%d nodes did not confirm the %s of %s", receipt.GetUnconfirmed(), receipt.GetAction(), scope.GetName())
		}
		first.CompareAndSwap(nil, &receipt.Id)
	}
	return nil
}

func (l *load) runCommand(ctx context.Context) error {
	if !admit(&l.real, maxReal) {
		return nil
	}
	defer l.real.Add(-1)
	l.realAtRest.RLock()
	defer l.realAtRest.RUnlock()
	spec := rig.SessionSpec(realPool)
	spec.Command = []string{"echo", "hello"}
	id, err := l.createOne(ctx, spec)
	if err != nil {
		return err
	}
	session, err := l.await(ctx, id, api.SessionExited, api.SessionFailed, api.SessionLost)
	if err == nil && (session.ExitCode == nil || session.GetExitCode() != 0) {
		err = fmt.Errorf("a session on the real node is %s, with code %d: %s", session.GetState(), session.GetExitCode(), session.GetReason())
	}
	l.tally[commands].Add(1)
	return err
}

// await outlasts an election, which ends a watch.
func (l *load) await(ctx context.Context, id string, states ...string) (session *pb.Session, _ error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	err := rig.SlowlyUntil(ctx, func() (err error) {
		session, err = l.watch(ctx, id, states)
		return err
	})
	return session, err
}

func (l *load) watch(ctx context.Context, id string, states []string) (*pb.Session, error) {
	changes, err := l.Client.Sessions.WatchSessions(ctx, &pb.WatchSessionsRequest{Filter: &pb.SessionFilter{Ids: []string{id}}})
	if err != nil {
		return nil, err
	}
	defer changes.Close()
	for changes.Receive() {
		if seen := changes.Msg().GetSessions(); len(seen) > 0 && slices.Contains(states, seen[0].GetState()) {
			return seen[0], nil
		}
	}
	return nil, errors.Join(fmt.Errorf("the watch ended before session %s was %s", id, states[0]), changes.Err())
}
