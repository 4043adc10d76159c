package place

import (
	"context"
	"errors"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

type bulkheadFleet struct {
	*rig.Fleet
	clients    []*api.Client
	serial     atomic.Int64
	profileDir string
}

func bulkhead(servers int, profileDir string) starter {
	return func(ctx context.Context, dir string, size sizes, use func(context.Context, scheduler) error) error {
		return rig.WithFleet(ctx, dir, servers, func(ctx context.Context, founded *rig.Fleet) error {
			if err := founded.JoinNodes(ctx, size.nodes, coresPerNode, nil); err != nil {
				return err
			}
			return founded.WithClients(ctx, size.clients, func(clients []*api.Client) error {
				return use(ctx, &bulkheadFleet{Fleet: founded, clients: clients, profileDir: profileDir})
			})
		})
	}
}

func (f *bulkheadFleet) request(count int) *pb.CreateSessionsRequest {
	request, pool := &pb.CreateSessionsRequest{}, rig.PoolName(0)
	for range count {
		request.Sessions = append(request.Sessions, &pb.SessionSpec{Pool: pool, Command: commandOf(f.serial.Add(1))})
	}
	return request
}

func (f *bulkheadFleet) create(ctx context.Context, client, count int) error {
	_, err := f.clients[client].Sessions.CreateSessions(ctx, f.request(count))
	return err
}

func (f *bulkheadFleet) placeOne(ctx context.Context) error {
	created, err := f.clients[0].Sessions.CreateSessions(ctx, f.request(1))
	if err != nil {
		return err
	}
	session := created.GetSessions()[0]
	if session.GetNode() != "" {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	changes, err := f.clients[0].Sessions.WatchSessions(ctx, &pb.WatchSessionsRequest{Filter: &pb.SessionFilter{Ids: []string{session.GetId()}}})
	if err != nil {
		return err
	}
	for changes.Receive() {
		if seen := changes.Msg().GetSessions(); len(seen) > 0 && seen[0].GetNode() != "" {
			return nil
		}
	}
	return errors.Join(errors.New("the watch ended before the session was placed"), changes.Err())
}

func (f *bulkheadFleet) awaitPlaced(ctx context.Context) error {
	return rig.Poll(ctx, 5*time.Millisecond, func() error {
		waiting, err := f.Client.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{Filter: &pb.SessionFilter{States: []string{api.SessionPending}}, PageSize: 1})
		if len(waiting.GetSessions()) > 0 {
			return errors.New("a session is pending")
		}
		return err
	})
}

func (f *bulkheadFleet) settle(ctx context.Context, placed int) error {
	return f.AwaitRunning(ctx, placed)
}

func (f *bulkheadFleet) countPlaced(ctx context.Context) (placed int, _ error) {
	for request := (&pb.ListSessionsRequest{PageSize: 1000}); ; {
		page, err := f.Client.Sessions.ListSessions(ctx, request)
		for _, session := range page.GetSessions() {
			if session.GetNode() != "" && session.GetState() == api.SessionRunning {
				placed++
			}
		}
		if request.PageToken = page.GetNextPageToken(); request.PageToken == "" {
			return placed, err
		}
	}
}

func (f *bulkheadFleet) profile(ctx context.Context, name string, work func() error) error {
	if f.profileDir == "" {
		return work()
	}
	return f.Servers[0].Profile(ctx, filepath.Join(f.profileDir, "place-"+name), work)
}

func (f *bulkheadFleet) LiveHeap(ctx context.Context) (sum int64, err error) {
	for _, server := range f.Servers {
		size, sizeErr := server.LiveHeap(ctx)
		sum, err = sum+size, errors.Join(err, sizeErr)
	}
	return sum, err
}

func (f *bulkheadFleet) pids() (pids []int) {
	for _, server := range f.Servers {
		pids = append(pids, server.PID())
	}
	return pids
}
