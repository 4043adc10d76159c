package image

import (
	"archive/tar"
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
)

// MaxBytes bounds the layers of an image together, both compressed and unpacked.
const MaxBytes = 32 << 30

const (
	// maxEntries counts the entries of all layers, and the directories that they only imply.
	maxEntries = 2_000_000
	// maxMetadataBytes counts names, link targets and extended attributes, which stay in memory.
	maxMetadataBytes = 512 << 20

	bufferBytes = 256 << 10
)

type limits struct {
	bytes, entries, metadataBytes int64
}

// Flatten writes the root file system as one tar, with whiteouts applied. Every path appears once,
// after its parent, and hard links follow their targets. The same image gives the same bytes.
//
// It writes nothing until every layer has matched its digest.
func (img *Image) Flatten(ctx context.Context, w io.Writer) error {
	if err := img.flatten(ctx, w); err != nil {
		return fmt.Errorf("cannot unpack image %s: %w", img.Digest, err)
	}
	return nil
}

// flatten reads the layers twice: first to learn which entries survive, then to copy those.
// They are spooled so that a source cannot change them in between.
func (img *Image) flatten(ctx context.Context, w io.Writer) error {
	spool, err := os.CreateTemp(img.SpoolDir, ".layers-*")
	if err != nil {
		return err
	}
	defer spool.Close()
	if err := os.Remove(spool.Name()); err != nil {
		return err
	}
	layers, err := img.download(ctx, spool)
	if err != nil {
		return err
	}

	root := newTree(img.limits)
	unpacked := &budget{limit: img.limits.bytes, unit: "unpacked bytes"}
	for _, layer := range layers {
		if err := root.apply(ctx, layer, unpacked); err != nil {
			return fmt.Errorf("layer %s: %w", layer.digest, err)
		}
	}

	buffered := bufio.NewWriterSize(w, bufferBytes)
	out := &flattener{tar: tar.NewWriter(buffered), names: map[origin][]*node{}, buffer: make([]byte, bufferBytes)}
	if err := out.writeDirectories(root.root); err != nil {
		return err
	}
	unpacked.used = 0
	for _, layer := range layers {
		if err := layer.scan(ctx, unpacked, out.writeFile); err != nil {
			return err
		}
	}
	if err := out.tar.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

func (img *Image) download(ctx context.Context, spool *os.File) ([]*layer, error) {
	var layers []*layer
	var offset int64
	for _, descriptor := range img.layers {
		size, err := copyVerified(ctx, io.MultiWriter(spool, &img.fetched), img.store.openBlob, descriptor.Digest, descriptor.Size)
		if err != nil {
			return nil, fmt.Errorf("layer %s: %w", descriptor.Digest, err)
		}
		layers = append(layers, &layer{digest: descriptor.Digest, blob: io.NewSectionReader(spool, offset, size)})
		offset += size
	}
	return layers, nil
}

// flattener writes a finished tree: all directories, then the files in the order of their layers.
type flattener struct {
	tar *tar.Writer
	// names has the names that each surviving file ended up with.
	names  map[origin][]*node
	buffer []byte
}

// writeDirectories writes the directories below dir, and notes the files for writeFile.
func (f *flattener) writeDirectories(dir *node) error {
	for _, child := range dir.sortedChildren() {
		if !child.isDir() {
			f.names[child.origin] = append(f.names[child.origin], child)
			continue
		}
		if err := f.tar.WriteHeader(child.attributes.header(child.path() + "/")); err != nil {
			return err
		}
		if err := f.writeDirectories(child); err != nil {
			return err
		}
	}
	return nil
}

// writeFile copies an entry under its first surviving name, if any, and links the others to that.
func (f *flattener) writeFile(e *entry, content io.Reader) error {
	names := f.names[e.origin]
	if len(names) == 0 {
		return nil
	}
	first := names[0].path()
	if err := f.tar.WriteHeader(e.attributes.header(first)); err != nil {
		return err
	}
	if _, err := io.CopyBuffer(f.tar, content, f.buffer); err != nil {
		return err
	}
	for _, other := range names[1:] {
		link := e.attributes.header(other.path())
		link.Typeflag, link.Linkname, link.Size = tar.TypeLink, first, 0
		if err := f.tar.WriteHeader(link); err != nil {
			return err
		}
	}
	return nil
}

// budget counts something of which an image may use only so much.
type budget struct {
	used, limit int64
	unit        string
}

func (b *budget) spend(n int64) error {
	if n > b.limit-b.used {
		return fmt.Errorf("the image exceeds the limit of %d %s", b.limit, b.unit)
	}
	b.used += n
	return nil
}
