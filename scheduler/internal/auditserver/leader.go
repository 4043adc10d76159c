package auditserver

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/cluster"
)

const (
	membersPeriod = 250 * time.Millisecond
	// patience is how long a call waits for the other servers' copies.
	patience = 10 * time.Second
)

// leader is one term's knowledge of the other servers' copies.
type leader struct {
	*Trail
	term    context.Context
	cluster *cluster.Cluster

	// anchoring is held for a round.
	anchoring         *semaphore.Weighted
	anchorRate        *rate.Limiter
	searches, exports *semaphore.Weighted

	mu    sync.Mutex
	peers map[string]*peer // by id, and nil until the members have been listed
	// changed is closed and replaced when anything under mu changes.
	changed    chan struct{}
	allowances map[string]*allowance          // by writer
	searchers  map[string]*semaphore.Weighted // by tenant
	// moored says, of each chain that has been checked, whether the copy here has its anchor's record.
	moored map[string]bool
}

// Lead adds the leader's services to mux. They answer while run does, which returns when the term ends.
func (t *Trail) Lead(term context.Context, c *cluster.Cluster, mux *http.ServeMux, options connect.HandlerOption) (run func()) {
	l := &leader{
		Trail: t, term: term, cluster: c, changed: make(chan struct{}), allowances: map[string]*allowance{},
		anchoring: semaphore.NewWeighted(1), anchorRate: rate.NewLimiter(1, 1), moored: map[string]bool{},
		searches: semaphore.NewWeighted(maxSearches), searchers: map[string]*semaphore.Weighted{}, exports: semaphore.NewWeighted(maxExports),
	}
	mux.Handle(wireconnect.NewTrailServiceHandler(l, options))
	mux.Handle(bulkheadv1connect.NewAuditServiceHandler(l, options))
	return func() {
		t.leader.Store(l)
		defer t.leader.CompareAndSwap(l, nil)
		var loops sync.WaitGroup
		defer loops.Wait()
		loops.Go(func() {
			for transport.Sleep(term, anchorPeriod) {
				if err := l.anchorChains(term); err != nil && term.Err() == nil {
					t.Log.Warn().Err(err).Msg("cannot anchor the audit trail")
				}
			}
		})
		for ok := true; ok; ok = transport.Sleep(term, membersPeriod) {
			l.followMembers(&loops)
		}
	}
}

func (l *leader) followMembers(loops *sync.WaitGroup) {
	members := l.cluster.Raft.Members()
	l.update(func() {
		former := l.peers
		l.peers = map[string]*peer{}
		for _, member := range members {
			p := former[member.ID]
			if delete(former, member.ID); member.ID == l.ID {
				continue
			}
			if p == nil {
				ctx, cancel := context.WithCancel(l.term)
				p = &peer{leader: l, id: member.ID, stop: cancel, news: make(chan struct{}, 1)}
				loops.Go(func() { p.run(ctx) })
			}
			p.voter, l.peers[member.ID] = member.Voter, p
		}
		for _, removed := range former {
			removed.stop()
		}
	})
}

func (l *leader) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	close(l.changed)
	l.changed = make(chan struct{})
}

// await calls done under l.mu.
func (l *leader) await(ctx context.Context, what string, done func() bool) error {
	giveUp := time.NewTimer(patience)
	defer giveUp.Stop()
	for {
		l.mu.Lock()
		ready, changed := l.peers != nil && done(), l.changed
		l.mu.Unlock()
		if ready {
			return nil
		}
		select {
		case <-changed:
		case <-giveUp.C:
			return transport.Errorf(connect.CodeUnavailable, "%s; try again", what)
		case <-l.term.Done():
			return transport.Errorf(connect.CodeUnavailable, "the leader has changed; try again")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// awaitWhole returns once this copy has all that the servers within reach have: of one chain, or of all if producer is empty.
func (l *leader) awaitWhole(ctx context.Context, producer string) error {
	return l.await(ctx, "the new leader is still fetching the audit trail from the other servers", func() bool {
		return !slices.ContainsFunc(slices.Collect(maps.Values(l.peers)), func(p *peer) bool {
			return !p.tried || p.ahead[producer] || producer == "" && len(p.ahead) > 0
		})
	})
}

// secondCopy needs l.mu. It says how far another server has a chain, which is as far as this one if
// no other has a vote, and whether every copy within reach has forked from this one.
func (l *leader) secondCopy(producer string) (head chain.Head, forked bool) {
	alone, reached, agreeing := true, 0, 0
	for _, p := range l.peers {
		alone = alone && !p.voter
		if p.heads == nil {
			continue
		}
		reached++
		if theirs := p.heads[producer]; !theirs.GetForked() {
			if agreeing++; theirs.GetSequence() > head.Sequence {
				head = chain.Head{Sequence: theirs.GetSequence(), Hash: theirs.GetHash()}
			}
		}
	}
	if alone {
		return l.store.Head(producer), false
	}
	return head, reached > 0 && agreeing == 0
}
