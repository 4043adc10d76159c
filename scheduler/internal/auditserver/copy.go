package auditserver

import (
	"context"
	"errors"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditstore"
)

const (
	maxPieceBytes = 1 << 20
	// maxPutBytes, with one more piece, is well within what a server reads of a request.
	maxPutBytes = 4 << 20
)

// copyService answers the leader.
type copyService struct{ *Trail }

func (v copyService) ListTrailHeads(context.Context, *wire.ListTrailHeadsRequest) (*wire.ListTrailHeadsResponse, error) {
	list := &wire.ListTrailHeadsResponse{}
	for producer, head := range v.store.Heads() {
		list.Heads = append(list.Heads, &wire.TrailHead{Producer: producer, Sequence: head.Sequence, Hash: head.Hash})
	}
	return list, nil
}

func (v copyService) PutTrail(_ context.Context, request *wire.PutTrailRequest) (*wire.PutTrailResponse, error) {
	heads := make([]*wire.TrailHead, len(request.GetPieces()))
	err := together(len(heads), func(i int) (err error) {
		heads[i], err = v.keep(request.GetPieces()[i])
		return err
	})
	return &wire.PutTrailResponse{Heads: heads}, err
}

func (v copyService) GetTrail(_ context.Context, request *wire.GetTrailRequest) (*wire.GetTrailResponse, error) {
	return &wire.GetTrailResponse{Piece: v.piece(request.GetProducer(), request.GetAfter())}, nil
}

// piece is empty if it cannot be read, and so is refused like any other damage.
func (t *Trail) piece(producer string, after uint64) *wire.TrailPiece {
	lines, err := t.store.After(producer, max(after, t.anchor(producer).GetExpired()), maxPieceBytes)
	if err != nil {
		t.Log.Warn().Err(err).Msg("cannot read the audit trail; run `bulkhead audit verify`")
	}
	return &wire.TrailPiece{Producer: producer, Lines: lines}
}

// keep stores a piece of another server's copy. Neither copy ever replaces the other, since either may be the true one.
func (t *Trail) keep(piece *wire.TrailPiece) (*wire.TrailHead, error) {
	producer := piece.GetProducer()
	head, err := t.store.Head(producer), auditstore.ErrForked
	records, done, damage := split(piece)
	defer done()
	if damage == nil {
		head, err = t.store.Append(records, t.anchor(producer))
	}
	answer := &wire.TrailHead{Producer: producer, Sequence: head.Sequence, Hash: head.Hash, Forked: errors.Is(err, auditstore.ErrForked)}
	if answer.GetForked() {
		return answer, nil
	}
	return answer, err
}
