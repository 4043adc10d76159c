package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"k8s.io/utils/cpuset"

	"github.com/bulkhead-fleet/bulkhead/internal/dev"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// fleet is a running `bulkhead dev` on two physical cores, with the example fleet applied.
type fleet struct {
	runtime
	t        *testing.T
	binary   string
	dir      string
	topology host.Topology
	env      []string
	devArgs  []string
	dev      *exec.Cmd
	// commands holds each daemon's command line, by name, for starting it again.
	commands map[string][]string
}

func startFleet(t *testing.T, args ...string) *fleet {
	t.Helper()
	return startFleetOn(t, microVM(t), args...)
}

func startFleetOn(t *testing.T, runtime runtime, args ...string) *fleet {
	t.Helper()
	f := &fleet{runtime: runtime, t: t, binary: bulkheadBinary(t), commands: map[string][]string{}}
	// Not under /tmp, which may be memory: scratch disks would count against the VMs' limits.
	var err error
	f.dir, err = os.MkdirTemp("/var/tmp", "bulkhead-e2e-")
	check(t, err)
	t.Cleanup(f.stop)
	f.devArgs = slices.Concat([]string{"dev", "--data-dir", f.dir, "--cpus", f.twoCores().String()}, runtime.flags, args)
	if inLab() {
		f.devArgs = append(f.devArgs, "--lease", "40s") // Everything there runs tens of times slower.
	}
	f.startDev()
	example := f.read(testkit.RepoPath(t, "examples", "fleet.yaml"))
	f.ok("apply", "-f", f.write("fleet.yaml", strings.ReplaceAll(example, "128MiB", f.minMemory)))
	return f
}

// in returns the fleet for use by a subtest.
func (f *fleet) in(t *testing.T) *fleet {
	copied := *f
	copied.t = t
	return &copied
}

func (f *fleet) run(name string, test func(*testing.T, *fleet)) {
	f.t.Helper()
	if !f.t.Run(name, func(t *testing.T) { test(t, f.in(t)) }) {
		f.t.FailNow() // Later steps build on this one.
	}
}

func (f *fleet) twoCores() cpuset.CPUSet {
	var err error
	f.topology, err = host.ReadTopology("/")
	check(f.t, err)
	allowed, err := f.topology.Share(nil)
	check(f.t, err)
	var cores, cpus []int
	for _, cpu := range allowed {
		if len(cores) < 2 && !slices.Contains(cores, cpu.Core) {
			cores = append(cores, cpu.Core)
		}
		if slices.Contains(cores, cpu.Core) {
			cpus = append(cpus, cpu.ID)
		}
	}
	if len(cores) < 2 {
		testkit.Missing(f.t, "two physical cores")
	}
	return cpuset.New(cpus...)
}

func (f *fleet) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, f.binary, args...)
	cmd.Env = slices.Concat(os.Environ(), f.env, []string{
		"BULKHEAD_ASSETS=" + testkit.RepoPath(f.t, "lib", "bulkhead"),
		"GORACE=atexit_sleep_ms=0 log_path=" + filepath.Join(f.dir, "race"),
	})
	return cmd
}

