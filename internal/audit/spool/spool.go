// Package spool is a daemon's own end of the audit trail. It chains the events that the daemon records,
// and keeps them on disk until the servers have them.
package spool

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/time/rate"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
)

const (
	// DefaultBytes holds about 100,000 events.
	DefaultBytes = 64 << 20
	minBytes     = 1 << 20

	labelFile    = "spool.json"
	labelVersion = 1
	// writePause lets events share an fsync and a call, until there are plenty.
	writePause = 100 * time.Millisecond
	// tallyPeriod is how often what was dropped is written down, and a disk that has failed is tried again.
	tallyPeriod = time.Second
)

// label names the spool's chain, whose records are in the directory of the name's last part.
type label struct {
	Version  int    `json:"version"`
	Producer string `json:"producer"`
}

// Config describes a spool.
type Config struct {
	Dir string
	// Writer is "server/NAME", "node/NAME" or "gateway/NAME".
	Writer string
	// MaxBytes is DefaultBytes if zero.
	MaxBytes int
	Log      zerolog.Logger
}

// Spool is an audit.Recorder.
type Spool struct {
	config Config
	intake *intake
	// written wakes Ship.
	written    chan struct{}
	stop       func()
	complaints rate.Sometimes

	// mu is held while the disk is at work, so Record never takes it.
	mu       sync.Mutex
	producer string
	log      *chain.Log
	lines    []byte // appendTo's buffer
	// shipped is the last record that the servers have confirmed to this process.
	shipped uint64
	// progressed is closed and replaced when that changes.
	progressed chan struct{}
}

// Open goes on with the chain in the directory, or begins one. The spool writes until Close.
func Open(config Config) (*Spool, error) {
	config.MaxBytes = max(cmp.Or(config.MaxBytes, DefaultBytes), minBytes)
	s := &Spool{config: config, intake: newIntake(int64(config.MaxBytes)), written: make(chan struct{}, 1), progressed: make(chan struct{})}
	s.complaints.Interval = complainEvery
	if err := s.load(); err != nil {
		return nil, fmt.Errorf("cannot open the audit spool in %s: %w", config.Dir, err)
	}
	s.measure()
	ctx, cancel := context.WithCancel(context.Background())
	var writing sync.WaitGroup
	writing.Go(func() { s.keepWriting(ctx) })
	s.stop = func() {
		cancel()
		writing.Wait()
	}
	return s, nil
}

