package state

import "github.com/bulkhead-fleet/bulkhead/internal/wire"

// receiptShelf is a PLACEHOLDER. Its zero value is empty.
type receiptShelf struct{}

func (r *receiptShelf) records() []*wire.ReceiptRecord { return nil }

func (r *receiptShelf) restore(*wire.ReceiptRecord) {}

func (s *State) confirmReceipts(*wire.ConfirmReceipts) {}

func (s *State) advanceRamp(*wire.AdvanceRamp) {}

func (s *State) loseNode(*wire.LoseNode) {}
