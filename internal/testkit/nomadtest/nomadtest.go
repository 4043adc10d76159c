// Package nomadtest runs a private Nomad cluster, with ACLs on, from the nomad in PATH.
//
// Left to itself Nomad probes cloud metadata addresses and local sockets. So it is configured to
// contact nothing, and the whole test, with Bulkhead and all else that it starts, runs in network and
// mount namespaces of its own:
//
//	func TestJob(t *testing.T) {
//		if !nomadtest.Isolate(t) {
//			return
//		}
//		cluster := nomadtest.Start(t)
//		cluster.StartClient(nomadtest.Client{Name: "one", Driver: "raw_exec"})
//	}
package nomadtest

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// firstPort is below the ports that the kernel and Nomad hand out, and is not Nomad's default.
const firstPort = 14646

// A Cluster is one Nomad server and its clients.
type Cluster struct {
	// Addr is the URL of the server's HTTP API.
	Addr string
	// Token is a management token's secret, and API a client that uses it.
	Token  string
	API    *nomad.Client
	Server *Agent

	t      testing.TB
	dir    string
	agents []*Agent
	http   *http.Client
}

// Start starts a server, and waits until it can sign workload identities.
func Start(t testing.TB) *Cluster {
	t.Helper()
	checkIsolated(t)
	giveBack, err := BorrowCgroups()
	check(t, err)
	t.Cleanup(func() { check(t, giveBack()) })
	dir, err := os.MkdirTemp("/var/tmp", "nomad-")
	check(t, err)
	// Detaching this takes along what Nomad mounts for each task.
	check(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755"))
	c := &Cluster{t: t, dir: dir, http: &http.Client{Transport: &http.Transport{}, Timeout: time.Minute}}
	t.Cleanup(c.end)

	// A client that is starved of CPU, or killed and restarted, must not be taken for dead.
	c.Server = c.newAgent("server", `server {
  enabled          = true
  bootstrap_expect = 1
  heartbeat_grace  = "5m"
}`)
	c.Addr = c.Server.Addr
	c.Server.Restart()
	testkit.Eventually(t, func() error {
		var set struct{ Keys []any }
		if _, err := c.clientOf(c.Addr).Raw().Query("/.well-known/jwks.json", &set, nil); err != nil || len(set.Keys) == 0 {
			return errors.Join(errors.New("the Nomad server has no signing key"), err)
		}
		return nil
	})
	token, _, err := c.clientOf(c.Addr).ACLTokens().Bootstrap(nil)
	check(t, err)
	c.Token = token.SecretID
	c.API = c.clientOf(c.Addr)
	return c
}

func (c *Cluster) clientOf(addr string) *nomad.Client {
	client, err := nomad.NewClient(&nomad.Config{Address: addr, SecretID: c.Token, HttpClient: c.http})
	check(c.t, err)
	return client
}

// Client describes a client agent.
type Client struct {
	Name string
	// Driver is the only one that the client loads.
	Driver string
	// Plugin is the path of a program to put in its plugin_dir, under the same file name.
	Plugin string
	// Config is more HCL, such as the plugin's block.
	Config string
}

// ClientConfig is the HCL of a client that probes no cloud, and loads one driver.
func ClientConfig(serverRPC, driver string) string {
	return fmt.Sprintf(`client {
  enabled           = true
  servers           = [%q]
  network_interface = "lo"
  options {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = %q
  }
}`, serverRPC, driver)
}

// StartClient starts a client, and waits until the server knows that it is ready and its driver is healthy.
func (c *Cluster) StartClient(client Client) *Agent {
	c.t.Helper()
	a := c.newAgent(client.Name, client.Config, ClientConfig(fmt.Sprint("127.0.0.1:", c.Server.rpcPort), client.Driver))
	if client.Plugin != "" {
		program, err := os.ReadFile(client.Plugin)
		check(c.t, err)
		check(c.t, os.WriteFile(filepath.Join(a.dir, "plugins", filepath.Base(client.Plugin)), program, 0o755))
	}
	a.Restart()
	testkit.Eventually(c.t, func() error {
		nodes, _, err := c.API.Nodes().List(nil)
		for _, node := range nodes {
			if driver := node.Drivers[client.Driver]; node.Name == client.Name && node.Status == nomad.NodeStatusReady && driver != nil && driver.Healthy {
				a.NodeID = node.ID
				return nil
			}
		}
		return errors.Join(fmt.Errorf("client %s is not ready with driver %s", client.Name, client.Driver), err)
	})
	return a
}

// Command returns the nomad command, aimed at the server with the management token.
func (c *Cluster) Command(args ...string) *exec.Cmd {
	cmd := exec.Command("nomad", args...)
	cmd.Env = cleanEnv(c.dir, "NOMAD_ADDR="+c.Addr, "NOMAD_TOKEN="+c.Token, "NOMAD_CLI_NO_COLOR=1", "NOMAD_CLI_SHOW_HINTS=0")
	return cmd
}

// AddNamespaces creates namespaces.
func (c *Cluster) AddNamespaces(names ...string) {
	c.t.Helper()
	for _, name := range names {
		_, err := c.API.Namespaces().Register(&nomad.Namespace{Name: name}, nil)
		check(c.t, err)
	}
}

// NewToken returns the secret of a token that has only these rules.
func (c *Cluster) NewToken(name, rules string) string {
	c.t.Helper()
	_, err := c.API.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: name, Rules: rules}, nil)
	check(c.t, err)
	token, _, err := c.API.ACLTokens().Create(&nomad.ACLToken{Name: name, Type: "client", Policies: []string{name}}, nil)
	check(c.t, err)
	return token.SecretID
}

// ServerTokenFile returns a file for --nomad-token-file. Its token has the policy that docs/nomad.md gives, and no more.
func (c *Cluster) ServerTokenFile() string {
	c.t.Helper()
	manual, err := os.ReadFile(testkit.RepoPath(c.t, "docs", "nomad.md"))
	check(c.t, err)
	policy := regexp.MustCompile("(?s)# bulkhead.policy.hcl\n(.*?)```").FindSubmatch(manual)
	if policy == nil {
		c.t.Fatal("docs/nomad.md has no block that begins with `# bulkhead.policy.hcl`")
	}
	path := filepath.Join(c.dir, "bulkhead.token")
	check(c.t, os.WriteFile(path, []byte(c.NewToken("bulkhead", string(policy[1]))+"\n"), 0o600))
	return path
}

func (c *Cluster) end() {
	for _, agent := range slices.Backward(c.agents) {
		agent.end()
	}
	check(c.t, errors.Join(unix.Unmount(c.dir, unix.MNT_DETACH), os.Remove(c.dir)))
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
