package chaos

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

const (
	serverDiskSize = "64m"
	// pollTimeout bounds one of the harness's own questions, which it then asks again.
	pollTimeout = 3 * time.Second
)

// fleet is real servers, and whichever nodes a test adds. Its Client is the operator's, and patient.
type fleet struct {
	*network
	*api.Client
	dir     string
	token   string
	ca      []byte
	servers []*server
	nodes   []*simulatedNode
	events  eventLog
}

type server struct {
	*daemon
	// disk is a small file system that holds its data directory.
	disk string
	// direct makes each call once, to this server alone.
	direct *api.Client
}

// startFleet founds a fleet and joins the other servers to it, as the manual says to.
func startFleet(t *testing.T, servers int, flags ...string) *fleet {
	f := &fleet{network: newNetwork(t), dir: os.Getenv(dataDirEnv)}
	for i := range servers {
		m := f.addMachine(fmt.Sprint("server-", i+1))
		s := &server{disk: filepath.Join(f.dir, m.name)}
		check(t, os.Mkdir(s.disk, 0o700))
		check(t, unix.Mount("tmpfs", s.disk, "tmpfs", 0, "mode=700,size="+serverDiskSize))
		s.daemon = newDaemon(t, m, m.name, bulkheadBinary(), "server", "run", "--data-dir", s.path(), "--name", m.name, "--listen", m.addr())
		f.servers = append(f.servers, s)
	}
	for i, s := range f.servers {
		if s.command = append(s.command, flags...); i == 0 {
			f.found(s)
		}
		s.command = append(s.command, "--addr", strings.Join(addrsOf(without(f.servers, s)), ","))
		if i > 0 {
			token := get(f.Servers.CreateServerToken(t.Context(), &pb.CreateServerTokenRequest{}))(t).GetToken()
			s.command = append(s.command, f.joinFlags(s.name, token)...)
			s.start()
		}
		s.direct = f.newClient(-1, s)
	}
	f.awaitServers()
	return f
}

func (f *fleet) found(founder *server) {
	founder.start()
	eventually(f.t, func() error {
		token, tokenErr := os.ReadFile(founder.path("operator.token"))
		ca, caErr := os.ReadFile(founder.path("ca.pem"))
		f.token, f.ca = string(token), ca
		return errors.Join(tokenErr, caErr)
	})
	f.Client = f.newClient(time.Minute, f.servers...)
}

func (s *server) path(names ...string) string {
	return filepath.Join(s.disk, "data", filepath.Join(names...))
}

func (f *fleet) joinFlags(name, token string) []string {
	caFile, tokenFile := filepath.Join(f.dir, name+".pem"), filepath.Join(f.dir, name+".token")
	check(f.t, errors.Join(os.WriteFile(caFile, f.ca, 0o600), os.WriteFile(tokenFile, []byte(token), 0o600)))
	return []string{"--cacert", caFile, "--join-token-file", tokenFile}
}

func (f *fleet) joinToken(partition *pb.Partition) string {
	return get(f.Nodes.CreateJoinToken(f.t.Context(), &pb.CreateJoinTokenRequest{Partition: partition}))(f.t).GetToken()
}

func addrsOf(servers []*server) (addrs []string) {
	for _, s := range servers {
		addrs = append(addrs, s.addr())
	}
	return addrs
}

func machinesOf(servers []*server) (machines []*machine) {
	for _, s := range servers {
		machines = append(machines, s.machine)
	}
	return machines
}

// startingAt lists all the servers, with one of them first.
func (f *fleet) startingAt(first *server) []*server {
	return append([]*server{first}, without(f.servers, first)...)
}

func (f *fleet) newClient(retryFor time.Duration, servers ...*server) *api.Client {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(f.ca)
	client := must(api.NewClient(api.Config{Addrs: addrsOf(servers), Token: f.token, RootCAs: roots, RetryFor: retryFor}))
	f.t.Cleanup(client.Close)
	return client
}

// poll is eventually for a question that may get no answer at all.
func (f *fleet) poll(ask func(context.Context) error) {
	f.t.Helper()
	eventually(f.t, func() error {
		ctx, cancel := context.WithTimeout(f.t.Context(), pollTimeout)
		defer cancel()
		return ask(ctx)
	})
}

