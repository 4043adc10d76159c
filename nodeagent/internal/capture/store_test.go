package capture

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

func open(t *testing.T, config Config) *Store {
	t.Helper()
	s, err := Open(config)
	must(t, err)
	return s
}

func wantFiles(t *testing.T, s *Store, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(s.Dir)
	must(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, want) {
		t.Errorf("the store has %q, want %q", got, want)
	}
}

func wantFailure(t *testing.T, err error, saying string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), saying) {
		t.Errorf("got %v, want %q", err, saying)
	}
}

func TestAFullStoreDeletesNothingAndWaitsForRoom(t *testing.T) {
	machine := newStandIn(t)
	var mu sync.Mutex
	var events []string
	s := open(t, Config{Dir: t.TempDir(), Limits: Limits{Bytes: 1 << 20}, Audit: audit.RecorderFunc(func(e *pb.AuditEvent) {
		mu.Lock()
		defer mu.Unlock()
		events = append(events, fmt.Sprint(e.GetAction(), " ", e.GetSession(), " ", len(e.GetDetails())))
	})})
	must(t, s.Keep(t.Context(), machine, assignment("s-1")))

	second := make(chan error)
	go func() { second <- s.Keep(t.Context(), machine, assignment("s-2")) }()
	testkit.Eventually(t, func() error {
		if list := s.list(); len(list) != 2 || list[1].GetState() != api.EvidenceCapturing || !strings.Contains(list[1].GetProblem(), "does not fit in the node's 1MiB") {
			return fmt.Errorf("the store lists %v", list)
		}
		return nil
	})
	wantFiles(t, s, "s-1.chunks", "s-1.kept")
	_, err := Service{Store: s}.DeleteEvidence(t.Context(), &pb.EvidenceRequest{Session: "s-1"})
	must(t, errors.Join(err, <-second))
	wantFiles(t, s, "s-2.chunks", "s-2.kept")
	if want := []string{"keep s-1 2", "erase s-1 0", "keep s-2 2"}; !slices.Equal(events, want) {
		t.Errorf("the events, with how many digests each has: got %q, want %q", events, want)
	}
}

func TestAFullDiskIsGivenUpOn(t *testing.T) {
	testkit.NeedRoot(t)
	dir := t.TempDir()
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", spareDiskBytes+100<<10)))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	s := open(t, Config{Dir: dir, Limits: Limits{Patience: time.Millisecond}})
	wantFailure(t, s.Keep(t.Context(), newStandIn(t), assignment("s-1")), "disk would have less than 256MiB left")
	wantFiles(t, s)
	if list := s.list(); len(list) > 0 {
		t.Errorf("the store lists %v", list)
	}
}

func TestAVMThatHasEndedIsNotWaitedFor(t *testing.T) {
	machine, s := newStandIn(t), open(t, Config{Dir: t.TempDir()})
	machine.undisturbed = func() error { return reconcile.ErrEnded }
	wantFailure(t, s.Keep(t.Context(), machine, assignment("s-1")), "its VM ended")
	wantFiles(t, s)
}

func TestTheNextProcessFindsWhatIsWholeUntilItExpires(t *testing.T) {
	machine, s := newStandIn(t), open(t, Config{Dir: t.TempDir()})
	must(t, s.Keep(t.Context(), machine, assignment("s-1")))
	for _, name := range []string{"half.chunks", "odd.chunks", "odd.kept"} {
		must(t, os.WriteFile(s.path(name, ""), []byte("\xff"), 0o600))
	}

	var vouched map[string]string
	s = open(t, Config{Dir: s.Dir, Audit: audit.RecorderFunc(func(e *pb.AuditEvent) { vouched = e.GetDetails() })})
	wantFiles(t, s, "odd.chunks", "odd.kept", "s-1.chunks", "s-1.kept")
	machine.undisturbed = func() error { return reconcile.ErrEnded }
	must(t, s.Keep(t.Context(), machine, assignment("s-1")))
	if len(vouched) != 2 {
		t.Errorf("of what the last process kept, the audit trail is told %v", vouched)
	}
	onePass, cancel := context.WithCancel(t.Context())
	cancel()
	must(t, s.Run(onePass))
	if list := s.list(); len(list) != 1 || list[0].GetExpiresAt().AsTime().Sub(list[0].GetKeptAt().AsTime()) != DefaultLimits.Retention {
		t.Errorf("the store lists %v", list)
	}

	s = open(t, Config{Dir: s.Dir, Limits: Limits{Retention: time.Nanosecond}})
	must(t, s.Run(onePass))
	wantFiles(t, s, "odd.chunks", "odd.kept")
}
