package auditserver

import (
	"context"
	"maps"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// maxAnchors keeps one command to about half of a batch. The rest wait for the next round.
const maxAnchors = 4096

// anchorChains writes at most one command a second, and none if nothing has moved.
func (l *leader) anchorChains(ctx context.Context) error {
	if err := l.anchoring.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.anchoring.Release(1)
	if err := l.awaitWhole(ctx, ""); err != nil {
		return err
	}
	command, evictions := l.planAnchors(l.now())
	if len(command.GetAnchors())+len(command.GetForget()) == 0 {
		return nil
	}
	if err := l.anchorRate.Wait(ctx); err != nil {
		return err
	}
	if _, err := l.cluster.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_AnchorTrail{AnchorTrail: command}}); err != nil {
		return err
	}
	for _, eviction := range evictions {
		l.evicted.Add(eviction.GetCount())
		l.Spool.Record(eviction)
	}
	l.sweep()
	return nil
}

func (l *leader) planAnchors(now time.Time) (command *wire.AnchorTrail, evictions []*pb.AuditEvent) {
	standing := l.anchors()
	planned := maps.Clone(standing)
	for producer := range l.store.Heads() {
		if head, ok := l.nextAnchor(producer, standing[producer]); ok {
			planned[producer] = &pb.AuditAnchor{Producer: producer, Sequence: head.Sequence, Hash: head.Hash, Expired: standing[producer].GetExpired()}
		}
	}
	command, expiries := &wire.AnchorTrail{}, l.store.Expiries(planned, now)
	for producer, anchor := range planned {
		if len(command.Anchors)+len(command.Forget) == maxAnchors {
			break
		}
		expired := max(anchor.GetExpired(), expiries[producer].Sequence)
		if stale := anchor == standing[producer] && now.Sub(anchor.GetTime().AsTime()) > l.Limits.Age; stale {
			// A spent anchor stays this long so that no server still has a copy to bring back.
			if anchor.GetExpired() == anchor.GetSequence() {
				command.Forget = append(command.Forget, producer)
				l.update(func() { delete(l.moored, producer) })
				continue
			}
			expired = anchor.GetSequence()
		}
		if anchor != standing[producer] || expired > anchor.GetExpired() {
			command.Anchors = append(command.Anchors, &pb.AuditAnchor{Producer: producer, Sequence: anchor.GetSequence(), Hash: anchor.GetHash(), Expired: expired})
		}
		if early := expiries[producer].Early; early > 0 {
			evictions = append(evictions, &pb.AuditEvent{
				Kind: audit.KindDropped, Action: "retention", Subject: producer, Count: early, Reason: "the trail has reached --audit-size",
			})
		}
	}
	return command, evictions
}

// nextAnchor is the last record that two servers have. A copy that has lost its standing anchor gets
// no new one, or rewriting a chain and waiting would be enough.
func (l *leader) nextAnchor(producer string, standing *pb.AuditAnchor) (chain.Head, bool) {
	l.mu.Lock()
	head, _ := l.secondCopy(producer)
	l.mu.Unlock()
	if head.Sequence <= standing.GetSequence() || !l.store.Holds(producer, head) {
		return head, false
	}
	l.mu.Lock()
	moored := l.moored[producer]
	l.mu.Unlock()
	if !moored {
		moored = standing.GetExpired() == standing.GetSequence() || l.store.Holds(producer, chain.Head{Sequence: standing.GetSequence(), Hash: standing.GetHash()})
		l.update(func() { l.moored[producer] = moored })
	}
	return head, moored
}

// isAdrift is true of a chain that can never be anchored again, and so must not grow.
func (l *leader) isAdrift(producer string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	moored, checked := l.moored[producer]
	return checked && !moored
}
