package spool

import (
	"cmp"
	"context"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	maxPieceBytes = 512 << 10
	shipTimeout   = 15 * time.Second
	// complainEvery keeps an outage from filling the daemon's log.
	complainEvery = time.Minute
)

// Servers is wireconnect.TrailServiceClient. A call must not keep the lines of its request.
type Servers interface {
	ShipTrail(context.Context, *wire.ShipTrailRequest) (*wire.ShipTrailResponse, error)
}

// Ship sends the records to the servers as they are written, until stop is called. That first gives
// what has been recorded so long to get there. What does not stays in the spool.
func (s *Spool) Ship(servers Servers) (stop func(patience time.Duration)) {
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		s.keepShipping(ctx, servers)
	}()
	return func(patience time.Duration) {
		flushing, done := context.WithTimeout(ctx, patience)
		defer done()
		if s.Flush(flushing) != nil {
			s.config.Log.Info().Uint64("records", s.intake.unshipped.Load()).Msg("leaving audit records in the spool")
		}
		cancel()
		<-stopped
	}
}

// Flush returns once the servers have all that was recorded before the call.
func (s *Spool) Flush(ctx context.Context) error {
	due, unwritten := s.write(allTallies)
	for {
		s.mu.Lock()
		done, progressed := s.shipped >= min(due.Sequence, s.log.Head().Sequence), s.progressed
		s.mu.Unlock()
		if done {
			return unwritten
		}
		select {
		case <-progressed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *Spool) keepShipping(ctx context.Context, servers Servers) {
	var pauses transport.Backoff
	var buffer []byte
	for quietSince := time.Now(); ctx.Err() == nil; {
		idle, err := s.shipPiece(ctx, servers, &buffer)
		if err != nil {
			if time.Since(quietSince) > complainEvery {
				s.config.Log.Warn().Err(err).Msg("cannot ship the audit trail; it is being spooled")
				quietSince = time.Now()
			}
			_ = pauses.Wait(ctx)
			continue
		}
		if idle {
			buffer = nil
			select {
			case <-s.written:
			case <-ctx.Done():
			}
		}
		pauses, quietSince = transport.Backoff{}, time.Now()
	}
}

func (s *Spool) shipPiece(ctx context.Context, servers Servers, buffer *[]byte) (idle bool, err error) {
	piece, holds, err := s.nextPiece(buffer)
	if err != nil || piece == nil {
		return err == nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, shipTimeout)
	defer cancel()
	answer, err := servers.ShipTrail(ctx, &wire.ShipTrailRequest{Piece: piece})
	if err != nil {
		return false, err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	switch have := min(answer.GetSequence(), holds.last); {
	case answer.GetForked():
		return false, s.beginChain("the servers have other records of it")
	case have+1 < s.log.Segments()[0].First:
		s.shipped = holds.first - 1
		return false, s.beginChain("the servers no longer have its beginning")
	case have == s.shipped:
		return false, s.beginChain("its spool lacks a record")
	default:
		// The last segment stays, for the head.
		err := s.log.Trim(min(have, s.log.Head().Sequence-1))
		s.advance(have)
		return false, err
	}
}

// span is the sequence numbers at the ends of a piece.
type span struct{ first, last uint64 }

// nextPiece returns nil if everything has been shipped.
func (s *Spool) nextPiece(buffer *[]byte) (*wire.TrailPiece, span, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for mended := false; s.shipped < s.log.Head().Sequence; mended = true {
		lines, err := s.log.AfterInto(buffer, s.shipped, maxPieceBytes)
		var holds span
		if err == nil {
			err = chain.Walk(s.producer, lines, func(r chain.Record) { holds = span{cmp.Or(holds.first, r.Sequence), r.Sequence} })
		}
		if err == nil || mended {
			return &wire.TrailPiece{Producer: s.producer, Lines: lines}, holds, err
		}
		if err := s.beginChain("its spool was damaged"); err != nil {
			return nil, span{}, err
		}
	}
	return nil, span{}, nil
}

// advance needs s.mu.
func (s *Spool) advance(shipped uint64) {
	s.shipped = shipped
	s.measure()
	close(s.progressed)
	s.progressed = make(chan struct{})
}
