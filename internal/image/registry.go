package image

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// stallTimeout ends a request that makes no progress. A slow download may take as long as it needs.
const stallTimeout = 2 * time.Minute

var errStalled = errors.New("the registry stopped answering")

// registryStore is one repository of a registry.
type registryStore struct {
	repository   name.Repository
	puller       *remote.Puller
	stallTimeout time.Duration
}

func newRegistryStore(repository string) (*registryStore, error) {
	parsed, err := name.NewRepository(repository)
	if err != nil {
		return nil, err
	}
	puller, err := remote.NewPuller(remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithUserAgent("bulkhead"))
	if err != nil {
		return nil, err
	}
	return &registryStore{repository: parsed, puller: puller, stallTimeout: stallTimeout}, nil
}

func (r *registryStore) resolve(ctx context.Context, tag string) (v1.Hash, error) {
	found, err := r.get(ctx, r.repository.Tag(cmp.Or(tag, name.DefaultTag)))
	if err != nil {
		return v1.Hash{}, err
	}
	return found.Digest, nil
}

func (r *registryStore) openManifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	found, err := r.get(ctx, r.repository.Digest(digest.String()))
	if err != nil {
		return nil, err
	}
	return io.NopCloser(bytes.NewReader(found.Manifest)), nil
}

func (r *registryStore) get(ctx context.Context, reference name.Reference) (*remote.Descriptor, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, r.stallTimeout, errStalled)
	defer cancel()
	found, err := r.puller.Get(ctx, reference)
	return found, r.explain(ctx, err)
}

// openBlob asks the registry alone, whatever URLs a manifest gives for the blob.
func (r *registryStore) openBlob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	watchdog := time.AfterFunc(r.stallTimeout, func() { cancel(errStalled) })
	stop := func() {
		watchdog.Stop()
		cancel(nil)
	}

	var body io.ReadCloser
	layer, err := r.puller.Layer(ctx, r.repository.Digest(digest.String()))
	if err == nil {
		body, err = layer.Compressed()
	}
	if err != nil {
		defer stop()
		return nil, r.explain(ctx, err)
	}
	return &download{body: body, progress: func() { watchdog.Reset(r.stallTimeout) }, stop: stop}, nil
}

func (r *registryStore) explain(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	refusal, ok := errors.AsType[*transport.Error](err)
	if ok && (refusal.StatusCode == http.StatusUnauthorized || refusal.StatusCode == http.StatusForbidden) {
		return fmt.Errorf("%w; check the name, or log in with `docker login %s`", err, r.repository.RegistryStr())
	}
	return err
}

// download is a blob's body that reports its progress.
type download struct {
	body           io.ReadCloser
	progress, stop func()
}

func (d *download) Read(p []byte) (int, error) {
	d.progress()
	return d.body.Read(p)
}

func (d *download) Close() error {
	defer d.stop()
	return d.body.Close()
}
