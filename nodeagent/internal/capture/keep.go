package capture

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

const (
	// spareDiskBytes is left free, so that evidence never takes the last of what running sessions need.
	spareDiskBytes  = 256 << 20
	attemptTimeout  = 30 * time.Minute
	retryPeriod     = 15 * time.Second
	maxProblemBytes = 256
)

// Keep implements reconcile.Keeper. Destroying the VM cannot be undone, so after a failure it leaves
// someone time to make room, or to capture the session elsewhere.
func (s *Store) Keep(ctx context.Context, from reconcile.Freezer, assignment *wire.Assignment) error {
	session := assignment.GetSession()
	if whole := s.find(session); whole != nil {
		// The process that kept it may have died before it could say so.
		return s.conclude(assignment, whole.GetFiles(), nil)
	}
	defer s.setPending(session, nil)
	status := about(assignment).GetEvidence()
	status.State = api.EvidenceCapturing
	var giveUp <-chan time.Time
	for {
		freed := s.setPending(session, status)
		files, err := s.attempt(ctx, from, assignment)
		if err != nil && ctx.Err() != nil {
			return err
		}
		if err == nil || errors.Is(err, reconcile.ErrNoGuest) || errors.Is(err, reconcile.ErrEnded) {
			return s.conclude(assignment, files, err)
		}
		if giveUp == nil {
			giveUp, status.ExpiresAt = time.After(s.Limits.Patience), timestamppb.New(time.Now().Add(s.Limits.Patience))
			s.Log.Error().Err(err).Str("session", session).Msg("cannot keep evidence; the VM stays frozen for more attempts")
		}
		status.Problem = transport.Clip(err.Error(), maxProblemBytes)
		s.setPending(session, status)
		select {
		case <-freed:
		case <-time.After(retryPeriod):
		case <-giveUp:
			return s.conclude(assignment, nil, err)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *Store) conclude(assignment *wire.Assignment, files []*pb.CaptureFile, err error) error {
	s.Log.Err(err).Str("session", assignment.GetSession()).Bool("kept", err == nil).Msg("captured evidence, or gave up")
	s.record(about(assignment), "keep", files, err)
	return err
}

// setPending returns a channel that the next deletion closes.
func (s *Store) setPending(session string, status *pb.Evidence) (freed <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending[session] = proto.CloneOf(status); status == nil {
		delete(s.pending, session)
	}
	return s.freed
}

func (s *Store) attempt(ctx context.Context, from reconcile.Freezer, assignment *wire.Assignment) (_ []*pb.CaptureFile, err error) {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	ctx, cancel := context.WithTimeoutCause(ctx, attemptTimeout, fmt.Errorf("the capture took more than %s", attemptTimeout))
	defer cancel()
	id := assignment.GetSession()
	session, err := from.Frozen(id)
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(s.path(id, chunksSuffix), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() {
		if _ = file.Close(); err != nil { // What counts has been synced.
			_ = os.Remove(file.Name())
		}
	}()

	written := 0
	manifest, err := take(ctx, session, func(chunk *pb.CaptureChunk) error {
		if err := s.checkRoom(file.Name(), written, proto.Size(chunk)); err != nil {
			return err
		}
		n, err := protodelim.MarshalTo(file, chunk)
		written += n
		crashpoint.Reach("keep: writing")
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := file.Sync(); err != nil {
		return nil, err
	}
	whole := about(assignment)
	whole.Files = manifest.GetFiles()
	whole.Evidence.State, whole.Evidence.StoredBytes, whole.Evidence.KeptAt = api.EvidenceKept, uint64(written), timestamppb.Now()
	if err := record.Save(s.path(id, recordSuffix), whole); err != nil {
		return nil, err
	}
	crashpoint.Reach("keep: kept")
	s.add(whole)
	return whole.GetFiles(), nil
}

// checkRoom says whether a capture of which so much is written may grow by more.
func (s *Store) checkRoom(path string, written, more int) error {
	s.mu.Lock()
	used, count := written, len(s.kept)
	for _, k := range s.kept {
		used += int(k.GetEvidence().GetStoredBytes())
	}
	s.mu.Unlock()
	switch disk, err := host.ReadDisk(path); {
	case err != nil:
		return err
	case count >= maxKept:
		return fmt.Errorf("the node keeps %d captures already; delete some with `bulkhead evidence delete`", maxKept)
	case used+more > s.Limits.Bytes:
		return fmt.Errorf("it does not fit in the node's %s for evidence; free some with `bulkhead evidence delete`, or raise --evidence-size", fleet.FormatSize(s.Limits.Bytes>>20))
	case disk.FreeBytes < uint64(spareDiskBytes+more):
		return fmt.Errorf("the node's disk would have less than %s left; free some", fleet.FormatSize(spareDiskBytes>>20))
	}
	return nil
}
