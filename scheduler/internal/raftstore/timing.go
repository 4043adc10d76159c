package raftstore

import "time"

// Step is something that a member does often enough, or for long enough, to be worth timing.
type Step string

const (
	// StepCommit takes a batch from the leader's proposal to its result.
	StepCommit Step = "commit"
	// StepApply applies one entry.
	StepApply Step = "apply"
	// StepSnapshotCopy copies the state, during which nothing is applied.
	StepSnapshotCopy Step = "snapshot_copy"
	// StepSnapshotWrite puts that copy on the disk, in the background.
	StepSnapshotWrite Step = "snapshot_write"
	// StepRestore loads a snapshot, at the start or from the leader.
	StepRestore Step = "restore"
)

// Timer is told how long each step took. It must not block, and may be nil.
type Timer func(Step, time.Duration)

func (t Timer) since(step Step, began time.Time) {
	if t != nil {
		t(step, time.Since(began))
	}
}
