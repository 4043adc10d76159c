// Package wire is the private protobuf schema: the sync protocol between servers and nodes, the
// Raft log and its snapshots, and a node's own records. Fields are only ever added.
package wire

import "cmp"

// Compare orders positions by epoch, then by index. nil comes first.
func (p *Position) Compare(other *Position) int {
	return cmp.Or(cmp.Compare(p.GetEpoch(), other.GetEpoch()), cmp.Compare(p.GetIndex(), other.GetIndex()))
}
