package e2e

import (
	"context"
	"crypto/x509"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/dev"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// browserTests returns what runs one file of the console's browser tests against a fleet.
func browserTests(t *testing.T, file string) func(*fleet) {
	t.Helper()
	node, chromium := testkit.NeedCommand(t, "node"), testkit.NeedCommand(t, "chromium")
	testkit.NeedCommand(t, "certutil")
	if _, err := os.Stat(testkit.RepoPath(t, ".cache", "console", "node_modules", "playwright-core")); err != nil {
		testkit.Missing(t, "playwright-core; install Node.js 20.19 or later, and run `make test`")
	}
	return func(f *fleet) {
		cmd := exec.CommandContext(t.Context(), node, "--test-reporter=spec", testkit.RepoPath(t, "scheduler", "internal", "console", "browser", file))
		cmd.Env = slices.Concat(os.Environ(), f.env, []string{
			"CHROMIUM=" + chromium, "NODE_EXTRA_CA_CERTS=" + filepath.Join(f.dir, "ca.pem"), "NODE_2_PID_FILE=" + filepath.Join(f.dir, "node-2.pid"),
		})
		output, err := cmd.CombinedOutput()
		t.Logf("%s", output)
		check(t, err)
	}
}

func TestConsole(t *testing.T) {
	t.Parallel()
	browse := browserTests(t, "console.test.js")
	// The lease outlasts a node's silence while the test reads a receipt.
	browse(startFleetOn(t, runc(t), "--partition", "internal:shared", "--partition", "internal:shared", "--lease", "5m"))
}

// Its nodes are simulated: half are shared by five tenants, and five more tenants have a hundred each.
func TestConsoleWithAThousandNodes(t *testing.T) {
	onlyInLongRuns(t)
	const tenants, poolsEach, nodesEach, cores = 10, 4, 100, 100
	browse := browserTests(t, "scale.test.js")
	f := startFleetOn(t, runc(t), "--partition", "public:shared", "--lease", "30s")
	env, err := dev.ReadEnv(f.dir)
	check(t, err)
	authorities, err := pki.ParseCertificates([]byte(f.read(env.CACert)))
	check(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(authorities[0])
	client, err := api.NewClient(api.Config{Addrs: []string{env.Addr}, Token: env.Token, RootCAs: roots})
	check(t, err)
	defer client.Close()

	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	untilSilenced, silence := context.WithCancel(t.Context())
	defer silence()
	for i := range tenants {
		tenant, spec, sessions := fmt.Sprint("tenant-", i), &pb.Fleet{}, &pb.CreateSessionsRequest{}
		partition := &pb.Partition{Sensitivity: "internal", Tenancy: []string{"shared", tenant}[i%2]}
		spec.Tenants = []*pb.Tenant{{Name: tenant}}
		for pool := range poolsEach {
			spec.Pools = append(spec.Pools, &pb.Pool{Tenant: tenant, Name: fmt.Sprint("pool-", pool), Sensitivity: "internal", Image: "builtin:busybox", Vcpus: 1, Memory: "128MiB"})
		}
		_, err := client.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: spec})
		check(t, err)
		token, err := client.Nodes.CreateJoinToken(t.Context(), &pb.CreateJoinTokenRequest{Partition: partition, Nodes: nodesEach})
		check(t, err)
		for n := i * nodesEach; n < (i+1)*nodesEach; n++ {
			node, err := simnode.Join(t.Context(), simnode.Config{
				Name: fmt.Sprintf("sim-%04d", n), Servers: []string{strings.TrimPrefix(env.Addr, "https://")}, Root: authorities[0],
				JoinToken: token.GetToken(), Topology: simnode.Topology{Cores: cores, MemoryMiB: 64 << 10},
			})
			check(t, err)
			lifetime := t.Context()
			if n == tenants*nodesEach-1 {
				lifetime = untilSilenced
			}
			running.Go(func() {
				if err := node.Run(lifetime); err != nil {
					t.Error(err)
				}
			})
		}
		for n := range nodesEach * cores {
			sessions.Sessions = append(sessions.Sessions, &pb.SessionSpec{Pool: fmt.Sprint(tenant, "/pool-", n%poolsEach), Command: []string{"agent"}})
		}
		_, err = client.Sessions.CreateSessions(t.Context(), sessions)
		check(t, err)
		f.until(tenant+"'s sessions run", func() bool {
			status, err := client.Fleet.GetFleetStatus(t.Context(), &pb.GetFleetStatusRequest{})
			return err == nil && int(status.GetSessions()[api.SessionRunning]) == (i+1)*nodesEach*cores
		})
	}
	for range 20 {
		f.detach("tenant-0/pool-0", "the fleet is full")
	}
	silence()
	browse(f)
}
