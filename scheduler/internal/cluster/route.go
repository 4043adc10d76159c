package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	"k8s.io/utils/lru"

	public "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	private "github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// electionPatience is how long after losing its leader a server keeps calls waiting for the next.
	// After that it is probably cut off, and refuses at once so that callers try elsewhere.
	electionPatience = 2 * time.Second
	// lastWords is how long calls to a former leader have to be answered, in case it is only hung.
	lastWords = 500 * time.Millisecond
	// catchUpTimeout bounds the wait for a leader that hangs, or for a server that is far behind.
	catchUpTimeout = 3 * time.Second
)

// route leads to the leader: to this server's own handler, or down a line to another server.
type route struct {
	leader  string
	handler http.Handler
	line    *transport.Line
	// open ends the calls that took this route.
	open  context.Context
	close context.CancelCauseFunc
}

// router takes each call to where it can be answered.
type router struct {
	*Cluster
	calls     *calls
	forwarded *lru.Cache

	mu sync.Mutex
	// own is set for a term that this server leads, and other while it follows.
	own, other *route
	lostAt     time.Time
	// changed is closed and replaced when either is.
	changed chan struct{}
	// inTouch ends once this server has known no leader for a lease, and so may have missed a revocation.
	inTouch   context.Context
	loseTouch context.CancelCauseFunc
}

func newRouter(c *Cluster) *router {
	r := &router{Cluster: c, calls: newCalls(), forwarded: lru.New(maxForwarded), lostAt: time.Now(), changed: make(chan struct{})}
	r.inTouch, r.loseTouch = context.WithCancelCause(context.Background())
	return r
}

func (r *router) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
	close(r.changed)
	r.changed = make(chan struct{})
}

func (r *router) install(term context.Context, handler http.Handler) {
	r.update(func() { r.own = &route{leader: r.config.Self.ID, handler: handler, open: term} })
}

func (r *router) followLeader(ctx context.Context) {
	var known string
	var cutOff, hangUp <-chan time.Time
	var former *route
	defer func() {
		r.update(func() {
			former.end()
			r.other.end()
		})
	}()
	for {
		leader, changed := r.Raft.Leader()
		if leader != known {
			r.config.Log.Info().Str("leader", NameOf(leader)).Msg("the leader has changed")
			r.update(func() {
				switch {
				case former != nil && former.leader == leader: // It only missed a heartbeat.
					r.other.end()
					r.other, former = former, nil
				case r.other != nil:
					former.end()
					r.other, former, hangUp = r.routeTo(leader), r.other, time.After(lastWords)
				default:
					r.other = r.routeTo(leader)
				}
				if cutOff = nil; leader == "" {
					r.lostAt, cutOff = time.Now(), time.After(r.config.Lease)
				} else if r.inTouch.Err() != nil {
					r.inTouch, r.loseTouch = context.WithCancelCause(context.Background())
				}
			})
			known = leader
		}
		select {
		case <-changed:
		case <-hangUp:
			former.end()
			former = nil
		case <-cutOff:
			r.update(func() { r.loseTouch(errCutOff) })
		case <-ctx.Done():
			return
		}
	}
}

func (r *router) routeTo(leader string) *route {
	if leader == "" || leader == r.config.Self.ID {
		return nil
	}
	to := &route{leader: leader, line: r.LineTo(leader)}
	to.open, to.close = context.WithCancelCause(context.Background())
	return to
}

func (to *route) end() {
	if to != nil {
		to.close(errLeaderChanged)
		to.line.HangUp()
	}
}

// toLeader waits out an election, but not a partition.
func (r *router) toLeader(ctx context.Context) (*route, error) {
	for {
		r.mu.Lock()
		own, other, changed, patience := r.own, r.other, r.changed, time.Until(r.lostAt.Add(electionPatience))
		r.mu.Unlock()
		switch leader, _ := r.Raft.Leader(); {
		case leader == r.config.Self.ID && own != nil && own.open.Err() == nil:
			return own, nil
		case other != nil && other.leader == leader:
			return other, nil
		case leader != "":
			patience = catchUpTimeout // It is known, and soon ready.
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, raftstore.NoLeader("the servers are electing one")
		case <-time.After(patience):
			members := r.Raft.Members()
			return nil, raftstore.NoLeader(fmt.Sprintf("%s knows of none that is ready, and reaches %d of %d servers",
				NameOf(r.config.Self.ID), len(r.answering(members, r.directory.answers())), len(members)))
		}
	}
}

