package main

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestMain(m *testing.M) {
	rig.BecomeServerIfAsked()
	m.Run()
}

// The figures of so small a fleet mean nothing. Each step checks its own outcome.
func TestEveryStepCompletesInATinyFleet(t *testing.T) {
	if !testkit.Long() {
		t.Skip("it is part of `make test-long`")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	dir := t.TempDir()
	if err := run(ctx, size{nodes: 5, sessions: 50, waiting: 20, hasty: true}, dir, t.Output()); err != nil {
		logs, _ := filepath.Glob(filepath.Join(dir, "*.log"))
		for _, log := range logs {
			content, _ := os.ReadFile(log)
			t.Logf("the end of %s:\n%s", filepath.Base(log), content[max(0, len(content)-4000):])
		}
		t.Fatal(err)
	}
}
