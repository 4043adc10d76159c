package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	tagAnnotation = "org.opencontainers.image.ref.name"
	// maxListed keeps an error that lists images or platforms readable.
	maxListed = 20
)

// layoutStore is the directory of an OCI image layout. Its index.json serves only to resolve tags,
// so a pinned image still opens after its tag has moved.
type layoutStore string

func (l layoutStore) resolve(_ context.Context, tag string) (v1.Hash, error) {
	index, err := l.readIndex()
	if err != nil {
		return v1.Hash{}, err
	}
	var matches []v1.Hash
	var all []string
	for _, entry := range index.Manifests {
		// Some tools record the bare tag, others the whole reference.
		name := entry.Annotations[tagAnnotation]
		name = name[strings.LastIndex(name, ":")+1:]
		if tag == "" || tag == name {
			matches = append(matches, entry.Digest)
		}
		if name != "" {
			name = ":" + name
		}
		all = append(all, name+"@"+entry.Digest.String())
	}
	switch matches = slices.Compact(matches); {
	case len(matches) == 1:
		return matches[0], nil
	case len(all) == 0:
		return v1.Hash{}, errors.New("the layout holds no image")
	case len(matches) == 0:
		return v1.Hash{}, fmt.Errorf("the layout has no tag %q; it holds %s", tag, list(all))
	default:
		return v1.Hash{}, fmt.Errorf("the layout holds several images; end the reference with one of %s", list(all))
	}
}

func (l layoutStore) readIndex() (*v1.IndexManifest, error) {
	file, err := openRegular(filepath.Join(string(l), "index.json"))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil, fmt.Errorf("%s is not the directory of an OCI image layout: %w", string(l), err)
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	index, err := v1.ParseIndexManifest(io.LimitReader(file, maxDocumentBytes))
	if err != nil {
		return nil, fmt.Errorf("index.json is malformed or larger than %d bytes: %w", maxDocumentBytes, err)
	}
	return index, nil
}

func (l layoutStore) openManifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return l.openBlob(ctx, digest)
}

func (l layoutStore) openBlob(_ context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return openRegular(filepath.Join(string(l), "blobs", digest.Algorithm, digest.Hex))
}

// openRegular neither waits on a FIFO nor reads a device.
func openRegular(path string) (io.ReadCloser, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	return os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}

// list formats names that came from an image, quoted because they may hold anything.
func list(names []string) string {
	quoted := make([]string, min(len(names), maxListed))
	for i := range quoted {
		quoted[i] = fmt.Sprintf("%.256q", names[i])
	}
	if more := len(names) - len(quoted); more > 0 {
		quoted = append(quoted, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(quoted, ", ")
}
