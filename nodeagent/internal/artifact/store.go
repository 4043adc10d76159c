// Package artifact takes the paths that a pool declares out of a guest, has them scanned, and keeps them.
//
// Each session has a directory of files named by their digests. Its label is written last, so a
// directory without one is what a crash has left. The servers hold the records, and decide who may read.
package artifact

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

const labelFile = "label"

var errStoreFull = errors.New("its node's store of artifacts is full")

// Limits bounds the artifacts of one node.
type Limits struct {
	Bytes    int64
	Sessions int
}

// DefaultLimits are those that the manual states.
var DefaultLimits = Limits{Bytes: 4 << 30, Sessions: 10_000}

// Store holds artifacts in one directory.
type Store struct {
	dir    string
	limits Limits

	mu      sync.Mutex
	bundles map[string]*bundle // by session
	bytes   int64
}

// bundle is one session's artifacts. The store's lock guards it.
type bundle struct {
	session, tenant string
	bytes           int64
	// label is nil while the bundle is being written, and until then nothing removes it.
	label *wire.ArtifactLabel
}

// Open creates dir if need be, and removes what was being written when the last process ended.
func Open(dir string, limits Limits) (*Store, error) {
	s := &Store{dir: dir, limits: limits, bundles: map[string]*bundle{}}
	if err := s.load(); err != nil {
		return nil, fmt.Errorf("cannot keep artifacts: %w", err)
	}
	return s, nil
}

func (s *Store) load() error {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != "lost+found" {
			err = errors.Join(err, s.loadBundle(entry.Name()))
		}
	}
	return err
}

func (s *Store) loadBundle(session string) error {
	dir, label := filepath.Join(s.dir, session), &wire.ArtifactLabel{}
	if err := record.Load(filepath.Join(dir, labelFile), label); errors.Is(err, fs.ErrNotExist) {
		return os.RemoveAll(dir)
	} else if err != nil {
		return err
	}
	b := &bundle{session: session, tenant: label.GetTenant(), label: label}
	files, err := os.ReadDir(dir)
	for _, file := range files {
		if info, err := file.Info(); err == nil && file.Name() != labelFile {
			b.bytes += info.Size()
		}
	}
	s.bundles[session], s.bytes = b, s.bytes+b.bytes
	return err
}

func (s *Store) pathOf(session, digest string) string {
	return filepath.Join(s.dir, session, strings.Replace(digest, ":", "-", 1))
}

// open returns an error that wraps fs.ErrNotExist unless the store has that artifact of that session.
func (s *Store) open(session, digest string) (*os.File, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := s.bundles[session]; b == nil || b.label == nil || !wire.IsDigest(digest) {
		return nil, fs.ErrNotExist
	}
	return os.Open(s.pathOf(session, digest))
}

// begin starts a session's bundle afresh.
func (s *Store) begin(session, tenant string) (*bundle, error) {
	if !filepath.IsLocal(session) || strings.ContainsAny(session, "./") {
		return nil, fmt.Errorf("%q is no session's id", session)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.remove(s.bundles[session]); err != nil {
		return nil, err
	}
	if err := s.makeRoom(func() bool { return len(s.bundles) < s.limits.Sessions }); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Join(s.dir, session), 0o700); err != nil {
		return nil, err
	}
	s.bundles[session] = &bundle{session: session, tenant: tenant}
	return s.bundles[session], nil
}

// charge is called before bytes are written, and with their negative once they are removed.
func (s *Store) charge(b *bundle, bytes int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.makeRoom(func() bool { return bytes <= 0 || s.bytes+bytes <= s.limits.Bytes }); err != nil {
		return err
	}
	b.bytes, s.bytes = b.bytes+bytes, s.bytes+bytes
	return nil
}

// seal makes the bundle, and the names of its files, durable.
func (s *Store) seal(b *bundle, keep time.Duration) error {
	now := time.Now()
	label := &wire.ArtifactLabel{Version: record.Version, Tenant: b.tenant, CreatedUnixNano: now.UnixNano(), ExpiresUnixNano: now.Add(keep).UnixNano()}
	if err := record.Save(filepath.Join(s.dir, b.session, labelFile), label); err != nil {
		return err
	}
	if err := durable.SyncParent(filepath.Join(s.dir, b.session)); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	b.label = label
	return nil
}

// makeRoom removes the oldest bundles of whichever tenant has the largest share, so that a busy
// tenant pushes out its own. If that tenant's are all still being written, there is no room.
func (s *Store) makeRoom(enough func() bool) error {
	if enough() {
		return nil
	}
	shareOf := func(b *bundle) float64 {
		return float64(b.bytes)/float64(s.limits.Bytes) + 1/float64(s.limits.Sessions)
	}
	oldestFirst := func(a, b *bundle) int { return cmp.Compare(a.label.GetCreatedUnixNano(), b.label.GetCreatedUnixNano()) }
	shares, sealed := map[string]float64{}, map[string][]*bundle{}
	for _, b := range slices.SortedFunc(maps.Values(s.bundles), oldestFirst) {
		if shares[b.tenant] += shareOf(b); b.label != nil {
			sealed[b.tenant] = append(sealed[b.tenant], b)
		}
	}
	for !enough() {
		var largest string
		for tenant, share := range shares {
			if share > shares[largest] {
				largest = tenant
			}
		}
		if len(sealed[largest]) == 0 {
			return errStoreFull
		}
		oldest := sealed[largest][0]
		if err := s.remove(oldest); err != nil {
			return err
		}
		shares[largest], sealed[largest] = shares[largest]-shareOf(oldest), sealed[largest][1:]
	}
	return nil
}

// remove is called under the lock. The bundle may be nil.
func (s *Store) remove(b *bundle) error {
	if b == nil {
		return nil
	}
	if err := os.RemoveAll(filepath.Join(s.dir, b.session)); err != nil {
		return err
	}
	s.bytes -= b.bytes
	delete(s.bundles, b.session)
	return nil
}

// Discard removes a session's artifacts, if it has any.
func (s *Store) Discard(session string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.remove(s.bundles[session])
}

// Expire removes the artifacts whose time is up.
func (s *Store) Expire(now time.Time) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.bundles {
		if b.label != nil && now.UnixNano() > b.label.GetExpiresUnixNano() {
			err = errors.Join(err, s.remove(b))
		}
	}
	return err
}
