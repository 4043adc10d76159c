package image

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
)

// maxDocumentBytes bounds an index, a manifest and a config.
const maxDocumentBytes = 8 << 20

// A store hands out content by digest. It need not check it: copyVerified does, for all of them.
type store interface {
	// resolve finds the manifest or index with a tag. The empty tag asks for the store's default.
	resolve(ctx context.Context, tag string) (v1.Hash, error)
	openManifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error)
	openBlob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error)
}

// An opener is a store's openManifest or openBlob.
type opener func(context.Context, v1.Hash) (io.ReadCloser, error)

func newStore(ctx context.Context, r ref.Ref, credentials Credentials) (store, error) {
	switch {
	case r.Builtin():
		return buildBusybox(ctx)
	case r.LayoutPath() != "":
		return layoutStore(r.LayoutPath()), nil
	default:
		return newRegistryStore(r.Repository(), credentials)
	}
}

// copyVerified copies content of at most limit bytes. If it fails, what w got is worthless.
func copyVerified(ctx context.Context, w io.Writer, open opener, digest v1.Hash, limit int64) (int64, error) {
	hasher, err := v1.Hasher(digest.Algorithm)
	if err != nil {
		return 0, err
	}
	content, err := open(ctx, digest)
	if err != nil {
		return 0, err
	}
	defer content.Close()

	size, err := io.Copy(io.MultiWriter(w, hasher), io.LimitReader(cancellable{ctx, content}, limit+1))
	switch {
	case err != nil:
		return 0, err
	case size > limit:
		return 0, fmt.Errorf("it is larger than %d bytes", limit)
	case hex.EncodeToString(hasher.Sum(nil)) != digest.Hex:
		return 0, errors.New("its content does not match its digest: it is damaged or was tampered with")
	}
	return size, nil
}

func readVerified(ctx context.Context, open opener, digest v1.Hash) ([]byte, error) {
	var document bytes.Buffer
	if _, err := copyVerified(ctx, &document, open, digest, maxDocumentBytes); err != nil {
		return nil, err
	}
	return document.Bytes(), nil
}

// cancellable ends a long read from a source that knows no context.
type cancellable struct {
	ctx context.Context
	r   io.Reader
}

func (c cancellable) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.Read(p)
}
