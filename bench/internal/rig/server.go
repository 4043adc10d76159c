package rig

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/cli"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

// serverEnv makes this program the bulkhead command. Its value is a socket for Go's profiles, as in
// `curl --unix-socket DIR/server-1.pprof http://server/debug/pprof/heap`.
const serverEnv = "BULKHEAD_BENCH_SERVER"

// BecomeServerIfAsked must come first in the main of a program that starts a Fleet.
func BecomeServerIfAsked() {
	if socket := os.Getenv(serverEnv); socket != "" {
		serveProfiles(socket)
		os.Exit(cli.Main(os.Args[1:]))
	}
}

// Server is a `bulkhead server run` in a process of its own.
type Server struct {
	process
	Name, Dir        string
	Address, Metrics string
	flags            []string
}

// newServers picks loopback ports that are free just now.
func newServers(parent string, count int, flags []string) (servers []*Server, _ error) {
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
		name := fmt.Sprintf("server-%d", i+1)
		servers = append(servers, &Server{Name: name, Dir: filepath.Join(parent, name), Address: ports[i], Metrics: ports[count+i], flags: flags})
	}
	return servers, nil
}

// Start starts a server that is not running.
func (s *Server) Start(flags ...string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	args := []string{"server", "run", "--name", s.Name, "--data-dir", s.Dir, "--listen", s.Address, "--metrics-listen", s.Metrics}
	cmd := exec.Command(self, slices.Concat(args, s.flags, flags)...)
	cmd.Env = append(os.Environ(), serverEnv+"="+s.profileSocket())
	return s.start(cmd, s.Dir+".log")
}

// AwaitReady waits on /readyz, as a rolling restart would.
func (s *Server) AwaitReady(ctx context.Context) error {
	return s.until(ctx, func() error { return scrape.Ready(ctx, s.Metrics) })
}
