// Package evidence is the format in which a capture travels and is kept: the parts of each file that
// are not zero, compressed, and then a manifest. It does not look at what the files hold.
package evidence

import (
	"context"
	"hash"
)

// Version is that of the manifests that this release writes and reads.
const Version = 1

// The files of a capture. A node can name no other.
const (
	Disk       = "disk.ext4"
	Memory     = "memory.raw"
	MemoryMaps = "memory.maps"
)

// Manifest is the file that Extract writes last.
const Manifest = "manifest.json"

const (
	maxExtentBytes = 512 << 10
	// maxFileBytes is the largest disk that a pool may have.
	maxFileBytes = 8 << 40
)

var zeros [maxExtentBytes]byte

// hashZeros takes a hole into a digest, so that sha256sum can check the file.
func hashZeros(ctx context.Context, digest hash.Hash, n uint64) error {
	for n > 0 && ctx.Err() == nil {
		part := min(n, maxExtentBytes)
		digest.Write(zeros[:part])
		n -= part
	}
	return context.Cause(ctx)
}
