package main

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

// snapshot is a finished snapshot in a data directory.
type snapshot struct {
	index int
	bytes int64
}

// newestSnapshot is zero if there is none. Raft names them TERM-INDEX-TIME.
func newestSnapshot(s *rig.Server) (newest snapshot) {
	paths, _ := filepath.Glob(filepath.Join(s.Dir, "snapshots", "*-*-*[0-9]", "state.bin"))
	for _, path := range paths {
		index, _ := strconv.Atoi(strings.Split(filepath.Base(filepath.Dir(path)), "-")[1])
		if index > newest.index {
			newest = snapshot{index, fileSize(path)}
		}
	}
	return newest
}

func logBytes(s *rig.Server) int64 { return fileSize(filepath.Join(s.Dir, "raft.db")) }

func fileSize(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.Size()
}
