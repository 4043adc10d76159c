package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	_ "net/http/pprof" // For the profiles of becomeServerIfAsked.
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/internal/cli"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

// serverEnv makes this program the bulkhead command. Its value is a socket for Go's profiles, as in
// `curl --unix-socket DIR/server-1.pprof http://server/debug/pprof/heap`.
const serverEnv = "BULKHEAD_SCALE_SERVER"

func becomeServerIfAsked() {
	socket := os.Getenv(serverEnv)
	if socket == "" {
		return
	}
	_ = os.Remove(socket)
	if listener, err := net.Listen("unix", socket); err == nil {
		go http.Serve(listener, nil) //nolint:errcheck // it ends with the process
	}
	os.Exit(cli.Main(os.Args[1:]))
}

// server is a `bulkhead server run` with default settings, in a process of its own.
type server struct {
	name, dir        string
	address, metrics string
	args             []string

	process *os.Process
	exited  chan struct{}
}

// newServers picks loopback ports that are free just now.
func newServers(parent string, count int) (servers []*server, _ error) {
	var ports []string
	for range 2 * count {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer listener.Close()
		ports = append(ports, listener.Addr().String())
	}
	for i := range count {
		s := &server{name: fmt.Sprintf("server-%d", i+1), address: ports[i], metrics: ports[count+i]}
		s.dir = filepath.Join(parent, s.name)
		s.args = []string{"server", "run", "--name", s.name, "--data-dir", s.dir, "--listen", s.address, "--metrics-listen", s.metrics}
		servers = append(servers, s)
	}
	return servers, nil
}

func (s *server) start(flags ...string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := os.OpenFile(s.dir+".log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(self, slices.Concat(s.args, flags)...)
	cmd.Env = append(os.Environ(), serverEnv+"="+s.dir+".pprof")
	cmd.Stdout, cmd.Stderr = log, log
	// In a session of its own, as a daemon is, it does not share the simulated nodes' turn on the CPUs.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	s.process, s.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait() // Its log says why.
		close(exited)
	}()
	return nil
}

// kill gives the server no chance to hand over or to tidy up.
func (s *server) kill() {
	if s.process != nil {
		_ = s.process.Kill()
		<-s.exited
		s.process = nil
	}
}

// awaitReady waits on /readyz, as a rolling restart would.
func (s *server) awaitReady(ctx context.Context) error {
	return until(ctx, func() error {
		select {
		case <-s.exited:
			return hopeless{fmt.Errorf("%s has exited", s.name)}
		default:
			return scrape.Ready(ctx, s.metrics)
		}
	})
}

// snapshot is a finished snapshot in a data directory.
type snapshot struct {
	index int
	bytes int64
}

// newestSnapshot is zero if there is none. Raft names them TERM-INDEX-TIME.
func (s *server) newestSnapshot() (newest snapshot) {
	paths, _ := filepath.Glob(filepath.Join(s.dir, "snapshots", "*-*-*[0-9]", "state.bin"))
	for _, path := range paths {
		index, _ := strconv.Atoi(strings.Split(filepath.Base(filepath.Dir(path)), "-")[1])
		if index > newest.index {
			newest = snapshot{index, fileSize(path)}
		}
	}
	return newest
}

func (s *server) logBytes() int64 { return fileSize(filepath.Join(s.dir, "raft.db")) }

func fileSize(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.Size()
}

// memory returns the bytes that the process has resident now, and the most that it has had.
func (s *server) memory() (now, peak int64, _ error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.process.Pid))
	for line := range strings.Lines(string(status)) {
		_, _ = fmt.Sscanf(line, "VmRSS: %d", &now)
		_, _ = fmt.Sscanf(line, "VmHWM: %d", &peak)
	}
	if err == nil && peak == 0 {
		err = errors.New(s.name + " has exited")
	}
	return now << 10, peak << 10, err
}
