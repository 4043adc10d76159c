package rpc

import (
	"context"
	"maps"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func (v sessionService) WatchSessions(ctx context.Context, request *pb.WatchSessionsRequest, stream *connect.ServerStream[pb.WatchSessionsResponse]) error {
	filter, err := newFilter(authz.CallerOf(ctx), request.GetFilter())
	if err != nil {
		return err
	}
	w := watcher{filter: filter, sent: map[string]state.Version{}}
	var cursor state.Cursor
	for first := true; ; first = false {
		var ids []string
		var everything bool
		changed := v.State.ReadSince(&cursor, func(s *state.State, touched []string, all bool) {
			everything = all && len(filter.ids) == 0
			ids = w.stale(s, touched, all && !everything)
		})
		if everything { // As after any wide pause, which must not wait for this.
			ids = w.staleInAll(v.State)
		}
		// A page at a time, so that neither the lock nor a message grows with the fleet.
		for len(ids) > 0 || first {
			page := &pb.WatchSessionsResponse{}
			v.State.Read(func(s *state.State) { page.Sessions, ids = w.page(s, ids) })
			page.CaughtUp = !first || len(ids) == 0
			first = !page.CaughtUp
			if err := stream.Send(page); err != nil {
				return err
			}
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// watcher remembers the version of each matching session that its client has.
type watcher struct {
	filter filter
	sent   map[string]state.Version
}

// stale returns the ids of the sessions that the client must be sent.
func (w *watcher) stale(s *state.State, touched []string, all bool) (ids []string) {
	if all || len(w.sent) > 2*s.SessionCount() {
		maps.DeleteFunc(w.sent, func(id string, _ state.Version) bool { _, err := s.Session(id); return err != nil })
	}
	if all {
		for session := range w.filter.candidates(s, 0) {
			if w.isStale(s, session) {
				ids = append(ids, session.ID)
			}
		}
	}
	for _, id := range touched {
		if session, err := s.Session(id); err == nil && w.isStale(s, session) {
			ids = append(ids, id)
		}
	}
	return ids
}

// staleInAll is stale for every session, and lets writes through as it goes.
func (w *watcher) staleInAll(store *state.Store) (ids []string) {
	for s, session := range store.WalkSessions() {
		if w.isStale(s, session) {
			ids = append(ids, session.ID)
		}
	}
	return ids
}

func (w *watcher) isStale(s *state.State, session *state.Session) bool {
	if version, known := w.sent[session.ID]; known {
		return version != s.VersionOf(session)
	}
	return w.filter.matches(s, session)
}

func (w *watcher) page(s *state.State, ids []string) (page []*pb.Session, rest []string) {
	for size := 0; len(ids) > 0 && len(page) < maxPageSize && size < maxPageBytes; ids = ids[1:] {
		session, err := s.Session(ids[0])
		if err != nil || !w.isStale(s, session) {
			continue
		}
		described := s.Describe(session)
		page, size = append(page, described), size+proto.Size(described)
		if w.sent[session.ID] = s.VersionOf(session); !w.filter.matches(s, session) {
			delete(w.sent, session.ID)
		}
	}
	return page, ids
}
