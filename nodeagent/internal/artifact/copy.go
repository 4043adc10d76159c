package artifact

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path"
	"path/filepath"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/archive"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

// maxAttempts is for a connection to the guest that breaks.
const maxAttempts = 3

var errUnreachable = errors.New("the guest did not answer")

// Guest is hostile.
type Guest interface {
	Download(ctx context.Context, path string, tar io.Writer) error
}

// Exporter fills a Store.
type Exporter struct {
	*Store
	Scanner *Scanner
	Log     zerolog.Logger
}

// Copy accounts for each of the pool's paths, and returns soon after ctx ends. Nothing is scanned yet.
func (e *Exporter) Copy(ctx context.Context, assignment *wire.Assignment, guest Guest) (exports []*wire.ExportedPath) {
	session, policy := assignment.GetSession(), assignment.GetPool().GetArtifacts()
	explain := func(path string, err error) *wire.ExportedPath {
		e.Log.Debug().Err(err).Str("session", session).Str("path", path).Msg("cannot export")
		return failure(ctx, path, policy.GetMaxSize(), err)
	}
	b, err := e.begin(session, assignment.GetPool().GetTenant())
	if err != nil {
		e.Log.Error().Err(err).Str("session", session).Msg("cannot keep artifacts")
		for _, path := range policy.GetPaths() {
			exports = append(exports, explain(path, err))
		}
		return exports
	}

	room, kept := fleet.ArtifactBytes(policy), false
	for _, path := range policy.GetPaths() {
		exported, err := e.copyPath(ctx, b, guest, path, room)
		for attempt := 1; attempt < maxAttempts && errors.Is(err, errUnreachable); attempt++ {
			exported, err = e.copyPath(ctx, b, guest, path, room)
		}
		if err != nil {
			exported = explain(path, err)
		}
		exports, room, kept = append(exports, exported), room-int64(exported.GetSizeBytes()), kept || err == nil
		crashpoint.Reach("artifacts: copied")
	}
	if kept {
		// The servers count from when they hear of it, which is after the scan.
		if err = e.seal(b, policy.GetKeep().AsDuration()+scanTimeout); err == nil {
			return exports
		}
	}
	for i, exported := range exports {
		if exported.GetDigest() != "" {
			exports[i] = explain(exported.GetPath(), err)
		}
	}
	if err := errors.Join(err, e.Discard(session)); err != nil {
		e.Log.Error().Err(err).Str("session", session).Msg("cannot keep artifacts")
	}
	return exports
}

// failure uses none of the guest's words, which nothing has scanned.
func failure(ctx context.Context, path, maxSize string, err error) *wire.ExportedPath {
	exported := &wire.ExportedPath{Path: path}
	switch refusal, refused := errors.AsType[*guestclient.Error](err); {
	case refused && refusal.Code == guestclient.CodeNotFound:
		exported.Missing = true
	case refused:
		exported.Failure = "the guest could not read it, or it is neither a file nor a directory"
	case errors.Is(err, archive.ErrLimit):
		exported.Failure = "it has too many entries, or would take the session's artifacts over " + maxSize + "; export less, or raise the pool's max_size"
	case errors.Is(err, errStoreFull):
		exported.Failure = errStoreFull.Error() + "; raise its --artifact-store-size"
	case ctx.Err() != nil:
		exported.Failure = "it was not copied: " + context.Cause(ctx).Error()
	case errors.Is(err, errUnreachable):
		exported.Failure = errUnreachable.Error()
	case errors.Is(err, archive.ErrInvalid):
		exported.Failure = "the guest sent an archive that is malformed or unsafe"
	default:
		exported.Failure = "its node could not store it; check that node's disk"
	}
	return exported
}

func (e *Exporter) copyPath(ctx context.Context, b *bundle, guest Guest, from string, room int64) (*wire.ExportedPath, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(filepath.Join(e.dir, b.session), ".copy-*")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	sum, exported := sha256.New(), &wire.ExportedPath{Path: from}
	meter := &meter{w: io.MultiWriter(file, sum), room: room, charge: func(bytes int64) error { return e.charge(b, bytes) }}
	buffered := bufio.NewWriterSize(meter, api.MaxChunkBytes)

	tar, hangUp := download(ctx, guest, from)
	exported.Directory, err = archive.Rewrite(buffered, tar, archive.Options{Name: path.Base(from), MaxBytes: max(room, 1), MaxEntries: fleet.MaxArtifactEntries})
	hangUp()
	if err == nil {
		err = cmp.Or(buffered.Flush(), file.Sync())
	}
	if err == nil {
		exported.Digest, exported.SizeBytes = wire.Digest(sum), uint64(meter.written)
		err = os.Rename(file.Name(), e.pathOf(b.session, exported.Digest))
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(file.Name()), meter.charge(-meter.written))
	}
	return exported, nil
}

// download turns the guest's answer into a reader.
func download(ctx context.Context, guest Guest, path string) (tar io.Reader, hangUp func()) {
	ctx, cancel := context.WithCancel(ctx)
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		err := guest.Download(ctx, path, w)
		if _, refused := errors.AsType[*guestclient.Error](err); err != nil && !refused {
			err = errors.Join(errUnreachable, err)
		}
		w.CloseWithError(err)
	}()
	return r, func() {
		cancel()
		r.CloseWithError(context.Canceled)
		<-done
	}
}

// meter writes nothing that the session and the store do not both have room for.
type meter struct {
	w             io.Writer
	room, written int64
	charge        func(bytes int64) error
}

func (m *meter) Write(data []byte) (int, error) {
	if m.written+int64(len(data)) > m.room {
		return 0, archive.ErrLimit
	}
	if err := m.charge(int64(len(data))); err != nil {
		return 0, err
	}
	m.written += int64(len(data))
	return m.w.Write(data)
}