// spawn starts a process that outlives the subtest, with its output in a log of the fleet's directory.
func (f *fleet) spawn(name string, env []string, args ...string) *exec.Cmd {
	f.t.Helper()
	log, err := os.OpenFile(filepath.Join(f.dir, name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	check(f.t, err)
	defer log.Close()
	cmd := f.command(context.Background(), args...)
	cmd.Stdout, cmd.Stderr, cmd.Env = log, log, append(cmd.Env, env...)
	check(f.t, cmd.Start())
	return cmd
}

func (f *fleet) startDev() {
	f.t.Helper()
	if err := os.Remove(filepath.Join(f.dir, "env")); !errors.Is(err, os.ErrNotExist) {
		check(f.t, err)
	}
	f.dev = f.spawn("dev", nil, f.devArgs...)
	var env dev.Env
	testkit.Eventually(f.t, func() (err error) {
		if !alive(f.dev.Process.Pid) {
			f.t.Fatal("dev has ended")
		}
		env, err = dev.ReadEnv(f.dir)
		return err
	})
	f.env = []string{"BULKHEAD_ADDR=" + env.Addr, "BULKHEAD_TOKEN=" + env.Token, "BULKHEAD_CACERT=" + env.CACert}
	for _, name := range f.daemons() {
		command := f.read(fmt.Sprintf("/proc/%d/cmdline", f.pid(name)))
		f.commands[name] = strings.Split(strings.TrimSuffix(command, "\x00"), "\x00")[1:]
	}
}

func (f *fleet) daemons() (names []string) {
	files, err := filepath.Glob(filepath.Join(f.dir, "*.pid"))
	check(f.t, err)
	for _, file := range files {
		names = append(names, strings.TrimSuffix(filepath.Base(file), ".pid"))
	}
	return names
}

func (f *fleet) pid(daemon string) int {
	f.t.Helper()
	pid, err := strconv.Atoi(strings.TrimSpace(f.read(filepath.Join(f.dir, daemon+".pid"))))
	check(f.t, err)
	return pid
}

func (f *fleet) signal(daemon string, signal syscall.Signal) {
	f.t.Helper()
	check(f.t, syscall.Kill(f.pid(daemon), signal))
}

func (f *fleet) kill(daemon string) {
	f.t.Helper()
	f.signal(daemon, syscall.SIGKILL)
	f.awaitDeath(daemon)
}

func (f *fleet) awaitDeath(daemon string) {
	f.t.Helper()
	pid := f.pid(daemon)
	f.until(daemon+" has ended", func() bool { return !alive(pid) })
}

// restart starts a dead daemon again as dev did, as an operator or systemd would.
func (f *fleet) restart(daemon string, env ...string) {
	f.t.Helper()
	cmd := f.spawn(daemon, env, f.commands[daemon]...)
	go cmd.Wait() //nolint:errcheck // it is meant to be killed
	check(f.t, os.WriteFile(filepath.Join(f.dir, daemon+".pid"), []byte(strconv.Itoa(cmd.Process.Pid)), 0o644))
}

// stop ends the fleet as Ctrl-C does, and checks that it leaves nothing on the host.
func (f *fleet) stop() {
	t := f.t
	for name := range f.commands {
		// dev does not know of the daemons that the test started again.
		if content, err := os.ReadFile(filepath.Join(f.dir, name+".pid")); err == nil {
			if pid, _ := strconv.Atoi(string(content)); pid > 0 && parentOf(pid) == os.Getpid() {
				f.kill(name)
			}
		}
	}
	if f.dev != nil {
		_ = f.dev.Process.Signal(syscall.SIGINT) // Wait tells if it had ended before.
		if err := f.dev.Wait(); err != nil {
			t.Errorf("dev ended badly: %v", err)
		}
	}
	for name := range f.commands {
		if left := f.traces(name, ""); strings.HasPrefix(name, "node") && len(left) > 0 {
			t.Errorf("%s left behind: %v", name, left)
		}
	}
	if f.containerd != nil && !t.Failed() {
		testkit.Eventually(t, f.containerd.Leftovers)
	}
	races, _ := filepath.Glob(filepath.Join(f.dir, "race.*"))
	for _, race := range races {
		t.Errorf("%s", f.read(race))
	}
	if logs, _ := filepath.Glob(filepath.Join(f.dir, "*.log")); t.Failed() {
		for _, log := range logs {
			content := f.read(log)
			t.Logf("the end of %s:\n%s", filepath.Base(log), content[max(0, len(content)-6000):])
		}
	}
	check(t, os.RemoveAll(f.dir))
}

func (f *fleet) read(path string) string {
	f.t.Helper()
	content, err := os.ReadFile(path)
	check(f.t, err)
	return string(content)
}

func (f *fleet) write(name, content string) (path string) {
	f.t.Helper()
	path = filepath.Join(f.t.TempDir(), name)
	check(f.t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

func (f *fleet) until(what string, holds func() bool) {
	f.t.Helper()
	testkit.Eventually(f.t, func() error {
		if !holds() {
			return errors.New("it is not so that " + what)
		}
		return nil
	})
}

func alive(pid int) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	// A leader that has exited is a zombie while its other threads still hold the process's files.
	return err == nil && (!bytes.Contains(status, []byte("\nState:\tZ")) || !bytes.Contains(status, []byte("\nThreads:\t1\n")))
}
