package nomadtest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// quiet keeps an agent from contacting anything. It would still poll Consul and Docker at their usual
// sockets, which no network namespace hides, so both are pointed at paths where nothing is.
const quiet = `
name      = "%[1]s"
data_dir  = "%[2]s/data"
plugin_dir = "%[2]s/plugins"
bind_addr = "127.0.0.1"
advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}
ports {
  http = %[3]d
  rpc  = %[4]d
  serf = %[5]d
}
disable_update_check        = true
disable_anonymous_signature = true
consul {
  address          = "unix://%[2]s/no-consul.sock"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
vault { enabled = false }
plugin "docker" {
  config { endpoint = "unix://%[2]s/no-docker.sock" }
}
`

// maxLogBytes is how much of an agent's log a failed test shows.
const maxLogBytes = 6 << 10

// An Agent is one Nomad process, which is killed when its test ends.
type Agent struct {
	// Addr is the URL of its HTTP API.
	Addr string
	// NodeID is a client's.
	NodeID string

	cluster   *Cluster
	name, dir string
	rpcPort   int
	process   *exec.Cmd // nil while stopped
}

// newAgent can count its ports off, because the network namespace is the test's own.
func (c *Cluster) newAgent(name string, configs ...string) *Agent {
	port := firstPort + 3*len(c.agents)
	a := &Agent{Addr: fmt.Sprint("http://127.0.0.1:", port), cluster: c, name: name, dir: filepath.Join(c.dir, name), rpcPort: port + 1}
	c.agents = append(c.agents, a)
	check(c.t, Configure(name, a.dir, port, append(configs, "acl { enabled = true }")...))
	return a
}

// Configure prepares dir for `nomad agent -config dir/config`, on port and the next two.
func Configure(name, dir string, port int, configs ...string) (err error) {
	for _, below := range []string{"plugins", "config", "tmp"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(dir, below), 0o755))
	}
	// Later files win, and so nothing that a caller adds can undo the last.
	for i, config := range append(configs, fmt.Sprintf(quiet, name, dir, port, port+1, port+2)) {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, "config", fmt.Sprint(i, ".hcl")), []byte(config), 0o600))
	}
	return err
}

// AgentEnv is the whole environment of an agent in dir.
func AgentEnv(dir string) []string { return cleanEnv(dir, "TMPDIR="+filepath.Join(dir, "tmp")) }

// Kill ends the agent with SIGKILL, if it is running. Its plugins and tasks run on.
func (a *Agent) Kill() {
	if a.process != nil {
		_ = a.process.Process.Kill()
		_ = a.process.Wait()
		a.process = nil
	}
}

// Restart kills the agent if it is running, starts it with the same state, and waits until it answers.
func (a *Agent) Restart() {
	t := a.cluster.t
	t.Helper()
	a.Kill()
	log, err := os.OpenFile(filepath.Join(a.dir, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	check(t, err)
	defer log.Close()
	process := exec.Command("nomad", "agent", "-config", filepath.Join(a.dir, "config"))
	process.Dir, process.Env, process.Stdout, process.Stderr = a.dir, AgentEnv(a.dir), log, log
	check(t, testkit.StartChild(process))
	a.process = process
	testkit.Eventually(t, func() error {
		if _, err := os.Readlink(fmt.Sprintf("/proc/%d/cwd", process.Process.Pid)); err != nil {
			t.Fatalf("Nomad's agent %s has ended", a.name)
		}
		_, err := a.cluster.clientOf(a.Addr).Status().Leader()
		return err
	})
}

func cleanEnv(home string, more ...string) []string {
	return append([]string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=" + home, "CHECKPOINT_DISABLE=1"}, more...)
}

// Log returns all that the agent and its plugins have logged.
func (a *Agent) Log() string {
	log, _ := os.ReadFile(filepath.Join(a.dir, "log")) // There is none before its first start.
	return string(log)
}

// PluginPIDs returns the running processes of the agent's external plugins.
func (a *Agent) PluginPIDs() (pids []int) {
	descendants, err := ProcessesIn(a.dir)
	check(a.cluster.t, err)
	for _, pid := range descendants {
		if command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); strings.HasPrefix(string(command), filepath.Join(a.dir, "plugins")) {
			pids = append(pids, pid)
		}
	}
	return pids
}

// ProcessesIn finds what an agent in dir has started. Plugins, log collectors and tasks leave the agent's
// process group and outlive it, but all work below that directory, which is the agent's alone.
func ProcessesIn(dir string) (pids []int, _ error) {
	entries, err := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, notProcess := strconv.Atoi(entry.Name())
		if cwd, _ := os.Readlink("/proc/" + entry.Name() + "/cwd"); notProcess == nil && strings.HasPrefix(cwd+"/", dir+"/") {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

// KillProcessesIn fails unless there were none left to kill.
func KillProcessesIn(dir string) error {
	left, err := ProcessesIn(dir)
	for _, pid := range left {
		_ = syscall.Kill(pid, syscall.SIGKILL) // It may have ended meanwhile.
	}
	if len(left) > 0 {
		return fmt.Errorf("processes %v still run in %s", left, dir)
	}
	return err
}

func (a *Agent) end() {
	t := a.cluster.t
	a.Kill()
	testkit.Eventually(t, func() error { return KillProcessesIn(a.dir) })
	if log := a.Log(); t.Failed() {
		t.Logf("the log of Nomad's agent %s ends with:\n%s", a.name, log[max(0, len(log)-maxLogBytes):])
	}
}
