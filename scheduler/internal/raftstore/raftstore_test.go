package raftstore

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"github.com/hashicorp/raft"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func TestReopenKeepsWhatWasAcknowledged(t *testing.T) {
	t.Parallel()
	for name, snapshot := range map[string]bool{"log only": false, "snapshot and tail": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newSingle(t)
			m.must(create("s1"), create("s2"))
			if snapshot {
				m.compact()
			}
			m.must(create("s3"), pauseNode())
			if first, err := m.logs.FirstIndex(); err != nil || (first > 1) != snapshot {
				t.Fatalf("the log starts at %d (%v)", first, err)
			}
			before := m.encoded()
			m.shutDown()

			m.start(idle)
			if !bytes.Equal(awaitLeader(t, m).encoded(), before) {
				t.Fatal("the state differs after reopening")
			}
			m.must(create("s4"))
		})
	}
}

func TestDamagedDirectoryIsRefused(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		pattern string
		damage  func(path string) error
		want    string
	}{
		"log lost":           {"raft.db", os.Remove, "raft.db is missing"},
		"snapshot lost":      {"snapshots/*", os.RemoveAll, "restore the directory from a backup"},
		"snapshot cut short": {"snapshots/*/state.bin", func(path string) error { return os.Truncate(path, 10) }, "snapshot"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newSingle(t)
			m.compact()
			m.shutDown()
			paths, _ := filepath.Glob(filepath.Join(m.config.Dir, test.pattern))
			if len(paths) != 1 {
				t.Fatalf("found %v", paths)
			}
			if err := test.damage(paths[0]); err != nil {
				t.Fatal(err)
			}
			if _, err := Open(m.config, state.NewStore()); err == nil || !strings.Contains(err.Error(), test.want) {
				t.Fatalf("got %v, want an error with %q", err, test.want)
			}
		})
	}
}

func TestEntryThatCannotBeAppliedStopsRun(t *testing.T) {
	t.Parallel()
	newer, err := proto.Marshal(&wire.Batch{Version: state.LogVersion + 1})
	if err != nil {
		t.Fatal(err)
	}
	for want, entry := range map[string][]byte{"run the release that wrote it": newer, "is corrupt": {0xff}} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			m := newSingle(t)
			before := m.encoded()
			m.raft.Apply(entry, 0)
			for range 2 { // The entry is still there after a restart.
				if err := m.wait(); err == nil || !strings.Contains(err.Error(), want) {
					t.Fatalf("Run returned %v", err)
				}
				if _, err := m.Propose(t.Context(), create("late")); connect.CodeOf(err) != connect.CodeUnavailable {
					t.Errorf("Propose returned %v", err)
				}
				if _, err := m.machine.Snapshot(); err == nil || m.ConfirmLeader(t.Context()) == nil {
					t.Error("a halted member took a snapshot, or confirmed that it leads")
				}
				if !bytes.Equal(m.encoded(), before) {
					t.Error("the state is not the one before the entry")
				}
				m.start(idle)
			}
		})
	}
}

func TestNewerSnapshotHaltsAndDamagedOneDoesNot(t *testing.T) {
	var newer bytes.Buffer
	if _, err := protodelim.MarshalTo(&newer, &wire.SnapshotRecord{Kind: &wire.SnapshotRecord_Header{Header: &wire.SnapshotHeader{Version: 99}}}); err != nil {
		t.Fatal(err)
	}
	m := newMachine(state.NewStore())
	if err := m.Restore(io.NopCloser(bytes.NewReader(newer.Bytes()[:2]))); err == nil || m.failure() != nil {
		t.Fatalf("a damaged snapshot gave %v, and the machine %v", err, m.failure())
	}
	for range 2 {
		if err := m.Restore(io.NopCloser(bytes.NewReader(newer.Bytes()))); err == nil || !errors.Is(m.failure(), state.ErrOtherRelease) {
			t.Fatalf("a newer snapshot gave %v, and the machine %v", err, m.failure())
		}
	}
	entry, _ := proto.Marshal(&wire.Batch{Version: state.LogVersion, Commands: setUp()})
	if results := m.Apply(&raft.Log{Index: 1, Data: entry}); results != nil {
		t.Fatalf("a halted machine applied an entry: %v", results)
	}
}
