// Package preview makes what a guest or a harness has sent fit to be shown to the person who is to approve it.
package preview

import (
	"crypto/sha256"
	"encoding/hex"
	"math"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
)

const shownBytes = 4 << 10

// Text spells out whatever is not printable, and leaves nothing out: an approver must see all of an argument.
// It doubles each backslash, so that a new line cannot pass for its own spelling.
func Text(text string) string {
	return audit.Printable(strings.ReplaceAll(text, `\`, `\\`), math.MaxInt)
}

// Payload describes data by its size, its digest and its beginning. It returns nil for none.
func Payload(data []byte) *pb.Payload {
	if len(data) == 0 {
		return nil
	}
	sum, shown := sha256.Sum256(data), min(len(data), shownBytes)
	return &pb.Payload{
		Size: uint32(len(data)), Sha256: hex.EncodeToString(sum[:]), Preview: Text(string(data[:shown])), Unshown: uint32(len(data) - shown),
	}
}
