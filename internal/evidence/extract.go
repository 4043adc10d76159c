package evidence

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/klauspost/compress/zstd"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	partialSuffix = ".partial"
	blockBytes    = 4096
	// spareDiskBytes is left free, whatever the limit.
	spareDiskBytes = 256 << 20
)

// Extract writes a session's capture into dir, which must be new or empty, as sparse files that only
// their owner can read. Next returns each chunk, and then io.EOF. The sender may be hostile, and a
// few bytes of its can stand for a great many, so the files may take at most maxBytes of the disk.
//
// No file has its own name before all match the manifest, and a failure leaves nothing behind.
func Extract(ctx context.Context, dir, session string, maxBytes int, next func() (*pb.CaptureChunk, error)) (_ *pb.CaptureManifest, err error) {
	made, err := claim(dir)
	if err != nil {
		return nil, err
	}
	x := &extraction{ctx: ctx, dir: dir, maxBytes: maxBytes, files: map[string]*file{}}
	defer func() {
		x.close(err != nil)
		if err != nil && made {
			_ = os.Remove(dir) // It stays if something else has been put in it.
		}
	}()
	if x.frames, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxExtentBytes)); err != nil {
		return nil, err
	}
	defer x.frames.Close()
	manifest, err := x.receive(next)
	if err != nil {
		return nil, err
	}
	if err := x.verify(session, manifest); err != nil {
		return nil, err
	}
	return manifest, x.publish(manifest)
}

func claim(dir string) (made bool, err error) {
	entries, err := os.ReadDir(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return true, os.MkdirAll(dir, 0o700)
	case err != nil:
		return false, fmt.Errorf("%w; name a new or an empty directory", err)
	case len(entries) > 0:
		return false, fmt.Errorf("%s is not empty, and a capture overwrites nothing; name a new or an empty directory", dir)
	}
	return false, nil
}

type extraction struct {
	ctx    context.Context
	dir    string
	frames *zstd.Decoder
	buffer []byte
	files  map[string]*file
	// usedBytes counts each block that a write has touched.
	usedBytes, maxBytes int
}

type file struct {
	*os.File
	// path is where the file is now.
	path   string
	digest hash.Hash
	// size is how much of it the digest covers.
	size uint64
}

func damaged(format string, args ...any) error {
	return fmt.Errorf("what the node sent is damaged: %s; try again", fmt.Sprintf(format, args...))
}

func (x *extraction) receive(next func() (*pb.CaptureChunk, error)) (manifest *pb.CaptureManifest, err error) {
	for {
		chunk, err := next()
		switch {
		case err == io.EOF && manifest != nil: //nolint:errorlint // a broken connection may wrap it
			return manifest, nil
		case err == io.EOF: //nolint:errorlint // as above
			return nil, damaged("it ends before its manifest")
		case err != nil:
			return nil, err
		case manifest != nil:
			return nil, damaged("it goes on after its manifest")
		case chunk.GetManifest() != nil:
			manifest = chunk.GetManifest()
		default:
			if err := x.write(chunk.GetExtent()); err != nil {
				return nil, err
			}
		}
	}
}

// reach returns a file that has been padded with zeros to this size.
func (x *extraction) reach(name string, size uint64) (*file, error) {
	f := x.files[name]
	if f == nil {
		if name != Disk && name != Memory && name != MemoryMaps {
			return nil, fmt.Errorf("the node sent a file named %.64q, which this release does not know; use the node's release", name)
		}
		path := filepath.Join(x.dir, name+partialSuffix)
		created, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return nil, err
		}
		f = &file{File: created, path: path, digest: sha256.New()}
		x.files[name] = f
	}
	if size < f.size || size > maxFileBytes {
		return nil, damaged("offset %d of %s is out of order or out of range", size, name)
	}
	hole := size - f.size
	f.size = size
	return f, hashZeros(x.ctx, f.digest, hole)
}

func (x *extraction) write(extent *pb.CaptureExtent) error {
	f, err := x.reach(extent.GetFile(), extent.GetOffset())
	if err != nil {
		return err
	}
	if x.buffer, err = x.frames.DecodeAll(extent.GetZstd(), x.buffer[:0]); err != nil {
		return damaged("a part of %s cannot be decompressed (%v)", extent.GetFile(), err)
	}
	if err := x.checkFreeSpace(); err != nil {
		return err
	}
	f.digest.Write(x.buffer)
	for block := range slices.Chunk(x.buffer, blockBytes) {
		if !bytes.Equal(block, zeros[:len(block)]) {
			if x.usedBytes += blockBytes * (1 + (int(f.size%blockBytes)+len(block)-1)/blockBytes); x.usedBytes > x.maxBytes {
				return fmt.Errorf("the node has sent more than %d MiB; if the session's memory and disk can hold that much, raise --max-size", x.maxBytes>>20)
			}
			if _, err := f.WriteAt(block, int64(f.size)); err != nil {
				return err
			}
		}
		f.size += uint64(len(block))
	}
	return nil
}

func (x *extraction) checkFreeSpace() error {
	disk, err := host.ReadDisk(x.dir)
	if err != nil {
		return err
	}
	// Some network file systems give no size at all.
	if disk.Bytes > 0 && disk.FreeBytes < uint64(spareDiskBytes+len(x.buffer)) {
		return fmt.Errorf("the disk of %s would have less than %d MiB left; free some, or name a directory on another", x.dir, spareDiskBytes>>20)
	}
	return nil
}

func (x *extraction) verify(session string, manifest *pb.CaptureManifest) error {
	if manifest.GetVersion() != Version {
		return fmt.Errorf("the capture has version %d and this release reads %d; use the node's release", manifest.GetVersion(), Version)
	}
	if manifest.GetSession() != session {
		return damaged("it is of session %.64q", manifest.GetSession())
	}
	// JSON leaves some of a terminal's controls as they are, and people will cat the manifest.
	text := manifest.GetPool() + manifest.GetNode() + manifest.GetImage() + manifest.GetRuntime() + manifest.GetIsolation()
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return damaged("its manifest has text that cannot be printed")
	}
	listed := map[string]bool{}
	for _, entry := range manifest.GetFiles() {
		f, err := x.reach(entry.GetName(), entry.GetSize())
		if err != nil {
			return err
		}
		if hex.EncodeToString(f.digest.Sum(nil)) != entry.GetSha256() {
			return damaged("%s does not have the SHA-256 that the manifest gives", entry.GetName())
		}
		listed[entry.GetName()] = true
	}
	for _, name := range append(slices.Sorted(maps.Keys(x.files)), Disk, Memory) {
		if !listed[name] {
			return damaged("the manifest does not list %s", name)
		}
	}
	return nil
}

func (x *extraction) publish(manifest *pb.CaptureManifest) error {
	for name, f := range x.files {
		if err := errors.Join(f.Truncate(int64(f.size)), f.Sync()); err != nil {
			return err
		}
		path := filepath.Join(x.dir, name)
		if err := os.Rename(f.path, path); err != nil {
			return err
		}
		f.path = path
	}
	compact, err := transport.JSON.Marshal(manifest)
	if err != nil {
		return err
	}
	var text bytes.Buffer
	if err := json.Indent(&text, compact, "", "  "); err != nil {
		return err
	}
	return durable.WriteFile(filepath.Join(x.dir, Manifest), append(text.Bytes(), '\n'), 0o600)
}

func (x *extraction) close(discard bool) {
	for _, f := range x.files {
		_ = f.Close() // What counts has been synced.
		if discard {
			_ = os.Remove(f.path)
		}
	}
}
