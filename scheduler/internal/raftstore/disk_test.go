package raftstore

import (
	"path/filepath"
	"testing"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
)

func TestEveryKindOfFailedWriteHalts(t *testing.T) {
	disk, err := raftboltdb.NewBoltStore(filepath.Join(t.TempDir(), LogFile))
	if err != nil {
		t.Fatal(err)
	}
	if err := disk.Close(); err != nil { // Simulated: a disk that takes no write.
		t.Fatal(err)
	}
	for name, write := range map[string]func(*haltingLog) error{
		"append":   func(l *haltingLog) error { return l.StoreLog(&raft.Log{Index: 1}) },
		"truncate": func(l *haltingLog) error { return l.DeleteRange(1, 1) },
		"vote":     func(l *haltingLog) error { return l.Set([]byte("key"), nil) },
		"term":     func(l *haltingLog) error { return l.SetUint64([]byte("key"), 1) },
	} {
		var halted error
		if err := write(&haltingLog{BoltStore: disk, halt: func(err error) { halted = err }}); err == nil || halted == nil {
			t.Errorf("%s returned %v, and halted the member with %v", name, err, halted)
		}
	}
}
