package chaos

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// What a test tells the copy of itself that runs in its namespaces.
const (
	dataDirEnv = "BULKHEAD_CHAOS_DATA"
	logDirEnv  = "BULKHEAD_CHAOS_LOGS"
)

// cleanupTime is kept back from `go test -timeout`, so that a test that hangs is still cleaned up.
const cleanupTime = 30 * time.Second

var binDir = os.Getenv(testkit.BinDirEnv)

// interrupted passes on to later tests the signal that one has caught in order to clean up.
var interrupted atomic.Bool

func TestMain(m *testing.M) {
	if spec := os.Getenv(simulatedNodeEnv); spec != "" {
		fmt.Fprintln(os.Stderr, runSimulatedNode(spec))
		os.Exit(1)
	}
	if binDir == "" {
		binDir = must(os.MkdirTemp("", "bulkhead-chaos-bin-"))
		defer os.RemoveAll(binDir) //nolint:errcheck // the tests are over
	}
	m.Run()
}

var buildBinaries = sync.OnceValue(func() error { return testkit.BuildBinaries(binDir, testkit.RaceFlags()) })

func bulkheadBinary() string { return filepath.Join(binDir, "bulkhead") }

// isolated runs test in a copy of this process that has network and mount namespaces of its own.
// Links, rules, mounts and daemons all end with that copy, however it ends. VMs are made to outlive
// their daemons, so the original destroys those.
func isolated(t *testing.T, test func(), env ...string) {
	if os.Getenv(dataDirEnv) != "" {
		test()
		return
	}
	if interrupted.Load() {
		t.Fatal("the run was interrupted")
	}
	testkit.NeedRoot(t)
	check(t, buildBinaries())
	ctx, stop := signal.NotifyContext(t.Context(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	// Not under /tmp, which may be memory: scratch disks would count against the VMs' limits.
	dataDir, logDir := must(os.MkdirTemp("/var/tmp", "bulkhead-chaos-")), t.ArtifactDir()
	defer wipe(t, dataDir)

	cmd := exec.CommandContext(ctx, must(os.Executable()), "-test.v", "-test.run="+exactly(t.Name()))
	if deadline, ok := t.Deadline(); ok {
		cmd.Args = append(cmd.Args, "-test.timeout="+max(time.Until(deadline)-cleanupTime, time.Second).String())
	}
	cmd.Env = slices.Concat(os.Environ(), env, []string{
		dataDirEnv + "=" + dataDir, logDirEnv + "=" + logDir, testkit.BinDirEnv + "=" + binDir,
		"BULKHEAD_ASSETS=" + testkit.RepoPath(t, "lib", "bulkhead"),
	})
	// Go makes every mount private when it unshares a mount namespace.
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS, Setpgid: true, Pdeathsig: syscall.SIGKILL}
	var output bytes.Buffer
	cmd.Stdout = io.MultiWriter(&output, t.Output())
	cmd.Stderr = cmd.Stdout
	if err := cmd.Run(); err != nil || !strings.Contains(output.String(), "--- PASS: "+t.Name()+" ") {
		t.Errorf("the test did not pass in its namespaces: %v", err)
	}
	reviewLogs(t, logDir)
	if ctx.Err() != nil {
		interrupted.Store(true)
	}
}

func exactly(name string) (pattern string) {
	return "^" + strings.ReplaceAll(regexp.QuoteMeta(name), "/", "$/^") + "$"
}

func wipe(t *testing.T, dataDir string) {
	for _, dir := range must(filepath.Glob(filepath.Join(dataDir, realNodeName))) {
		testkit.Eventually(t, func() error { // The agent holds a lock until it has died.
			if output, err := exec.Command(bulkheadBinary(), "node", "wipe", "--yes", "--data-dir", dir).CombinedOutput(); err != nil {
				return fmt.Errorf("cannot wipe the node: %w: %s", err, output)
			}
			return nil
		})
	}
	check(t, os.RemoveAll(dataDir))
}

// reviewLogs fails the test for a daemon's data race, and shows the end of each log after any failure.
func reviewLogs(t *testing.T, logDir string) {
	logs := must(filepath.Glob(filepath.Join(logDir, "*.log")))
	for _, path := range logs {
		if _, report, raced := bytes.Cut(must(os.ReadFile(path)), []byte("WARNING: DATA RACE")); raced {
			t.Errorf("%s has a data race:%.6000s", filepath.Base(path), report)
		}
	}
	if !t.Failed() {
		return
	}
	for _, path := range logs {
		content := must(os.ReadFile(path))
		t.Logf("the end of %s:\n%s", filepath.Base(path), content[max(0, len(content)-2000):])
	}
	t.Log("to keep the whole logs, pass -artifacts to `go test`")
}

// must is for what fails only on a broken machine. A panic leaves nothing behind: see isolated.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// get is check for a call that has a result.
func get[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

// eventually does not wait in a test that has failed, as when a daemon has died.
func eventually(t *testing.T, check func() error) {
	t.Helper()
	testkit.Eventually(t, func() error {
		err := check()
		if err != nil && t.Failed() {
			t.Fatalf("stopped waiting: %v", err)
		}
		return err
	})
}

func until(t *testing.T, what string, holds func() bool) {
	t.Helper()
	eventually(t, func() error {
		if !holds() {
			return fmt.Errorf("it is not so that %s", what)
		}
		return nil
	})
}
