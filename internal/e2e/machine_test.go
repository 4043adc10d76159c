package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent"
)

// machine stands in for a host that a reader may change at will. It has its own files, processes,
// name and network, and shares the kernel and the cgroups. See testdata/machine.
type machine struct {
	*fleet
	name string
	// pid is that of the unshare whose child is the machine's process 1.
	pid      int
	powerOff func()
	// patience only ends a script that would otherwise hang.
	patience time.Duration
}

type machineConfig struct {
	// base is the root that the machine starts from, and leaves unchanged.
	base string
	// shared are further directories of this host that it has.
	shared []string
	// online gives it this host's network, for apt.
	online bool
}

// newRoom returns a fleet that has only a directory, which its machines share and log to.
func newRoom(t *testing.T) *fleet {
	t.Helper()
	testkit.NeedRoot(t)
	dir, err := os.MkdirTemp("/var/tmp", "bulkhead-e2e-")
	check(t, err)
	room := &fleet{t: t, dir: dir}
	t.Cleanup(room.stop)
	check(t, os.Chmod(dir, 0o711))
	return room
}

func (f *fleet) boot(name string, config machineConfig) *machine {
	t := f.t
	t.Helper()
	dir := filepath.Join(f.dir, name)
	namespaces := []string{"--mount", "--uts", "--pid", "--fork"}
	if !config.online {
		namespaces = append(namespaces, "--net")
	}
	script := []string{testkit.RepoPath(t, "internal", "e2e", "testdata", "machine", "boot"), name, config.base, dir, f.dir}
	unshare := exec.Command(testkit.NeedCommand(t, "unshare"), slices.Concat(namespaces, script, config.shared)...)
	unshare.Stderr = os.Stderr
	power, console := startPiped(t, unshare)
	m := &machine{fleet: f, name: name, pid: unshare.Process.Pid, patience: 3 * time.Minute}
	m.powerOff = func() {
		if power.Close() != nil {
			return // It is off already.
		}
		// A frozen VM outlasts its namespace's end, and cgroups outlast their processes.
		for _, node := range []string{"node", "dev/node-1"} {
			testkit.Eventually(t, func() error {
				return nodeagent.DestroyVMs(context.Background(), filepath.Join(dir, node), zerolog.Nop())
			})
		}
		check(t, unshare.Wait())
	}
	t.Cleanup(m.powerOff)
	if _, err := fmt.Fscanf(console, "up\n"); err != nil {
		t.Fatalf("%s did not boot", name)
	}
	check(t, os.Symlink(fmt.Sprintf("/run/outer-proc/%d/root", m.pid), dir+".root"))
	if !config.online {
		m.ip("link", "set", "lo", "up")
	}
	return m
}

func startPiped(t *testing.T, cmd *exec.Cmd) (io.WriteCloser, io.ReadCloser) {
	t.Helper()
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	check(t, errors.Join(inputErr, outputErr, cmd.Start()))
	return input, output
}

// path names one of the machine's files from outside it.
func (m *machine) path(inside string) string { return fmt.Sprintf("/proc/%d/root%s", m.pid, inside) }

func (m *machine) outside(args ...string) {
	m.t.Helper()
	if output, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
		m.t.Fatalf("%v: %v: %s", args, err, output)
	}
}

func (m *machine) ip(args ...string) {
	m.t.Helper()
	m.outside(slices.Concat([]string{"nsenter", "--target", strconv.Itoa(m.pid), "--net", testkit.NeedCommand(m.t, "ip")}, args)...)
}

// copyIn copies this host's files into a directory of the machine.
func (m *machine) copyIn(dir string, files ...string) {
	m.t.Helper()
	m.outside("mkdir", "-p", m.path(dir))
	m.outside(slices.Concat([]string{"cp", "-R", "--preserve=mode", "-t", m.path(dir)}, files)...)
}

// terminal is a shell on a machine. It keeps its variables and its directory from one script to the next.
type terminal struct {
	*machine
	input  io.Writer
	output io.ReadCloser
	// screen is a file with the output of the latest script.
	screen string
	// shell is the shell's process id in the machine.
	shell string
}

func (m *machine) login(user string) *terminal {
	t := m.t
	t.Helper()
	own, err := os.MkdirTemp(m.dir, "terminal-")
	check(t, err)
	check(t, os.Chmod(own, 0o777))
	home := "/home/" + user
	check(t, errors.Join(os.MkdirAll(m.path(home), 0o777), os.Chmod(m.path(home), 0o777)))
	shell := exec.Command("nsenter", "--target", strconv.Itoa(m.pid), "--mount", "--uts", "--net", fmt.Sprintf("--pid=/proc/%d/ns/pid_for_children", m.pid),
		"sh", "-c", `cd && exec setpriv --reuid "$0" --regid "$(id -g "$0")" --clear-groups bash`, user)
	shell.Env = []string{
		"PATH=/run/stand-ins:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=" + home, "SITE=" + m.dir,
		"DEBIAN_FRONTEND=noninteractive", "GORACE=atexit_sleep_ms=0 log_path=" + filepath.Join(m.dir, "race"),
	}
	shell.Stderr = os.Stderr
	term := &terminal{machine: m, screen: filepath.Join(own, "screen")}
	term.input, term.output = startPiped(t, shell)
	go shell.Process.Wait() //nolint:errcheck // it ends with the machine
	fmt.Fprintln(term.input, `umask 022; set -o pipefail; echo $$`)
	term.shell = term.readStatus()
	return term
}

func (term *terminal) readStatus() string {
	term.t.Helper()
	hung := time.AfterFunc(term.patience, func() { _ = term.output.Close() })
	defer hung.Stop()
	var line string
	if _, err := fmt.Fscanln(term.output, &line); err != nil {
		term.t.Fatalf("a script on %s hangs, or has ended its shell, after:\n%s", term.name, term.shown())
	}
	return line
}

func (term *terminal) shown() string {
	content, _ := os.ReadFile(term.screen) // There is none before the first script.
	return string(content)
}

func (term *terminal) send(script string) {
	fmt.Fprintf(term.input, "failures=0; trap '((++failures))' ERR; {\n%s\n} </dev/null >%s 2>&1; trap - ERR; echo $failures\n", script, term.screen)
}

// wait returns the output of the script that was sent, and how many of its commands failed.
func (term *terminal) wait() (output string, failures int) {
	term.t.Helper()
	failures, err := strconv.Atoi(term.readStatus())
	check(term.t, err)
	return term.shown(), failures
}

// do runs a script whose every command must succeed.
func (term *terminal) do(script string) string {
	term.t.Helper()
	term.send(script)
	output, failures := term.wait()
	if failures > 0 {
		term.t.Fatalf("on %s, this failed:\n%s\n%s", term.name, script, output)
	}
	return output
}
