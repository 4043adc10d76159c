package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

const (
	maxZstdWindow = 128 << 20
	// Linux's limits, less the terminating NUL.
	maxPathBytes = 4095
	maxNameBytes = 255

	xattrRecord = "SCHILY.xattr."
	// The guest mounts the image under overlayfs, which would take these as orders.
	overlayRecord = xattrRecord + "trusted.overlay."
)

var (
	gzipMagic = []byte{0x1f, 0x8b}
	zstdMagic = []byte{0x28, 0xb5, 0x2f, 0xfd}
)

// layer is a verified blob: a tar, perhaps compressed.
type layer struct {
	digest v1.Hash
	blob   *io.SectionReader
}

// origin is where an entry is found.
type origin struct {
	layer *layer
	index int
}

// entry is a checked tar header.
type entry struct {
	origin origin
	// path is clean, absolute, and cannot climb out of the root.
	path       string
	attributes *attributes
}

// attributes is the part of a tar header that reaches the root file system.
type attributes struct {
	kind         byte
	mode         uint16
	uid, gid     uint32
	major, minor uint32
	size         int64
	modified     time.Time
	target       string
	xattrs       map[string]string // keyed by PAX record
}

// scan calls visit for each entry in turn, and charges what it unpacks to the budget.
func (l *layer) scan(ctx context.Context, unpacked *budget, visit func(*entry, io.Reader) error) error {
	stream, err := l.decompress()
	if err != nil {
		return err
	}
	defer stream.Close()

	// Headers are charged as they are read, since one call of Next may read any number of them.
	// Content is charged by its stated size, since a sparse file is larger than what is read.
	meter := &meteredReader{r: cancellable{ctx, stream}, budget: unpacked}
	archive := tar.NewReader(meter)
	for index := 0; ; index++ {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if header.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		e, err := newEntry(origin{l, index}, header)
		if err != nil {
			return fmt.Errorf("%.256q: %w", header.Name, err)
		}
		if err := unpacked.spend(e.attributes.size); err != nil {
			return err
		}
		meter.paused = true
		content := cancellable{ctx, archive}
		if err := visit(e, content); err != nil {
			return err
		}
		if _, err := io.Copy(io.Discard, content); err != nil {
			return err
		}
		meter.paused = false
	}
}

// decompress goes by content, as other runtimes do, because builders mislabel layers.
func (l *layer) decompress() (io.ReadCloser, error) {
	blob := bufio.NewReaderSize(io.NewSectionReader(l.blob, 0, l.blob.Size()), bufferBytes)
	magic, _ := blob.Peek(len(zstdMagic)) // the tar reader meets any error again
	switch {
	case bytes.HasPrefix(magic, gzipMagic):
		return gzip.NewReader(blob)
	case bytes.HasPrefix(magic, zstdMagic):
		decoder, err := zstd.NewReader(blob, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	default:
		return io.NopCloser(blob), nil
	}
}

func newEntry(from origin, h *tar.Header) (*entry, error) {
	for _, number := range []int64{int64(h.Uid), int64(h.Gid), h.Devmajor, h.Devminor} {
		if number < 0 || number > math.MaxUint32 {
			return nil, fmt.Errorf("owner or device number %d is out of range", number)
		}
	}
	a := &attributes{kind: h.Typeflag, mode: uint16(h.Mode & 0o7777), uid: uint32(h.Uid), gid: uint32(h.Gid), modified: h.ModTime}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		a.kind, a.size = tar.TypeReg, h.Size
	case tar.TypeLink, tar.TypeSymlink:
		if h.Linkname == "" || len(h.Linkname) > maxPathBytes {
			return nil, fmt.Errorf("a link's target must have 1 to %d bytes", maxPathBytes)
		}
		a.target = strings.Clone(h.Linkname)
	case tar.TypeChar, tar.TypeBlock:
		a.major, a.minor = uint32(h.Devmajor), uint32(h.Devminor)
	case tar.TypeDir, tar.TypeFifo:
	default:
		return nil, fmt.Errorf("unsupported tar entry type %q", h.Typeflag)
	}
	for key, value := range h.PAXRecords {
		if strings.HasPrefix(key, xattrRecord) && !strings.HasPrefix(key, overlayRecord) {
			if a.xattrs == nil {
				a.xattrs = map[string]string{}
			}
			a.xattrs[strings.Clone(key)] = strings.Clone(value)
		}
	}
	// Strings are cloned because they are slices of a PAX header, whose size is not charged.
	return &entry{origin: from, path: strings.Clone(path.Clean("/" + h.Name)), attributes: a}, nil
}

func (e *entry) metadataBytes() int64 {
	const perXattr = 64 // about what a map spends on an element
	n := len(e.path) + len(e.attributes.target)
	for key, value := range e.attributes.xattrs {
		n += len(key) + len(value) + perXattr
	}
	return int64(n)
}

func (a *attributes) header(name string) *tar.Header {
	return &tar.Header{
		Format:     tar.FormatPAX,
		Typeflag:   a.kind,
		Name:       name,
		Linkname:   a.target,
		Size:       a.size,
		Mode:       int64(a.mode),
		Uid:        int(a.uid),
		Gid:        int(a.gid),
		Devmajor:   int64(a.major),
		Devminor:   int64(a.minor),
		ModTime:    a.modified,
		PAXRecords: a.xattrs,
	}
}

// meteredReader charges what is read to a budget, except while it is paused.
type meteredReader struct {
	r      io.Reader
	budget *budget
	paused bool
}

func (m *meteredReader) Read(p []byte) (int, error) {
	n, err := m.r.Read(p)
	if !m.paused {
		if err := m.budget.spend(int64(n)); err != nil {
			return 0, err
		}
	}
	return n, err
}
