package auditserver

import (
	"context"
	"maps"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/cluster"
)

const (
	listTimeout = 3 * time.Second
	copyTimeout = 10 * time.Second
	// relistPeriod is how soon a server that has lost records of a quiet chain gets them again.
	relistPeriod = 30 * time.Second
	maxHeadBytes = 32 << 20
	// A server takes none of a piece if it has yet to apply an expiry. If that lasts, this copy has a gap.
	stallPause = 250 * time.Millisecond
	maxStalls  = 40
)

// peer keeps another server's copy and the leader's alike.
type peer struct {
	leader *leader
	id     string
	stop   context.CancelFunc
	// news says that the leader's copy has grown.
	news   chan struct{}
	client wireconnect.TrailCopyServiceClient
	stalls map[string]int

	// The rest is written under leader.mu, and all but voter only by run.
	voter bool
	// tried is set once the server has answered, or has failed to.
	tried bool
	// heads is nil while it is out of reach.
	heads map[string]*wire.TrailHead
	// ahead has the chains that are still to be fetched from it.
	ahead map[string]bool
}

func (p *peer) run(ctx context.Context) {
	line := p.leader.cluster.LineTo(p.id)
	defer line.HangUp()
	p.client = wireconnect.NewTrailCopyServiceClient(line, transport.BaseURL, connect.WithReadMaxBytes(maxHeadBytes))
	for pauses := (transport.Backoff{}); ctx.Err() == nil; {
		err := p.list(ctx)
		if err == nil {
			err = p.fetch(ctx)
		}
		if err == nil {
			err = p.keepSending(ctx)
		}
		if err == nil {
			pauses = transport.Backoff{}
			continue
		}
		p.leader.Log.Debug().Err(err).Str("server", cluster.NameOf(p.id)).Msg("cannot copy the audit trail")
		p.leader.update(func() { p.tried, p.heads, p.ahead = true, nil, nil })
		line.HangUp()
		_ = pauses.Wait(ctx)
	}
}

func (p *peer) list(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	list, err := p.client.ListTrailHeads(ctx, &wire.ListTrailHeadsRequest{})
	if err != nil {
		return err
	}
	heads, ahead, anchors := map[string]*wire.TrailHead{}, map[string]bool{}, p.leader.anchors()
	for _, theirs := range list.GetHeads() {
		producer := theirs.GetProducer()
		ours := p.leader.store.Head(producer)
		heads[producer], theirs.Forked = theirs, theirs.GetSequence() == ours.Sequence && theirs.GetHash() != ours.Hash
		if theirs.GetSequence() > max(ours.Sequence, anchors[producer].GetExpired()) {
			ahead[producer] = true
		}
	}
	p.leader.update(func() { p.tried, p.heads, p.ahead = true, heads, ahead })
	return nil
}

// fetch takes what an earlier leader gave that server and not this one.
func (p *peer) fetch(ctx context.Context) error {
	for producer := range maps.Clone(p.ahead) {
		forked := false
		for have := p.leader.store.Head(producer).Sequence; !forked && have < p.heads[producer].GetSequence(); {
			timed, cancel := context.WithTimeout(ctx, copyTimeout)
			got, err := p.client.GetTrail(timed, &wire.GetTrailRequest{Producer: producer, After: have})
			cancel()
			if err != nil {
				return err
			}
			ours, err := p.leader.keep(got.GetPiece())
			if err != nil {
				return err
			}
			forked, have = ours.GetForked() || ours.GetSequence() <= have, ours.GetSequence()
		}
		p.leader.update(func() {
			p.heads[producer].Forked = forked
			delete(p.ahead, producer)
			p.leader.tellPeers()
		})
	}
	return nil
}

// tellPeers needs l.mu.
func (l *leader) tellPeers() {
	for _, p := range l.peers {
		p.tell()
	}
}

func (p *peer) tell() {
	select {
	case p.news <- struct{}{}:
	default:
	}
}

// keepSending returns nil when it is time to list the heads again.
func (p *peer) keepSending(ctx context.Context) error {
	p.stalls = map[string]int{}
	relist := time.NewTimer(relistPeriod)
	defer relist.Stop()
	for {
		if err := p.send(ctx); err != nil {
			return err
		}
		select {
		case <-p.news:
		case <-relist.C:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

// send puts the next piece of each chain that the server is behind with.
func (p *peer) send(ctx context.Context) error {
	request, size := &wire.PutTrailRequest{}, 0
	for producer, ours := range p.leader.store.Heads() {
		theirs := p.heads[producer]
		if size >= maxPutBytes || theirs.GetForked() || theirs.GetSequence() >= ours.Sequence || p.leader.anchor(producer).GetExpired() >= ours.Sequence {
			continue
		}
		piece := p.leader.piece(producer, theirs.GetSequence())
		request.Pieces, size = append(request.Pieces, piece), size+len(piece.GetLines())
	}
	if len(request.GetPieces()) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, copyTimeout)
	defer cancel()
	answer, err := p.client.PutTrail(ctx, request)
	if err != nil {
		return err
	}
	moved := false
	p.leader.update(func() {
		for _, theirs := range answer.GetHeads() {
			producer := theirs.GetProducer()
			if theirs.GetSequence() != p.heads[producer].GetSequence() {
				moved = true
				delete(p.stalls, producer)
			} else if p.stalls[producer]++; p.stalls[producer] >= maxStalls {
				theirs.Forked = true
			}
			if p.heads[producer] = theirs; theirs.GetForked() {
				p.leader.Log.Warn().Str("server", cluster.NameOf(p.id)).Str("chain", producer).
					Msg("two copies of an audit chain disagree, or one is damaged; run `bulkhead audit verify`")
			}
		}
	})
	if !moved {
		transport.Sleep(ctx, stallPause)
	}
	p.tell() // There may be more.
	return nil
}
