package spool

import (
	"bytes"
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

	reasonDamaged = "its spool was damaged"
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
			select {
			case <-s.written:
			case <-ctx.Done():
			}
		}
		pauses, quietSince = transport.Backoff{}, time.Now()
	}
}

func (s *Spool) shipPiece(ctx context.Context, servers Servers, buffer *[]byte) (idle bool, err error) {
	piece, err := s.nextPiece(buffer)
	if err != nil || piece == nil {
		return err == nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, shipTimeout)
	defer cancel()
	answer, err := servers.ShipTrail(ctx, &wire.ShipTrailRequest{Piece: piece})
	// The servers check every record, so that is done here only to learn why they took none.
	if err != nil && chain.Walk(piece.GetProducer(), piece.GetLines(), func(chain.Record) {}) == nil {
		return false, err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	first, last := spanOf(piece.GetLines())
	switch have := min(answer.GetSequence(), last); {
	case err != nil:
		return false, s.beginChain(reasonDamaged)
	case answer.GetForked():
		return false, s.beginChain("the servers have other records of it")
	case have+1 < s.log.Segments()[0].First:
		s.shipped = first - 1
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

// spanOf returns the sequence numbers at the ends of a piece.
func spanOf(lines []byte) (first, last uint64) {
	lastLine := bytes.LastIndexByte(bytes.TrimSuffix(lines, []byte("\n")), '\n') + 1
	return chain.SequenceOf(lines), chain.SequenceOf(lines[lastLine:])
}

// nextPiece returns nil if everything has been shipped.
func (s *Spool) nextPiece(buffer *[]byte) (*wire.TrailPiece, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for mended := false; s.shipped < s.log.Head().Sequence; mended = true {
		lines, err := s.log.AfterInto(buffer, s.shipped, maxPieceBytes)
		if err == nil || mended {
			return &wire.TrailPiece{Producer: s.producer, Lines: lines}, err
		}
		if err := s.beginChain(reasonDamaged); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

// advance needs s.mu.
func (s *Spool) advance(shipped uint64) {
	s.shipped = shipped
	s.measure()
	close(s.progressed)
	s.progressed = make(chan struct{})
}
