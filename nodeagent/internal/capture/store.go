package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

// Each kept session has two files: its capture, as length-delimited chunks, and then its record.
const (
	chunksSuffix = ".chunks"
	recordSuffix = ".kept"
)

const (
	maxKept      = 1000
	expiryPeriod = time.Second
)

// Limits bound what a node keeps. Zero means the default.
type Limits struct {
	// Bytes is the most that all kept captures may take together. None is deleted to make room.
	Bytes int
	// Retention is how long each is kept.
	Retention time.Duration
	// Patience is how long a revoked VM stays after its capture has first failed, for more attempts.
	Patience time.Duration
}

// DefaultLimits are those of a node that is given none.
var DefaultLimits = Limits{Bytes: 20 << 30, Retention: 7 * 24 * time.Hour, Patience: 10 * time.Minute}

// Config describes a Store.
type Config struct {
	Dir    string
	Limits Limits
	Audit  audit.Recorder
	Log    zerolog.Logger
}

// Store is a reconcile.Keeper. It is safe for concurrent use.
type Store struct {
	Config
	// turn is held while a capture is written, so that the room that it counts on is its own.
	turn chan struct{}

	mu   sync.Mutex
	kept map[string]kept
	// pending has the sessions that Keep is at work on. An entry is replaced, and never changed.
	pending map[string]*pb.Evidence
	// freed is closed and replaced when something is deleted.
	freed chan struct{}
}

type kept struct {
	*wire.KeptEvidence
	// expires is on the monotonic clock, so that a step of the wall clock deletes nothing.
	expires time.Time
}

// Open finds what earlier processes have kept, and deletes what they left unfinished.
func Open(config Config) (*Store, error) {
	limits := config.Limits
	if limits.Bytes < 0 || limits.Retention < 0 || limits.Patience < 0 {
		return nil, errors.New("cannot keep evidence: its size, retention and patience must not be negative")
	}
	config.Limits = Limits{
		cmp.Or(limits.Bytes, DefaultLimits.Bytes), cmp.Or(limits.Retention, DefaultLimits.Retention), cmp.Or(limits.Patience, DefaultLimits.Patience),
	}
	config.Audit = audit.OrDiscard(config.Audit)
	s := &Store{Config: config, turn: make(chan struct{}, 1), kept: map[string]kept{}, pending: map[string]*pb.Evidence{}, freed: make(chan struct{})}
	if err := s.load(); err != nil {
		return nil, fmt.Errorf("cannot keep evidence: %w", err)
	}
	return s, nil
}

func (s *Store) load() error {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(s.Dir)
	for _, entry := range entries {
		session, ok := strings.CutSuffix(entry.Name(), chunksSuffix)
		if !ok {
			continue
		}
		whole := &wire.KeptEvidence{}
		switch unread := record.Load(s.path(session, recordSuffix), whole); {
		case errors.Is(unread, os.ErrNotExist):
			err = errors.Join(err, os.Remove(s.path(session, chunksSuffix)))
		case unread != nil || whole.GetEvidence().GetSession() != session:
			// It may be evidence still, and is no reason to leave the node's sessions frozen.
			s.Log.Error().Err(unread).Str("session", session).Msg("cannot read the record of kept evidence; leaving its files alone")
		default:
			s.add(whole)
		}
	}
	return err
}

func (s *Store) path(session, suffix string) string { return filepath.Join(s.Dir, session+suffix) }

func (s *Store) add(whole *wire.KeptEvidence) {
	expires := whole.GetEvidence().GetKeptAt().AsTime().Add(s.Limits.Retention)
	whole.Evidence.ExpiresAt = timestamppb.New(expires)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kept[whole.GetEvidence().GetSession()] = kept{whole, time.Now().Add(time.Until(expires))}
}

func (s *Store) find(session string) *wire.KeptEvidence {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.kept[session].KeptEvidence
}

func (s *Store) list() (all []*pb.Evidence) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, k := range s.kept {
		all = append(all, k.GetEvidence())
	}
	for session, pending := range s.pending {
		if _, done := s.kept[session]; !done {
			all = append(all, pending)
		}
	}
	return all
}

// remove deletes the record first: a capture without one is swept away at the next start.
func (s *Store) remove(whole *wire.KeptEvidence, action string) error {
	session := whole.GetEvidence().GetSession()
	err := durable.Remove(s.path(session, recordSuffix))
	if err == nil {
		err = durable.Remove(s.path(session, chunksSuffix))
	}
	if err != nil {
		return err
	}
	s.record(whole, action, nil, nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.kept, session)
	close(s.freed)
	s.freed = make(chan struct{})
	return nil
}

// Run deletes evidence as it expires, until ctx ends.
func (s *Store) Run(ctx context.Context) error {
	tick := time.NewTicker(expiryPeriod)
	defer tick.Stop()
	for {
		for _, whole := range s.expired() {
			s.Log.Err(s.remove(whole, "expire")).Str("session", whole.GetEvidence().GetSession()).Msg("deleting evidence that has expired")
		}
		select {
		case <-tick.C:
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *Store) expired() (due []*wire.KeptEvidence) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, k := range s.kept {
		if time.Now().After(k.expires) {
			due = append(due, k.KeptEvidence)
		}
	}
	return due
}

// about is a session's record as far as its assignment tells it.
func about(assignment *wire.Assignment) *wire.KeptEvidence {
	return &wire.KeptEvidence{
		Version: record.Version, Traceparent: assignment.GetSpec().GetTraceparent(),
		Evidence: &pb.Evidence{Session: assignment.GetSession(), Pool: assignment.GetSpec().GetPool(), Node: assignment.GetPlacement().GetNode()},
	}
}

// record puts a capture's digests in the audit trail, which can then vouch for any copy of it.
func (s *Store) record(of *wire.KeptEvidence, action string, files []*pb.CaptureFile, failure error) {
	e := of.GetEvidence()
	event := &pb.AuditEvent{
		Kind: audit.KindCapture, Action: action, Session: e.GetSession(), Pool: e.GetPool(), Node: e.GetNode(),
		Traceparent: of.GetTraceparent(), Details: map[string]string{},
	}
	if failure != nil {
		event.Outcome, event.Reason = audit.Failed, failure.Error()
	} else {
		for _, file := range files {
			event.Details[file.GetName()] = "sha256:" + file.GetSha256()
		}
	}
	s.Audit.Record(event)
}
