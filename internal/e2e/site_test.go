package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// site is a fleet without `bulkhead dev`: three servers on loopback addresses of their own, which an
// operator runs by the shell blocks of docs/recovery.md, and nodes that nobody touches once they have joined.
type site struct {
	*fleet
	servers []*siteServer
	// blocks and followed are by section and number, as in "Back up 2".
	blocks   map[string]string
	followed map[string]bool
}

type siteServer struct {
	name, dir string
	address   net.TCPAddr
	process   *exec.Cmd
}

func (s *siteServer) flags() []string {
	return []string{"--listen", s.address.String(), "--lease", "4s", "--min-isolation", api.IsolationProcess}
}

// startSite gives each node one core.
func startSite(t *testing.T, partitions ...string) *site {
	t.Helper()
	testkit.NeedCommand(t, "bash")
	f := &fleet{binary: bulkheadBinary(t), runtime: runc(t), t: t, commands: map[string][]string{}}
	var err error
	f.dir, err = os.MkdirTemp("/var/tmp", "bulkhead-e2e-")
	check(t, err)
	t.Cleanup(f.stop)
	s := &site{fleet: f, blocks: map[string]string{}, followed: map[string]bool{}}
	for _, b := range readPage(t, "recovery.md") {
		s.blocks[b.name] = b.script
	}

	// Holding the port on one address keeps other tests from choosing it.
	port, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(t, err)
	t.Cleanup(func() { _ = port.Close() })
	for i := range byte(3) {
		name := fmt.Sprint("server-", i+1)
		s.servers = append(s.servers, &siteServer{
			name: name, dir: filepath.Join(f.dir, name), address: net.TCPAddr{IP: net.IP{127, 0, 1, i + 1}, Port: port.Addr().(*net.TCPAddr).Port},
		})
	}
	t.Cleanup(s.killServers)
	s.foundFleet()

	cpus := f.twoCores()
	var cores [][]string
	for _, cpu := range f.topology.CPUs {
		if cpus.Contains(cpu.ID) && cpu.ID == cpu.Core {
			var threads []string
			for _, sibling := range f.topology.CPUs {
				if sibling.Core == cpu.Core {
					threads = append(threads, strconv.Itoa(sibling.ID))
				}
			}
			cores = append(cores, threads)
		}
	}
	for i, partition := range partitions {
		s.startNode(fmt.Sprint("node-", i+1), partition, strings.Join(cores[i], ","))
	}
	s.awaitQuorumAndNodes()
	return s
}

func (s *site) foundFleet() {
	first := s.servers[0]
	for i, server := range s.servers {
		args := slices.Concat([]string{"server", "run", "--data-dir", server.dir, "--name", server.name}, server.flags())
		if server != first {
			args = append(args, "--addr", first.address.String(), "--join-token-file", s.write("server.token", s.ok("server", "token")))
		}
		server.process = s.spawn(server.name, nil, args...)
		if server == first {
			ca, token := filepath.Join(first.dir, "ca.pem"), filepath.Join(first.dir, "operator.token")
			for _, path := range []string{ca, token} {
				testkit.Eventually(s.t, func() error { _, err := os.Stat(path); return err })
			}
			s.setenv("BULKHEAD_ADDR="+first.address.String(), "BULKHEAD_CACERT="+s.write("ca.pem", s.read(ca)), "BULKHEAD_TOKEN="+s.read(token))
		}
		s.awaitVoters(i + 1)
	}
}

func (s *site) startNode(name, partition, cpus string) {
	dir, token := filepath.Join(s.dir, name), s.write("join.token", s.ok("node", "token", "--partition", partition))
	s.commands[name] = slices.Concat([]string{
		"node", "run", "--data-dir", dir, "--name", name, "--join-token-file", token, "--listen", "127.0.0.1:0",
		"--cpus", cpus, "--reserved-cpus", "none", "--memory", "1GiB",
	}, s.flags)
	daemons := []*exec.Cmd{s.spawn(name+"-watchdog", nil, "node", "watchdog", "--data-dir", dir), s.spawn(name, nil, s.commands[name]...)}
	s.t.Cleanup(func() {
		for _, daemon := range daemons {
			end(daemon)
		}
		if output, err := s.command(context.Background(), "node", "wipe", "--yes", "--data-dir", dir).CombinedOutput(); err != nil {
			s.t.Errorf("cannot wipe %s: %v: %s", name, err, output)
		}
	})
	s.until(name+" has joined", func() bool { return strings.Contains(s.ok("node", "list"), name) })
}

func end(daemon *exec.Cmd) {
	if daemon != nil && daemon.ProcessState == nil {
		_ = daemon.Process.Kill() // It may have ended by itself.
		_ = daemon.Wait()
	}
}

