package vm

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/image"
	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
)

// defaultImageCacheBytes bounds a node's unpacked images together. To make room, those that no VM
// uses are evicted, least recently used first. An image that still does not fit is refused.
const defaultImageCacheBytes = 64 << 30

const (
	// evictionGrace protects an image on its way from Unpack to Create.
	evictionGrace = time.Minute

	imageFormat = 1
	recordFile  = "image.json"
	// partialPrefix marks a directory that is being filled or removed.
	partialPrefix = "partial-"
)

// An Image is unpacked and ready to boot.
type Image struct {
	Digest string
	Config image.Config

	dir string
}

// imageRecord is stored beside the runtime's files.
type imageRecord struct {
	Format int          `json:"format"`
	Tenant string       `json:"tenant"`
	Digest string       `json:"digest"`
	Config image.Config `json:"config"`
	// Bytes saves walking an image of many files each time that room is made. Older records lack it.
	Bytes int64 `json:"bytes,omitempty"`
}

// imageCache has one directory per tenant and digest. A directory gets its name only when it is
// complete, and its modification time is that of its last use.
type imageCache struct {
	dir      string
	authDir  string
	maxBytes int64
	runtime  Runtime
	inUse    func() (map[string]bool, error)
	log      zerolog.Logger

	mu        sync.Mutex               // orders lookups, admissions and evictions
	unpacking map[string]chan struct{} // by directory; closed when the attempt ends
	// pulls maps each *image.Image on its way to its Pull. A renewal reads it, and must not wait behind an eviction.
	pulls sync.Map
}

// A Pull is an image that is being fetched or, once Fetched is Total, unpacked.
type Pull struct {
	Tenant, Reference string
	Fetched, Total    int64
}

// Pulls returns those that are under way, in no order.
func (h *Host) Pulls() (pulls []Pull) {
	for source, value := range h.images.pulls.Range {
		pull := value.(Pull)
		pull.Fetched, pull.Total = source.(*image.Image).Fetched()
		pulls = append(pulls, pull)
	}
	return pulls
}

func newImageCache(config Config, inUse func() (map[string]bool, error)) (*imageCache, error) {
	c := &imageCache{
		dir:       filepath.Join(config.StateDir, "images"),
		authDir:   config.RegistryAuthDir,
		maxBytes:  cmp.Or(config.ImageCacheBytes, defaultImageCacheBytes),
		runtime:   config.Runtime,
		inUse:     inUse,
		log:       config.Log,
		unpacking: map[string]chan struct{}{},
	}
	names, err := dirNames(c.dir)
	for _, name := range names {
		if strings.HasPrefix(name, partialPrefix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(c.dir, name)))
		}
	}
	if err := errors.Join(err, os.MkdirAll(c.dir, 0o700)); err != nil {
		return nil, fmt.Errorf("cannot open the image cache: %w", err)
	}
	return c, nil
}

func (c *imageCache) entryDir(tenant, digest string) string {
	key := sha256.Sum256(fmt.Appendf(nil, "%d %q %q %q", imageFormat, c.runtime.Name(), tenant, digest))
	return filepath.Join(c.dir, fmt.Sprintf("%x", key))
}

func (c *imageCache) get(ctx context.Context, tenant, reference string) (*Image, error) {
	credentials, err := c.credentials(tenant)
	if err != nil {
		return nil, err
	}
	digest, err := pinnedDigest(ctx, reference)
	if err != nil {
		return nil, err
	}
	dir := c.entryDir(tenant, digest)
	release, err := c.claim(ctx, dir)
	if err != nil {
		return nil, fmt.Errorf("cannot unpack image %s: %w", reference, err)
	}
	defer release()
	if cached := c.lookup(dir); cached != nil {
		return cached, nil
	}
	source, err := image.OpenWith(ctx, reference, credentials)
	if err != nil {
		return nil, err
	}
	source.SpoolDir = c.dir
	c.pulls.Store(source, Pull{Tenant: tenant, Reference: reference})
	defer c.pulls.Delete(source)
	if err := c.unpack(ctx, tenant, source, dir); err != nil {
		return nil, fmt.Errorf("cannot unpack image %s: %w", reference, err)
	}
	c.log.Info().Str("tenant", tenant).Str("digest", source.Digest).Msg("unpacked an image")
	return &Image{Digest: source.Digest, Config: source.Config, dir: dir}, nil
}

