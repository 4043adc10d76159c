package evidence

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"hash"
	"sync"

	"github.com/klauspost/compress/zstd"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// compressor is shared, so that any number of captures take one CPU for compression.
var compressor = sync.OnceValues(func() (*zstd.Encoder, error) {
	return zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(maxExtentBytes))
})

// An Encoder turns one file into extents. After an error it must not be used again.
type Encoder struct {
	ctx    context.Context
	name   string
	send   func(*pb.CaptureChunk) error
	digest hash.Hash
	// pending is the part of the file that begins at offset.
	pending []byte
	offset  uint64
}

// NewEncoder returns an Encoder that passes each extent to send.
func NewEncoder(ctx context.Context, name string, send func(*pb.CaptureChunk) error) *Encoder {
	return &Encoder{ctx: ctx, name: name, send: send, digest: sha256.New(), pending: make([]byte, 0, maxExtentBytes)}
}

// Size is the length of the file so far.
func (e *Encoder) Size() uint64 { return e.offset + uint64(len(e.pending)) }

// Write appends to the file.
func (e *Encoder) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		n := min(len(data)-written, maxExtentBytes-len(e.pending))
		e.pending, written = append(e.pending, data[written:written+n]...), written+n
		if len(e.pending) == maxExtentBytes {
			err = e.flush()
		}
	}
	return written, err
}

// Skip appends n zeros.
func (e *Encoder) Skip(n uint64) error {
	if n < maxExtentBytes { // Or scattered pages would each take a message.
		_, err := e.Write(zeros[:n])
		return err
	}
	if err := e.flush(); err != nil {
		return err
	}
	e.offset += n
	return hashZeros(e.ctx, e.digest, n)
}

func (e *Encoder) flush() error {
	data, offset := e.pending, e.offset
	e.pending, e.offset = data[:0], e.Size()
	e.digest.Write(data)
	if e.ctx.Err() != nil || bytes.Equal(data, zeros[:len(data)]) {
		return context.Cause(e.ctx)
	}
	frames, err := compressor()
	if err != nil {
		return err
	}
	return e.send(&pb.CaptureChunk{Kind: &pb.CaptureChunk_Extent{Extent: &pb.CaptureExtent{File: e.name, Offset: offset, Zstd: frames.EncodeAll(data, nil)}}})
}

// Finish sends what is left, and returns the file's entry for the manifest.
func (e *Encoder) Finish() (*pb.CaptureFile, error) {
	if err := e.flush(); err != nil {
		return nil, err
	}
	return &pb.CaptureFile{Name: e.name, Size: e.offset, Sha256: hex.EncodeToString(e.digest.Sum(nil))}, nil
}
