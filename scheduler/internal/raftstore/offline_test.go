package raftstore

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func (m *member) replay() Tail {
	m.t.Helper()
	store, tail, err := Replay(m.config.Dir)
	if err != nil {
		m.t.Fatal(err)
	}
	m.state = store
	return tail
}

// appendOffline adds an entry that no leader has committed.
func (m *member) appendOffline(term, index uint64, command *wire.Command) {
	m.t.Helper()
	data, err := proto.Marshal(&wire.Batch{Version: state.LogVersion, UnixNano: 1, Commands: []*wire.Command{command}})
	if err != nil {
		m.t.Fatal(err)
	}
	logs, err := raftboltdb.NewBoltStore(filepath.Join(m.config.Dir, LogFile))
	if err != nil {
		m.t.Fatal(err)
	}
	defer logs.Close()
	if err := logs.StoreLog(&raft.Log{Term: term, Index: index, Type: raft.LogCommand, Data: data}); err != nil {
		m.t.Fatal(err)
	}
}

func (m *member) cutShort(pattern string, size int64) {
	m.t.Helper()
	paths, _ := filepath.Glob(filepath.Join(m.config.Dir, pattern))
	if len(paths) == 0 || os.Truncate(paths[0], size) != nil {
		m.t.Fatalf("cannot cut %s short", pattern)
	}
}

func TestReplayedStateSeedsANewCluster(t *testing.T) {
	t.Parallel()
	old := newSingle(t)
	old.must(create("in the snapshot"))
	old.compact()
	old.must(create("in the log"))
	before := old.encoded()
	old.shutDown()
	tail := old.replay()
	if !bytes.Equal(old.encoded(), before) || tail.Written.IsZero() {
		t.Fatalf("the replay to %+v differs from the state that was served", tail)
	}

	old.appendOffline(tail.Term, tail.Index+1, create("not known to be committed"))
	old.appendOffline(tail.Term-1, tail.Index+2, create("overruled"))
	if later := old.replay(); later.Index != tail.Index+1 {
		t.Fatalf("the replay ended at %d, want %d", later.Index, tail.Index+1)
	}

	heir := newMembers(t, 1)[0]
	if err := Seed(heir.config.Dir, Member{ID: string(heir.config.ID)}, old.state); err != nil {
		t.Fatal(err)
	}
	heir.start(idle)
	if !bytes.Equal(awaitLeader(t, heir).encoded(), old.encoded()) {
		t.Fatal("the new cluster's state differs from its seed")
	}
	heir.must(create("afterwards"))
	heir.shutDown()
	heir.replay()
	heir.state.Read(func(s *state.State) {
		if s.SessionCount() != 4 {
			t.Errorf("there are %d sessions, want 4", s.SessionCount())
		}
	})
}

func TestReplayRefusesWhatItCannotReadWhole(t *testing.T) {
	t.Parallel()
	for pattern, size := range map[string]int64{"snapshots/*/state.bin": 10, LogFile: 8192} {
		m := newSingle(t)
		m.compact()
		m.shutDown()
		m.cutShort(pattern, size)
		if _, _, err := Replay(m.config.Dir); err == nil || !strings.Contains(err.Error(), "use another server, or a backup") {
			t.Errorf("with %s cut short: %v", pattern, err)
		}
	}
}
