package nodesync

import (
	"context"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// outrank is a PLACEHOLDER.
func (v *Service) outrank(context.Context, *wire.Position) error { return nil }
