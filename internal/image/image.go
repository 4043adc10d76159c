// Package image pins, verifies and unpacks OCI images from a registry, a local layout, or the
// built-in busybox.
//
// No source is trusted. The pinned digest vouches for the index, the index for the manifest, and
// the manifest for the config and the layers; nothing is parsed before it has matched its digest.
// Nothing is extracted on the host either: layers are merged in memory and leave as one tar.
package image

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
)

// Image is an image for this host's platform, with its manifest and config verified.
type Image struct {
	// Digest is that of the platform's manifest, so it identifies the root file system and Config.
	// It differs from the pinned digest if that names an index.
	Digest string
	Config Config
	// SpoolDir is where Flatten keeps the compressed layers, in a file without a name.
	// If it is empty, Flatten uses os.TempDir.
	SpoolDir string

	store   store
	layers  []v1.Descriptor
	limits  limits
	fetched byteCounter
}

// Fetched says how far Flatten is with fetching the compressed layers. It may be called meanwhile.
func (img *Image) Fetched() (bytes, total int64) {
	for _, layer := range img.layers {
		total += layer.Size
	}
	return min(img.fetched.Load(), total), total
}

type byteCounter struct{ atomic.Int64 }

func (c *byteCounter) Write(p []byte) (int, error) {
	c.Add(int64(len(p)))
	return len(p), nil
}

// Config is what an image says about the process to run in it.
type Config struct {
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	Workdir    string   `json:"workdir,omitempty"`
}

// Argv applies a session's overrides. A command replaces the image's and follows the entrypoint.
// An entrypoint replaces the image's and drops the image's command; [""] clears it.
func (c Config) Argv(entrypoint, command []string) ([]string, error) {
	if len(entrypoint) == 0 {
		entrypoint = c.Entrypoint
		if len(command) == 0 {
			command = c.Cmd
		}
	}
	if slices.Equal(entrypoint, []string{""}) {
		entrypoint = nil
	}
	argv := slices.Concat(entrypoint, command)
	if len(argv) == 0 || argv[0] == "" {
		return nil, errors.New("cannot tell what to run: neither the image nor the session names a program; give the session a command")
	}
	return argv, nil
}

// Pin adds to a reference the digest that its tag has now: the index's, if the image has one.
// Registries see the caller's Docker credentials. A pinned reference comes back as it is, with no I/O.
func Pin(ctx context.Context, reference string) (string, error) {
	r, err := ref.Parse(reference)
	if err != nil {
		return "", err
	}
	if r.Pinned() {
		return reference, nil
	}
	digest, err := resolve(ctx, r)
	if err != nil {
		return "", fmt.Errorf("cannot pin image %s: %w", r, err)
	}
	return r.WithDigest(digest.String()).String(), nil
}

func resolve(ctx context.Context, r ref.Ref) (v1.Hash, error) {
	source, err := newStore(ctx, r, Credentials{})
	if err != nil {
		return v1.Hash{}, err
	}
	digest, err := source.resolve(ctx, r.Tag())
	if err != nil {
		return v1.Hash{}, err
	}
	if digest.Algorithm != "sha256" {
		return v1.Hash{}, fmt.Errorf("its digest %q is not SHA-256", digest)
	}
	_, err = readManifest(ctx, source, digest)
	return digest, err
}

// Open reads and verifies the manifest and config of a pinned image. It fetches no layer.
// Registries see the caller's Docker credentials.
func Open(ctx context.Context, reference string) (*Image, error) {
	return OpenWith(ctx, reference, Credentials{})
}

// OpenWith is Open with other credentials, which Flatten then uses too.
func OpenWith(ctx context.Context, reference string, credentials Credentials) (*Image, error) {
	r, err := ref.Parse(reference)
	if err != nil {
		return nil, err
	}
	img, err := open(ctx, r, credentials)
	if err != nil {
		return nil, fmt.Errorf("cannot open image %s: %w", r, err)
	}
	return img, nil
}

func open(ctx context.Context, r ref.Ref, credentials Credentials) (*Image, error) {
	if !r.Pinned() {
		return nil, errors.New("it is not pinned by digest; `bulkhead apply` pins it")
	}
	source, err := newStore(ctx, r, credentials)
	if err != nil {
		return nil, err
	}
	var digest v1.Hash
	if r.Builtin() {
		digest, err = source.resolve(ctx, "")
	} else {
		digest, err = v1.NewHash(r.Digest())
	}
	if err != nil {
		return nil, err
	}
	return findHostImage(ctx, source, digest)
}