func (r *router) catchUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, catchUpTimeout)
	defer cancel()
	to, err := r.toLeader(ctx)
	if err != nil {
		return err
	}
	if to.handler != nil {
		err = r.Raft.ConfirmLeader(ctx)
	} else {
		var read *wire.ReadIndexResponse
		if read, err = private.NewPeerServiceClient(to.line, transport.BaseURL).ReadIndex(ctx, &wire.ReadIndexRequest{}); err == nil {
			err = r.state.Await(ctx, func(s *state.State) (bool, error) { return s.Position().GetIndex() >= read.GetIndex(), nil })
		}
	}
	if err != nil {
		return raftstore.NoLeader(NameOf(r.config.Self.ID) + " cannot catch up with " + NameOf(to.leader))
	}
	return nil
}

func (r *router) handler(work Work) http.Handler {
	refusals := connect.NewErrorWriter()
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		request, forwarded, err := r.unwrap(request)
		if err == nil {
			err = r.calls.run(request, func(request *http.Request) error { return r.dispatch(w, request, work, forwarded) })
		}
		if err != nil {
			_ = refusals.Write(w, request, err) // The caller has hung up if this fails.
		}
	})
}

// dispatch returns an error only if it has written nothing.
func (r *router) dispatch(w http.ResponseWriter, request *http.Request, work Work, forwarded bool) error {
	ctx, procedure, local := request.Context(), request.URL.Path, work.Local
	switch {
	case work.Documents[procedure] != nil:
		if err := r.catchUp(ctx); err != nil {
			http.Error(w, "this server has no leader, so its copy may be out of date; try another", http.StatusServiceUnavailable)
		} else {
			work.Documents[procedure].ServeHTTP(w, request)
		}
		return nil

	case procedure == private.PeerServiceStatusProcedure || procedure == private.PeerServiceReadIndexProcedure,
		strings.HasPrefix(procedure, "/"+private.TrailCopyServiceName+"/"):
		local.ServeHTTP(w, request)
		return nil

	case procedure == public.ServerServiceListServersProcedure:
		// It is needed most when there is no leader, so the token is checked against what this server has.
		if err := r.catchUp(ctx); err != nil && r.Raft.Status().CommitIndex == 0 {
			return err
		}
		local.ServeHTTP(w, request)
		return nil

	case strings.HasPrefix(procedure, "/"+public.GuestServiceName+"/"), strings.HasPrefix(procedure, "/"+public.EvidenceServiceName+"/"), procedure == public.ArtifactContentServiceDownloadArtifactProcedure:
		// Streams into guests stay on this server, so that an election does not break them.
		if err := r.catchUp(ctx); err != nil {
			return err
		}
		r.mu.Lock()
		inTouch := r.inTouch
		r.mu.Unlock()
		local.ServeHTTP(w, within(inTouch, request))
		return nil
	}

	to, err := r.toLeader(ctx)
	switch {
	case err != nil:
		return err
	case to.handler == nil && forwarded:
		return raftstore.NoLeader(NameOf(r.config.Self.ID) + " has stopped leading")
	case to.handler == nil:
		return forward(to, w, request)
	}
	// Whatever a call reads, if only to refuse, must not be a deposed leader's state.
	if err := r.Raft.ConfirmLeader(ctx); err != nil {
		return raftstore.NoLeader(raftstore.ErrDeposed.Error())
	}
	to.handler.ServeHTTP(w, within(to.open, request))
	return nil
}

var (
	errLeaderChanged = errors.New("the leader has changed")
	errCutOff        = errors.New("this server has known no leader for a whole lease")
)