func (s *site) killServers() {
	for _, server := range s.servers {
		end(server.process)
	}
}

// renumber moves every server to the next network.
func (s *site) renumber() {
	for _, server := range s.servers {
		server.address.IP[2]++
	}
}

// step is a subtest that later ones build on. Like an operator's shell, it keeps what was exported.
func (s *site) step(name string, test func(*site)) {
	s.t.Helper()
	s.run(name, func(_ *testing.T, f *fleet) {
		inner := *s
		inner.fleet = f
		test(&inner)
		s.env = f.env
	})
}

func (s *site) setenv(variables ...string) { s.env = slices.Concat(s.env, variables) }

// shell prepares to run a block on a server's host. The format has a place for the block.
func (s *site) shell(on *siteServer, section string, number int, format string, variables ...string) *exec.Cmd {
	s.t.Helper()
	name := fmt.Sprint(section, " ", number)
	if s.followed[name] = true; s.blocks[name] == "" {
		s.t.Fatalf("docs/recovery.md has no block %s", name)
	}
	var addresses []string
	for _, server := range s.servers {
		addresses = append(addresses, server.address.String())
	}
	cmd := exec.Command("bash", "-euc", fmt.Sprintf(format, s.blocks[name]))
	cmd.Dir, cmd.Env = s.dir, slices.Concat(s.command(context.Background()).Env, variables, []string{
		"PATH=" + filepath.Dir(s.binary) + ":" + os.Getenv("PATH"),
		"DIR=" + on.dir, "NAME=" + on.name, "ADDRESS=" + on.address.String(), "FLAGS=" + strings.Join(on.flags(), " "),
		"SERVERS=" + strings.Join(addresses, ","), "BACKUP=fleet.backup", "KEYRING=keyring.copy",
	})
	return cmd
}

// follow runs a block to its end, and keeps what it has exported.
func (s *site) follow(on *siteServer, section string, number int, variables ...string) {
	s.t.Helper()
	output, err := s.shell(on, section, number, "%senv | grep -E '^BULKHEAD_(ADDR|TOKEN|CACERT)=' > exported", variables...).CombinedOutput()
	if s.t.Logf("%s %d:\n%s", section, number, output); err != nil {
		s.t.Fatal(err)
	}
	s.setenv(strings.Fields(s.read(filepath.Join(s.dir, "exported")))...)
}

// daemon leaves a block running, and returns once its server listens.
func (s *site) daemon(on *siteServer, section string, number int) {
	s.t.Helper()
	log, err := os.OpenFile(filepath.Join(s.dir, on.name+".log"), os.O_WRONLY|os.O_APPEND, 0)
	check(s.t, err)
	defer log.Close()
	on.process = s.shell(on, section, number, "exec %s")
	on.process.Stdout, on.process.Stderr = log, log
	check(s.t, on.process.Start())
	s.until(on.name+" listens", func() bool {
		if !alive(on.process.Process.Pid) {
			s.t.Fatalf("%s has ended", on.name)
		}
		conn, err := net.DialTCP("tcp", nil, &on.address)
		return err == nil && conn.Close() == nil
	})
}

// members is empty while no server answers.
func (s *site) members() []*pb.Server {
	output, err := s.command(s.t.Context(), "server", "members", "--json").Output()
	if err != nil {
		return nil
	}
	return decode(s.fleet, string(output), &pb.ListServersResponse{}).GetServers()
}

func (s *site) awaitVoters(count int) {
	s.t.Helper()
	s.until(fmt.Sprint(count, " servers vote"), func() bool {
		members := s.members()
		return len(members) == count && !slices.ContainsFunc(members, func(m *pb.Server) bool {
			return !m.GetVoter() || m.GetState() != api.ServerLeader && m.GetState() != api.ServerFollower
		})
	})
}

func (s *site) leader() (leader *siteServer) {
	s.t.Helper()
	s.until("a server leads", func() bool {
		for _, member := range s.members() {
			if member.GetState() == api.ServerLeader {
				leader = s.servers[slices.IndexFunc(s.servers, func(server *siteServer) bool { return server.name == member.GetName() })]
			}
		}
		return leader != nil
	})
	return leader
}

func (s *site) awaitQuorumAndNodes() {
	s.t.Helper()
	s.awaitVoters(len(s.servers))
	for name := range s.commands {
		s.until(name+" is in touch", func() bool {
			node := s.node(name)
			return node.GetState() == api.NodeReady || node.GetState() == api.NodeSuspended && !strings.Contains(node.GetProblem(), "not in touch")
		})
	}
}
