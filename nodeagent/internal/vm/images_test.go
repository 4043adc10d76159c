package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/bulkhead-fleet/bulkhead/internal/image"
)

// unpacker is a runtime whose every image takes one MiB.
type unpacker struct {
	Runtime
	calls  atomic.Int32
	before func(context.Context) error
}

func (*unpacker) Name() string { return "test" }

func (u *unpacker) Unpack(ctx context.Context, _ *image.Image, dir string) error {
	u.calls.Add(1)
	err := os.WriteFile(filepath.Join(dir, "disk"), make([]byte, 1<<20), 0o600)
	if err == nil && u.before != nil {
		err = u.before(ctx)
	}
	return err
}

type cacheTest struct {
	*testing.T
	host              *Host
	runtime           *unpacker
	layout, reference string
}

// newCacheTest has room for three images.
func newCacheTest(t *testing.T) *cacheTest {
	t.Helper()
	c := &cacheTest{T: t, runtime: &unpacker{}, layout: t.TempDir()}
	config, err := empty.Image.ConfigFile()
	c.check(err)
	config.OS, config.Architecture, config.Config.User = "linux", runtime.GOARCH, "agent"
	built, err := mutate.ConfigFile(empty.Image, config)
	c.check(err)
	dir, err := layout.Write(c.layout, empty.Index)
	c.check(err)
	c.check(dir.AppendImage(built))
	digest, err := built.Digest()
	c.check(err)
	c.reference = fmt.Sprintf("oci:%s@%s", dir, digest)
	c.host = &Host{config: Config{StateDir: t.TempDir(), Runtime: c.runtime, ImageCacheBytes: 3<<20 + 4096}, open: map[string]*VM{}}
	c.reopen()
	return c
}

func (c *cacheTest) reopen() {
	var err error
	c.host.images, err = newImageCache(c.host.config, c.host.imagesInUse)
	c.check(err)
}

func (c *cacheTest) check(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *cacheTest) unpack(tenant string, age time.Duration) *Image {
	c.Helper()
	unpacked, err := c.host.Unpack(c.Context(), tenant, c.reference)
	c.check(err)
	c.check(os.Chtimes(unpacked.dir, time.Time{}, time.Now().Add(-age)))
	return unpacked
}

func (c *cacheTest) wantEntries(want ...*Image) {
	c.Helper()
	names, err := dirNames(c.host.images.dir)
	c.check(err)
	if len(names) != len(want) {
		c.Errorf("the cache holds %v, want %d entries", names, len(want))
	}
	for _, entry := range want {
		_, err := os.Stat(filepath.Join(entry.dir, "disk"))
		c.check(err)
	}
}

func TestImagesAreUnpackedOncePerTenant(t *testing.T) {
	c := newCacheTest(t)
	var callers sync.WaitGroup
	for i := range 16 {
		callers.Go(func() {
			if _, err := c.host.Unpack(t.Context(), []string{"acme", "zenith"}[i%2], c.reference); err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()

	// A restarted agent needs the source only for a tenant that has not had the image.
	c.reopen()
	c.check(os.RemoveAll(c.layout))
	acme, zenith := c.unpack("acme", 0), c.unpack("zenith", 0)
	if calls := c.runtime.calls.Load(); calls != 2 || acme.dir == zenith.dir {
		t.Errorf("%d unpacks into %s and %s, want one for each tenant", calls, acme.dir, zenith.dir)
	}
	if acme.Config.User != "agent" || !strings.HasSuffix(c.reference, "@"+acme.Digest) {
		t.Errorf("the cached image is %+v", acme)
	}
	if _, err := c.host.Unpack(t.Context(), "stranger", c.reference); err == nil {
		t.Error("a tenant got an image that only others had fetched")
	}
}

func TestACancelledUnpackFailsNobodyElse(t *testing.T) {
	c := newCacheTest(t)
	ctx, cancel := context.WithCancel(t.Context())
	entered := make(chan struct{})
	c.runtime.before = func(ctx context.Context) error {
		if c.runtime.calls.Load() > 1 {
			return nil
		}
		close(entered)
		<-ctx.Done()
		return ctx.Err()
	}
	failed := make(chan error)
	go func() {
		_, err := c.host.Unpack(ctx, "acme", c.reference)
		failed <- err
	}()
	<-entered
	go cancel()
	second := c.unpack("acme", 0)
	if err := <-failed; !errors.Is(err, context.Canceled) {
		t.Errorf("the cancelled caller got %v", err)
	}
	c.wantEntries(second)
}

func TestAPullIsListedOnlyWhileItLasts(t *testing.T) {
	c := newCacheTest(t)
	var during []Pull
	c.runtime.before = func(context.Context) error {
		during = c.host.Pulls()
		return nil
	}
	c.unpack("acme", 0)
	if after := c.host.Pulls(); len(during) != 1 || during[0] != (Pull{Tenant: "acme", Reference: c.reference}) || len(after) > 0 {
		t.Errorf("the pulls were %v, and then %v", during, after)
	}
}

func TestDamagedAndPartialEntriesAreReplaced(t *testing.T) {
	c := newCacheTest(t)
	entry := c.unpack("acme", 0)
	c.check(os.WriteFile(filepath.Join(entry.dir, recordFile), []byte("{"), 0o600))
	c.check(os.Mkdir(filepath.Join(c.host.images.dir, partialPrefix+"crashed"), 0o700))
	c.reopen()
	c.wantEntries(c.unpack("acme", 0))
	if calls := c.runtime.calls.Load(); calls != 2 {
		t.Errorf("%d unpacks, want 2", calls)
	}
}

func TestOnlyUnusedImagesAreEvicted(t *testing.T) {
	c := newCacheTest(t)
	booted, older, newer := c.unpack("a", 4*time.Hour), c.unpack("b", 3*time.Hour), c.unpack("c", 2*time.Hour)
	c.check(errors.Join(os.MkdirAll(c.host.stateDir("vm1"), 0o700), os.Symlink(booted.dir, c.host.imageLink("vm1"))))
	c.wantEntries(booted, older, newer)

	recent := c.unpack("d", -evictionGrace/2)
	c.wantEntries(booted, newer, recent)

	c.host.open["vm2"] = &VM{spec: Spec{Image: newer}}
	if _, err := c.host.Unpack(t.Context(), "e", c.reference); err == nil || !strings.Contains(err.Error(), "images in use take 3") {
		t.Errorf("a full cache gave %v", err)
	}
	c.wantEntries(booted, newer, recent)
}
