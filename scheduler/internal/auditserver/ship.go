package auditserver

import (
	"context"
	"errors"
	"strings"
	"sync"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// ShipTrail implements wireconnect.TrailServiceHandler.
func (l *leader) ShipTrail(ctx context.Context, request *wire.ShipTrailRequest) (*wire.ShipTrailResponse, error) {
	caller, piece := authz.CallerOf(ctx), request.GetPiece()
	writer, own := chain.WriterOf(piece.GetProducer()), string(caller.Role)+"/"+caller.Name
	if writer == "" {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "a chain is named ROLE/NAME/ID, where the id has ten characters of base32")
	}
	// The servers share one identity, and so one's name is its own word.
	if writer != own && (caller.Role != authz.Server || !strings.HasPrefix(writer, own)) {
		return nil, transport.Errorf(connect.CodePermissionDenied, "%s can write only its own chains, which are named %[1]s/ID", own)
	}
	if len(piece.GetLines()) > maxPieceBytes {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "a piece of a chain has at most %d bytes", maxPieceBytes)
	}
	switch caller.Role {
	case authz.Node:
		done, err := l.allowanceOf(writer).admit(ctx, len(piece.GetLines()))
		if err != nil {
			return nil, err
		}
		defer done()
		return l.take(ctx, piece, func(s *state.State, event *pb.AuditEvent) bool { return s.NodeMayRecord(caller.Name, event) })
	case authz.Gateway:
		return l.take(ctx, piece, (*state.State).GatewayMayRecord)
	}
	return l.take(ctx, piece, nil)
}

var recordBuffers = sync.Pool{New: func() any { return new([]chain.Record) }}

// split is chain.Split for records that are needed only until done.
func split(piece *wire.TrailPiece) (records []chain.Record, done func(), err error) {
	buffer := recordBuffers.Get().(*[]chain.Record)
	*buffer, err = chain.SplitInto(*buffer, piece.GetProducer(), piece.GetLines())
	return *buffer, func() {
		clear(*buffer)
		recordBuffers.Put(buffer)
	}, err
}

// take stores a piece, and answers once it is safe. An event that mayRecord refuses is kept, and marked:
// an honest node's can be too late to judge, and a hostile node's is evidence.
func (l *leader) take(ctx context.Context, piece *wire.TrailPiece, mayRecord func(*state.State, *pb.AuditEvent) bool) (*wire.ShipTrailResponse, error) {
	producer := piece.GetProducer()
	records, done, err := split(piece)
	defer done()
	for i := 0; i < len(records) && err == nil && mayRecord != nil; i++ {
		var event *pb.AuditEvent
		if event, err = records[i].Event(); err == nil {
			audit.Clean(event)
			l.State.Read(func(s *state.State) { records[i].Disowned = !mayRecord(s, event) })
		}
	}
	if err != nil {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "cannot take these audit records: %s", audit.Printable(err.Error(), 200))
	}
	if err := l.awaitWhole(ctx, producer); err != nil {
		return nil, err
	}

	anchor, first, last := l.anchor(producer), records[0].Sequence, records[len(records)-1].Sequence
	have := max(l.store.Head(producer).Sequence, anchor.GetExpired())
	switch {
	case first > have+1:
		return &wire.ShipTrailResponse{Sequence: have}, nil
	// Where anchored records were lost, only the anchor's hash can show that these are the same.
	case have < last && last < anchor.GetSequence(), l.isAdrift(producer):
		return &wire.ShipTrailResponse{Forked: true}, nil
	case have == 0 && !l.allowanceOf(chain.WriterOf(producer)).begins(producer):
		return nil, transport.Errorf(connect.CodeResourceExhausted, "%s has begun too many audit chains; it may begin one more each hour", chain.WriterOf(producer))
	}
	// This keeps the leader from holding more than one piece that cannot be anchored, and so cannot expire.
	if answer, err := l.awaitCopy(ctx, producer, have); err != nil || answer.GetForked() {
		return answer, err
	}
	head, err := l.store.Append(records, anchor)
	if errors.Is(err, auditstore.ErrForked) {
		l.Log.Warn().Str("chain", producer).Uint64("sequence", first).Msg("refused audit records that differ from those already stored")
		return &wire.ShipTrailResponse{Forked: true}, nil
	}
	if err != nil {
		return nil, err
	}
	for _, record := range records {
		if record.Disowned && record.Sequence > have {
			l.disowned.Add(1)
		}
	}
	l.mu.Lock()
	l.tellPeers()
	l.mu.Unlock()
	return l.awaitCopy(ctx, producer, min(head.Sequence, last))
}

func (l *leader) awaitCopy(ctx context.Context, producer string, sequence uint64) (*wire.ShipTrailResponse, error) {
	answer := &wire.ShipTrailResponse{Sequence: sequence}
	if sequence <= l.anchor(producer).GetExpired() {
		return answer, nil
	}
	return answer, l.await(ctx, "no second server has the audit records yet", func() bool {
		head, forked := l.secondCopy(producer)
		answer.Forked = forked
		return forked || head.Sequence >= sequence
	})
}