// load writes nothing as a rule, so that a daemon can start on a full disk.
func (s *Spool) load() error {
	content, err := os.ReadFile(filepath.Join(s.config.Dir, labelFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var found label
	if json.Unmarshal(content, &found) == nil && found.Version > labelVersion {
		return fmt.Errorf("it has version %d and this release reads %d; run the release that wrote it, or move it away", found.Version, labelVersion)
	}
	if s.producer = found.Producer; chain.WriterOf(s.producer) == "" {
		s.producer = chain.NewProducer(s.config.Writer)
	}
	if s.log, err = s.openLog(s.producer); err != nil || s.log.Head().Sequence == 0 || chain.WriterOf(s.producer) == s.config.Writer {
		return err
	}
	return s.beginChain("its producer has a new name")
}

func (s *Spool) openLog(producer string) (*chain.Log, error) {
	return chain.OpenLog(filepath.Join(s.config.Dir, path.Base(producer)), int64(s.segmentBytes()))
}

// segmentBytes is small beside the spool, since the last segment stays after it has been shipped.
func (s *Spool) segmentBytes() int { return min(s.config.MaxBytes/32, maxPieceBytes) }

// Record implements audit.Recorder.
func (s *Spool) Record(event *pb.AuditEvent) {
	audit.Clean(event)
	s.intake.offer(event)
}

// Close writes what has been recorded. It ships nothing.
func (s *Spool) Close() {
	s.stop()
	if _, err := s.write(allTallies); err != nil {
		lost, _ := s.intake.unwritten()
		s.config.Log.Error().Err(err).Int("events", lost).Msg("losing audit events that could not be spooled")
	}
}

func (s *Spool) keepWriting(ctx context.Context) {
	tallies := time.NewTicker(tallyPeriod)
	defer tallies.Stop()
	for {
		due, pause, plenty := noTallies, writePause, s.intake.plenty
		select {
		case <-s.intake.offered:
		case <-tallies.C:
			due = talliesIfRoom
		case <-ctx.Done():
			return
		}
		if _, err := s.write(due); err != nil {
			s.complaints.Do(func() { s.config.Log.Error().Err(err).Msg("cannot write the audit spool; events wait in memory") })
			pause, plenty = tallyPeriod, nil
		}
		select {
		case <-time.After(pause):
		case <-plenty:
		case <-ctx.Done():
		}
	}
}

// write returns the head after all that was recorded before the call. What it cannot write stays queued.
func (s *Spool) write(tallies tallying) (chain.Head, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	events := s.intake.take(tallies)
	if len(events) == 0 {
		return s.log.Head(), nil
	}
	left, err := events, error(nil)
	if s.log.Head().Sequence == 0 { // Under its old name, the servers may have records that are gone from here.
		err = s.beginChain("")
	}
	if err == nil {
		left, err = s.appendTo(s.log, s.producer, events)
	}
	if err != nil {
		s.intake.putBack(left)
	}
	s.measure()
	signal(s.written)
	return s.log.Head(), err
}

// appendTo returns the events that a failure has left unwritten.
func (s *Spool) appendTo(log *chain.Log, producer string, events queue) (left queue, err error) {
	_, size := events.measure()
	s.lines = slices.Grow(s.lines[:0], min(int(size), s.segmentBytes()+4*pageBytes))
	for len(events) > 0 {
		head, pages := log.Head(), 0
		for s.lines = s.lines[:0]; pages < len(events) && len(s.lines) < s.segmentBytes(); pages++ {
			s.lines, head = chain.Link(s.lines, producer, head, events[pages].events)
		}
		if err := log.Append(s.lines, log.Head().Sequence+1, head); err != nil {
			return events, err
		}
		events[:pages].release()
		events = events[pages:]
	}
	return nil, nil
}

// beginChain moves the events that have not been shipped to a new chain. That is the one way out of
// every disagreement with the servers, and it changes nothing that they have. It needs s.mu.
func (s *Spool) beginChain(reason string) error {
	producer := chain.NewProducer(s.config.Writer)
	log, err := s.openLog(producer)
	err = errors.Join(err, os.MkdirAll(s.config.Dir, 0o700), durable.SyncParent(s.config.Dir))
	if err == nil && reason != "" {
		s.config.Log.Warn().Str("chain", s.producer).Str("reason", reason).Msg("beginning a new audit chain")
		err = s.carryOver(log, producer, reason)
	}
	if err == nil {
		content, _ := json.Marshal(label{labelVersion, producer}) // A number and a string cannot fail.
		err = durable.WriteFile(filepath.Join(s.config.Dir, labelFile), content, 0o600)
	}
	if err == nil {
		s.producer, s.log = producer, log
		s.advance(0)
	}
	entries, listErr := os.ReadDir(s.config.Dir)
	for _, entry := range entries {
		if entry.IsDir() && entry.Name() != path.Base(s.producer) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(s.config.Dir, entry.Name())))
		}
	}
	return errors.Join(err, listErr)
}

func (s *Spool) carryOver(log *chain.Log, producer, reason string) error {
	var damaged uint64
	for _, segment := range s.log.Segments() {
		content, _ := segment.Read(0) // What cannot be read is counted.
		var events queue
		for line := range bytes.Lines(content) {
			if encoded, ok := s.salvage(line); ok {
				events = events.add(encoded)
			}
		}
		due := segment.Last - min(max(segment.First-1, s.shipped), segment.Last)
		saved, _ := events.measure()
		damaged += due - min(due, uint64(saved))
		if _, err := s.appendTo(log, producer, events); err != nil {
			return err
		}
	}
	s.intake.dropped.Add(damaged)
	note := &pb.AuditEvent{Kind: audit.KindDropped, Action: "chain", Subject: s.producer, Reason: "this chain replaces that one: " + reason, Count: damaged}
	_, err := s.appendTo(log, producer, queue{}.add(ownEvent(note)))
	return err
}

// salvage encodes the event of a line that is intact, and has yet to be shipped.
func (s *Spool) salvage(line []byte) (encoded []byte, ok bool) {
	record, err := chain.Parse(line)
	if err != nil || record.Sequence <= s.shipped || !record.Intact() {
		return nil, false
	}
	event, err := record.Event()
	if err == nil {
		encoded, err = chain.Encode(nil, event)
	}
	return encoded, err == nil
}

// measure needs s.mu.
func (s *Spool) measure() {
	s.intake.spooled.Store(s.log.Size())
	s.intake.unshipped.Store(s.log.Head().Sequence - min(s.shipped, s.log.Head().Sequence))
}

// Collect adds the spool's metrics to a scrape.
func (s *Spool) Collect(scrape metrics.Scrape) {
	events, size := s.intake.unwritten()
	scrape.Counter("audit_dropped_events_total", "Events that are in the audit trail only as a count.", float64(s.intake.dropped.Load()))
	scrape.Gauge("audit_unshipped_records", "Audit records that the servers have yet to confirm.", float64(s.intake.unshipped.Load())+float64(events))
	scrape.Gauge("audit_spool_bytes", "The size of the audit spool.", float64(s.intake.spooled.Load()+size))
	scrape.Gauge("audit_spool_limit_bytes", "The size at which the audit spool takes nothing more.", float64(s.config.MaxBytes))
}
