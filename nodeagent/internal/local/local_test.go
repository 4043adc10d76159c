package local

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const agentVariable = "LOCAL_TEST_AGENT"

var acme = fleet.Scope{Kind: api.ScopeTenant, Name: "acme"}

// TestMain can also be an agent whose thaw lasts until its stdin ends, and leaves a file as its mark.
func TestMain(m *testing.M) {
	if dir := os.Getenv(agentVariable); dir != "" {
		fmt.Println(storeIn(dir).View().WhileCurrent(func() error {
			fmt.Println("thawing")
			_, _ = os.Stdin.Read(make([]byte, 1))
			return os.WriteFile(filepath.Join(dir, "thawed"), nil, 0o600)
		}))
		return
	}
	m.Run()
}

func storeIn(dir string) Store {
	return Store{DataDir: filepath.Join(dir, "data"), RunDir: filepath.Join(dir, "run"), Name: "node"}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func place(t *testing.T, s Store, scope fleet.Scope, reason string) Placed {
	t.Helper()
	placed, err := s.Place(t.Context(), scope, "root", reason, func() {})
	must(t, err)
	return placed
}

func wantHolds(t *testing.T, s Store, want string) {
	t.Helper()
	var got []string
	for _, hold := range s.List() {
		got = append(got, fmt.Sprintf("%s:%s:%t", hold.GetScope().GetKind(), hold.GetReason(), hold.Durable))
	}
	if got := strings.Join(got, " "); got != want {
		t.Errorf("the holds are %q, want %q", got, want)
	}
}

// fill makes dir a file system with no free block, and returns what makes room again.
func fill(t *testing.T, dir string) (makeRoom func()) {
	testkit.NeedRoot(t)
	must(t, os.MkdirAll(dir, 0o700))
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=64k"))
	t.Cleanup(func() { must(t, unix.Unmount(dir, 0)) })
	filler := filepath.Join(dir, "filler")
	if err := os.WriteFile(filler, make([]byte, 1<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling %s: %v", dir, err)
	}
	return func() { must(t, os.Remove(filler)) }
}

func TestHoldsStackOutlastARebootAndAreLiftedByScope(t *testing.T) {
	s := storeIn(t.TempDir())
	first := place(t, s, acme, "one")
	place(t, s, Host, "two")
	place(t, s, acme, "three")
	if again := place(t, s, acme, "one"); !again.GetCreatedAt().AsTime().Equal(first.GetCreatedAt().AsTime()) {
		t.Errorf("a repeat got %v, want the standing %v", again, first)
	}
	must(t, os.RemoveAll(s.RunDir))
	wantHolds(t, s, "tenant:one:true node:two:true tenant:three:true")

	if lifted, err := s.Lift(acme); len(lifted) != 2 || err != nil {
		t.Errorf("lifted %v (%v), want the tenant's two", lifted, err)
	}
	wantHolds(t, s, "node:two:true")
}

func TestTheFreezeComesBeforeTheDiskAndAfterTheFence(t *testing.T) {
	s := storeIn(t.TempDir())
	view, froze := s.View(), false
	_, err := s.Place(t.Context(), Host, "root", "why", func() {
		froze = true
		wantHolds(t, s, "node:why:false")
		if err := view.WhileCurrent(func() error { return nil }); !errors.Is(err, ErrStale) {
			t.Errorf("a thaw on the old view got %v, want ErrStale", err)
		}
	})
	if !froze || err != nil {
		t.Errorf("froze: %t, %v", froze, err)
	}
	must(t, s.View().WhileCurrent(func() error { return nil }))
}

func TestAFullDiskKeepsTheHoldInMemory(t *testing.T) {
	s := storeIn(t.TempDir())
	makeRoom := fill(t, s.DataDir)
	if placed := place(t, s, Host, "a"); placed.Durable || !errors.Is(placed.DiskError, unix.ENOSPC) {
		t.Errorf("got %+v, want a hold that says why it is not durable", placed)
	}
	place(t, s, acme, "b")
	wantHolds(t, s, "node:a:false tenant:b:false")
	neighbour := Store{DataDir: t.TempDir(), RunDir: s.RunDir, Name: "other"}
	wantHolds(t, neighbour, "")

	_, err := s.Lift(acme)
	must(t, err)
	makeRoom()
	place(t, s, Host, "a")
	wantHolds(t, s, "node:a:true")
}

func TestAFullRunDirectoryStillFencesTheAgent(t *testing.T) {
	s := storeIn(t.TempDir())
	fill(t, s.RunDir)
	view := s.View()
	must(t, view.WhileCurrent(func() error { return nil }))
	place(t, s, Host, "a")
	if err := view.WhileCurrent(func() error { return nil }); !errors.Is(err, ErrStale) {
		t.Errorf("a thaw on the old view got %v, want ErrStale", err)
	}
	wantHolds(t, s, "node:a:true")

	s.DataDir = t.TempDir()
	fill(t, s.DataDir)
	froze := false
	if _, err := s.Place(t.Context(), acme, "root", "", func() { froze = true }); !errors.Is(err, unix.ENOSPC) || !froze {
		t.Errorf("with no room anywhere, got %v and froze: %t; want a freeze and then an error", err, froze)
	}
}

func TestAHoldThatCannotBeReadHoldsTheWholeHost(t *testing.T) {
	for content, want := range map[string]string{"": "corrupt", "\x08\x02": "has version 2", "\x08\x01": "not the hold"} {
		s := storeIn(t.TempDir())
		must(t, os.WriteFile(s.disk().path(place(t, s, acme, "").GetId()), []byte(content), 0o600))
		holds := s.List()
		if len(holds) != 1 || fleet.ScopeOf(holds[0].GetScope()) != Host || !strings.Contains(holds[0].GetReason(), want) {
			t.Errorf("%q reads as %v, want a hold on the host that says %q", content, holds, want)
		}
		_, err := s.Lift(Host)
		must(t, err)
		wantHolds(t, s, "")
	}
}

// thawingAgent returns once another process is in the middle of a thaw.
func thawingAgent(t *testing.T, dir string) (agent *exec.Cmd, finish func() error) {
	agent = exec.CommandContext(t.Context(), os.Args[0])
	agent.Env = append(os.Environ(), agentVariable+"="+dir)
	stdin, err := agent.StdinPipe()
	must(t, err)
	stdout, err := agent.StdoutPipe()
	must(t, err)
	must(t, agent.Start())
	t.Cleanup(func() { _ = agent.Wait() })
	if line, err := bufio.NewReader(stdout).ReadString('\n'); line != "thawing\n" {
		t.Fatalf("the agent said %q (%v)", line, err)
	}
	return agent, stdin.Close
}

func TestPlaceOutwaitsAThawInFlight(t *testing.T) {
	dir := t.TempDir()
	_, finish := thawingAgent(t, dir)
	placed, err := storeIn(dir).Place(t.Context(), Host, "root", "", func() { must(t, finish()) })
	must(t, err)
	// On a host so busy that the agent is killed, there is no thaw at all.
	if _, err := os.Stat(filepath.Join(dir, "thawed")); err != nil && placed.KilledAgent == 0 {
		t.Errorf("Place returned before the thaw was over: %v", err)
	}
}

func TestAnAgentThatIsStoppedInAThawNeverFinishesIt(t *testing.T) {
	dir := t.TempDir()
	agent, finish := thawingAgent(t, dir)
	must(t, agent.Process.Signal(syscall.SIGSTOP))
	if placed := place(t, storeIn(dir), Host, ""); placed.KilledAgent != agent.Process.Pid {
		t.Errorf("process %d was killed, want %d", placed.KilledAgent, agent.Process.Pid)
	}
	must(t, finish())
	_ = agent.Process.Signal(syscall.SIGCONT) // It should be dead.
	_ = agent.Wait()
	if _, err := os.Stat(filepath.Join(dir, "thawed")); err == nil {
		t.Error("the agent thawed after Place had returned")
	}
}