func (c *imageCache) credentials(tenant string) (image.Credentials, error) {
	if c.authDir == "" {
		return image.Credentials{}, nil
	}
	if !validID.MatchString(tenant) {
		return image.Credentials{}, fmt.Errorf("cannot find registry credentials: %q is not a tenant's name", tenant)
	}
	return image.CredentialFiles(filepath.Join(c.authDir, tenant+".json"), filepath.Join(c.authDir, "_default.json")), nil
}

// pinnedDigest prefers the digest in the reference, so that a cached image needs no registry.
func pinnedDigest(ctx context.Context, reference string) (string, error) {
	if parsed, err := ref.Parse(reference); err == nil && parsed.Digest() != "" {
		return parsed.Digest(), nil
	}
	source, err := image.Open(ctx, reference)
	if err != nil {
		return "", err
	}
	return source.Digest, nil
}

// claim waits until nobody else is filling dir. Callers take turns, so that one who gives up
// fails no other: the next finds the entry, or makes it.
func (c *imageCache) claim(ctx context.Context, dir string) (release func(), err error) {
	for {
		c.mu.Lock()
		ended, busy := c.unpacking[dir]
		if !busy {
			ended = make(chan struct{})
			c.unpacking[dir] = ended
		}
		c.mu.Unlock()
		if !busy {
			return func() {
				c.mu.Lock()
				defer c.mu.Unlock()
				delete(c.unpacking, dir)
				close(ended)
			}, nil
		}
		select {
		case <-ended:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// lookup returns nil for an entry that is missing or damaged; either way it is unpacked anew.
func (c *imageCache) lookup(dir string) *Image {
	c.mu.Lock()
	defer c.mu.Unlock()
	record, ok := readImageRecord(dir)
	if !ok {
		return nil
	}
	if err := os.Chtimes(dir, time.Time{}, time.Now()); err != nil {
		c.log.Warn().Err(err).Msg("cannot mark an image as used")
	}
	return &Image{Digest: record.Digest, Config: record.Config, dir: dir}
}

func readImageRecord(dir string) (record imageRecord, ok bool) {
	data, err := os.ReadFile(filepath.Join(dir, recordFile))
	ok = err == nil && json.Unmarshal(data, &record) == nil && record.Format == imageFormat
	return record, ok
}

func (c *imageCache) unpack(ctx context.Context, tenant string, source *image.Image, dir string) error {
	partial, err := os.MkdirTemp(c.dir, partialPrefix)
	if err != nil {
		return err
	}
	// Evicted entries are moved in here too, so that they are deleted outside the lock.
	defer os.RemoveAll(partial) //nolint:errcheck // the next start sweeps what is left
	fresh := filepath.Join(partial, "fresh")
	if err := os.Mkdir(fresh, 0o700); err != nil {
		return err
	}
	if err := c.runtime.Unpack(ctx, source, fresh); err != nil {
		return err
	}
	bytes := treeBytes(fresh)
	record, err := json.Marshal(imageRecord{Format: imageFormat, Tenant: tenant, Digest: source.Digest, Config: source.Config, Bytes: bytes})
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(fresh, recordFile), record, 0o600); err != nil {
		return err
	}
	if err := syncTree(fresh); err != nil {
		return err
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := c.makeRoom(bytes, partial); err != nil {
		return err
	}
	return os.Rename(fresh, dir)
}

// syncTree keeps a power cut from leaving a torn image under a complete entry's name.
// An image may be many small files, so the whole file system is synced at once.
func syncTree(dir string) error {
	file, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer file.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(file.Fd())))
}
