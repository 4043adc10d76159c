// Package datadir names what a node keeps, for the agent and for the other programs on its host.
package datadir

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
)

// RunSuffix follows a session's id in the name of its wire.Run, which is in Sessions.
const RunSuffix = ".run"

// Name returns the name of the node's cgroup tree and sockets. Its dir is absolute and has no links.
func Name(dir string) string {
	sum := sha256.Sum256([]byte(dir))
	return fmt.Sprintf("bulkhead-%x", sum[:6])
}

// Enrolment returns the path of the node's wire.Enrolment.
func Enrolment(dir string) string { return filepath.Join(dir, "enrolment") }

// Sessions returns the directory of the records of the node's sessions.
func Sessions(dir string) string { return filepath.Join(dir, "sessions") }