// awaitServers waits until every server votes, has applied what the leader had, and can pass a call
// on to it. It returns the leader.
func (f *fleet) awaitServers() (leader *server) {
	f.t.Helper()
	var goal uint64
	f.poll(func(ctx context.Context) error {
		list, err := f.servers[0].direct.Servers.ListServers(ctx, &pb.ListServersRequest{})
		if err != nil {
			return err
		}
		members := list.GetServers()
		leads := slices.IndexFunc(members, func(member *pb.Server) bool { return member.GetState() == api.ServerLeader })
		if leads < 0 || len(members) != len(f.servers) {
			return fmt.Errorf("the servers are %v", members)
		}
		if goal == 0 {
			goal = members[leads].GetAppliedIndex()
		}
		for i, member := range members {
			if !member.GetVoter() || member.GetAppliedIndex() < goal || i != leads && member.GetState() != api.ServerFollower {
				return fmt.Errorf("%s does not vote and follow at index %d: %v", member.GetName(), goal, members)
			}
		}
		for _, s := range f.servers {
			if s.name == members[leads].GetName() {
				leader = s
			}
			if _, err := s.direct.Nodes.ListNodes(ctx, &pb.ListNodesRequest{}); err != nil {
				return fmt.Errorf("%s does not serve: %w", s, err)
			}
		}
		return nil
	})
	return leader
}

func (f *fleet) makeLeader(s *server) {
	f.t.Helper()
	f.poll(func(ctx context.Context) error {
		if f.awaitServers() == s {
			return nil
		}
		_, err := s.direct.Servers.TransferLeadership(ctx, &pb.TransferLeadershipRequest{Name: s.name})
		return errors.Join(fmt.Errorf("%s does not lead", s), err)
	})
}

// heal undoes every fault that can befall the network or a server.
func (f *fleet) heal() {
	f.reconnect()
	for _, s := range f.servers {
		s.freeDisk()
		s.revive()
	}
}

func (f *fleet) awaitNode(name string) {
	f.t.Helper()
	f.poll(func(ctx context.Context) error {
		node, err := f.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: name})
		if err == nil && node.GetState() != api.NodeReady {
			err = fmt.Errorf("the node is not ready: %v", node)
		}
		return err
	})
}

func newPool(name, sensitivity string, vcpus uint32) *pb.Pool {
	tenant, name, _ := strings.Cut(name, "/")
	return &pb.Pool{Tenant: tenant, Name: name, Sensitivity: sensitivity, Image: "builtin:busybox", Vcpus: vcpus, Memory: "128MiB", Overcommit: 2}
}

func applyRequest(pool *pb.Pool) *pb.ApplyRequest {
	return &pb.ApplyRequest{Fleet: &pb.Fleet{Tenants: []*pb.Tenant{{Name: pool.GetTenant()}}, Pools: []*pb.Pool{pool}}}
}

func (f *fleet) addPool(pool *pb.Pool) {
	f.t.Helper()
	f.poll(func(ctx context.Context) error {
		_, err := f.Fleet.Apply(ctx, applyRequest(pool))
		return err
	})
}

func (f *fleet) create(spec *pb.SessionSpec) (id string) {
	f.t.Helper()
	return get(f.Sessions.CreateSessions(f.t.Context(), &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{spec}}))(f.t).GetSessions()[0].GetId()
}

func (f *fleet) awaitSession(id, state string) (session *pb.Session) {
	f.t.Helper()
	f.poll(func(ctx context.Context) (err error) {
		if session, err = f.Sessions.GetSession(ctx, &pb.GetSessionRequest{Id: id}); err != nil || session.GetState() == state {
			return err
		}
		if api.Ended(session.GetState()) {
			f.t.Fatalf("the session will never be %s: %v", state, session)
		}
		return fmt.Errorf("the session is not %s: %v", state, session)
	})
	return session
}

func poolScope(pool string) *pb.Scope { return &pb.Scope{Kind: api.ScopePool, Name: pool} }

// deadlineOf is on host.Uptime's clock, which all the processes share.
func deadlineOf(receipt *pb.Receipt) time.Duration {
	return time.Until(receipt.GetDeadline().AsTime()) + host.Uptime()
}
