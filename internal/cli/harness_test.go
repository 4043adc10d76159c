package cli

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// devDirVariable makes the test binary the CLI, so that signals, pipes and exit codes are real.
// Its value replaces the default dev directory: no test can find a fleet that it did not start.
const devDirVariable = "BULKHEAD_TEST_DEV_DIR"

func TestMain(m *testing.M) {
	if dir := os.Getenv(devDirVariable); dir != "" {
		a := newApp()
		a.devDir, a.explainEvery = dir, 10*time.Millisecond
		os.Exit(a.main(context.Background(), os.Args[1:]))
	}
	os.Exit(m.Run())
}

// shell is where commands run: an empty directory, and an environment with nothing inherited.
type shell struct {
	t   *testing.T
	dir string
	env []string
}

func newShell(t *testing.T) *shell {
	t.Parallel()
	dir := t.TempDir()
	return &shell{t: t, dir: dir, env: []string{devDirVariable + "=" + dir, "HOME=" + dir, "GORACE=atexit_sleep_ms=0 halt_on_error=1"}}
}

func (s *shell) write(name, content string) string {
	s.t.Helper()
	path := filepath.Join(s.dir, name)
	must(s.t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(s.t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

func (s *shell) read(name string) string {
	s.t.Helper()
	content, err := os.ReadFile(filepath.Join(s.dir, name))
	must(s.t, err)
	return string(content)
}

// invocation is one run of the CLI.
type invocation struct {
	t *testing.T
	*exec.Cmd
	stdout, stderr transcript
}

// command splits line at spaces. Arguments that hold one follow it.
func (s *shell) command(line string, more ...string) *invocation {
	self, err := os.Executable()
	must(s.t, err)
	ctx, cancel := context.WithTimeout(s.t.Context(), 3*time.Minute)
	s.t.Cleanup(cancel)
	c := &invocation{t: s.t, Cmd: exec.CommandContext(ctx, self, append(strings.Fields(line), more...)...)}
	c.Dir, c.Env, c.Stdout, c.Stderr = s.dir, s.env, &c.stdout, &c.stderr
	return c
}

func (c *invocation) input(text string) *invocation {
	c.Stdin = strings.NewReader(text)
	return c
}

// onTerminal gives the command a terminal as stdin, and returns both of its ends.
func (c *invocation) onTerminal() (keyboard, tty *os.File) {
	keyboard, tty, err := pty.Open()
	must(c.t, err)
	c.t.Cleanup(func() { _, _ = keyboard.Close(), tty.Close() })
	c.Stdin = tty
	return keyboard, tty
}

func (c *invocation) typing(line string) *invocation {
	keyboard, _ := c.onTerminal()
	_, err := keyboard.WriteString(line + "\n")
	must(c.t, err)
	return c
}

func (c *invocation) start() *invocation {
	c.t.Helper()
	must(c.t, c.Start())
	c.t.Cleanup(func() { _ = c.Wait() }) // The end of the test's context has killed it.
	return c
}

// exits runs the command to its end, and checks its exit code and that stderr has these parts.
func (c *invocation) exits(code int, stderr ...string) *invocation {
	c.t.Helper()
	if c.Process == nil {
		c.start()
	}
	_ = c.Wait()
	if c.ProcessState.ExitCode() != code {
		c.t.Fatalf("%q: %v, want exit code %d\nstdout: %s\nstderr: %s", c.Args[1:], c.ProcessState, code, &c.stdout, &c.stderr)
	}
	contains(c.t, c.stderr.String(), stderr...)
	return c
}

func (c *invocation) prints(want string) {
	c.t.Helper()
	equal(c.t, c.stdout.String(), want)
}

// transcript collects output that is still being written.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (s *transcript) Write(data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(data)
}

func (s *transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

func (s *transcript) await(t *testing.T, part string) {
	t.Helper()
	testkit.Eventually(t, func() error {
		if text := s.String(); !strings.Contains(text, part) {
			return fmt.Errorf("no %q in %q", part, text)
		}
		return nil
	})
}

func awaitRaw(t *testing.T, tty *os.File, want bool) {
	t.Helper()
	testkit.Eventually(t, func() error {
		mode, err := unix.IoctlGetTermios(int(tty.Fd()), unix.TCGETS)
		if err == nil && (mode.Lflag&unix.ICANON == 0) != want {
			return fmt.Errorf("raw mode is not %v", want)
		}
		return err
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, got, want T, options ...cmp.Option) {
	t.Helper()
	if diff := cmp.Diff(want, got, options...); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}
