package scheduler_test

import (
	"fmt"
	"net"
	"slices"
	"testing"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// servers are those of one fleet. Each one's client talks to it alone.
type servers []*server

// startServers returns once each of s1, s2 and so on has a vote.
func startServers(t *testing.T, count int, config scheduler.Config) servers {
	t.Helper()
	config.Name = "s1"
	all := servers{startServer(t, config)}
	for i := 1; i < count; i++ {
		all = append(all, all[0].joiner(t, fmt.Sprint("s", i+1)))
		all[i].run(t)
	}
	all.awaitVoters(t)
	return all
}

// joiner returns a server that has a token to join this one, and has not been run.
func (s *server) joiner(t *testing.T, name string) *server {
	t.Helper()
	j := &server{config: s.config, token: s.token, root: s.root, log: &logBook{}}
	j.config.Name, j.config.DataDir, j.config.Log = name, t.TempDir(), zerolog.New(j.log)
	j.config.Peers, j.config.CACert = []string{s.addr}, s.file(t, "ca.pem")
	j.config.JoinToken = get(s.Servers.CreateServerToken(t.Context(), &pb.CreateServerTokenRequest{}))(t).GetToken()
	j.move(t)
	return j
}

// move gives a server that is not running a new port.
func (s *server) move(t *testing.T) {
	t.Helper()
	listener := listen(t)
	defer listener.Close()
	s.vacate()
	socket := get(listener.File())(t)
	t.Cleanup(func() { _ = socket.Close() })
	s.socket, s.addr = socket, listener.Addr().String()
	s.Client = s.client(t, s.token, s.addr)
}

// vacate gives up the port of a server that is not running. Until then, whoever dials it hangs.
func (s *server) vacate() {
	if s.socket != nil {
		_ = s.socket.Close()
	}
}

// tryRun returns the error of a server that is expected to end by itself.
func (s *server) tryRun(t *testing.T) error {
	t.Helper()
	config := s.config
	config.Listener = get(net.FileListener(s.socket))(t)
	return scheduler.Run(t.Context(), config)
}

func (all servers) addrs() (addrs []string) {
	for _, s := range all {
		addrs = append(addrs, s.addr)
	}
	return addrs
}

// client fails over between all.
func (all servers) client(t *testing.T) *api.Client {
	return all[0].client(t, all[0].token, all.addrs()...)
}

func (all servers) without(gone ...*server) servers {
	return slices.DeleteFunc(slices.Clone(all), func(s *server) bool { return slices.Contains(gone, s) })
}

func (s *server) members(t *testing.T) *pb.ListServersResponse {
	t.Helper()
	return get(s.Servers.ListServers(t.Context(), &pb.ListServersRequest{}))(t)
}

// awaitVoters waits until the fleet is exactly these servers, at these addresses.
func (all servers) awaitVoters(t *testing.T) {
	t.Helper()
	testkit.Eventually(t, func() error {
		list, err := all[0].Servers.ListServers(t.Context(), &pb.ListServersRequest{})
		var voting []string
		for _, member := range list.GetServers() {
			if member.GetVoter() && member.GetState() != api.ServerUnreachable {
				voting = append(voting, member.GetAddress())
			}
		}
		same := slices.Equal(slices.Sorted(slices.Values(voting)), slices.Sorted(slices.Values(all.addrs())))
		return check(same && list.GetQuorum() && len(list.GetServers()) == len(all), "the servers are %v (%v)", list, err)
	})
}

// leader waits for one of these servers to lead.
func (all servers) leader(t *testing.T) (leader *server) {
	t.Helper()
	testkit.Eventually(t, func() error {
		list, err := all[0].Servers.ListServers(t.Context(), &pb.ListServersRequest{})
		for _, member := range list.GetServers() {
			if at := slices.Index(all.addrs(), member.GetAddress()); at >= 0 && member.GetState() == api.ServerLeader {
				leader = all[at]
				return nil
			}
		}
		return fmt.Errorf("none of them leads: %v (%w)", list, err)
	})
	return leader
}
