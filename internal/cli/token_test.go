package cli

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// operatorShell is a shell with the operator's token of a real server.
func operatorShell(t *testing.T) *shell {
	s := newShell(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	dir, ended := filepath.Join(s.dir, "server"), make(chan error, 1)
	ctx, cancel := context.WithCancel(context.Background())
	go func() { ended <- scheduler.Run(ctx, scheduler.Config{DataDir: dir, Listener: listener}) }()
	t.Cleanup(func() {
		cancel()
		must(t, <-ended)
	})
	testkit.Eventually(t, func() error {
		_, err := os.Stat(filepath.Join(dir, "ca.pem"))
		return err
	})
	s.env = append(s.env, "BULKHEAD_ADDR="+listener.Addr().String(), "BULKHEAD_CACERT=server/ca.pem", "BULKHEAD_TOKEN="+s.read("server/operator.token"))
	return s
}

func TestTokenCommands(t *testing.T) {
	s := operatorShell(t)
	s.command("apply -f -").input("tenants: [{name: acme}]\npools: [{tenant: acme, name: main, sensitivity: internal, image: 'builtin:busybox'}]\n").exits(0)
	s.write("ci.token", s.command("token create ci --role harness --pool acme/main --ttl 7d").exits(0, "token acme/ci expires at").stdout.String())

	var own struct {
		Name, Role, Tenant, State string
		Pools                     []string
		CreatedAt                 time.Time `json:"created_at"`
		ExpiresAt                 time.Time `json:"expires_at"`
	}
	must(t, json.Unmarshal([]byte(s.command("token whoami --json --token-file ci.token").exits(0).stdout.String()), &own))
	equal(t, append(own.Pools, own.Name, own.Role, own.Tenant, own.State), []string{"acme/main", "acme/ci", "harness", "acme", "active"})
	equal(t, own.ExpiresAt.Sub(own.CreatedAt).Round(time.Hour), 7*24*time.Hour)

	list := s.command("token list").exits(0).stdout.String()
	contains(t, strings.Join(strings.Fields(list), " "), "acme/ci harness active", "operator operator active never")
	s.command("token list --token-file ci.token").exits(1, "may not call")
	s.command("token confirm acme/ci").exits(0).prints("Token acme/ci is active\n")
	s.command("token revoke acme/ci").exits(0).prints("Revoked token acme/ci\n")
	s.command("token whoami --token-file ci.token").exits(1, "revoked")
	s.command("token revoke operator").exits(1, "last operator token")

	s.command("token create x").exits(2, "missing --role")
	s.command("token create x --role stopper --tenant", "").exits(2, "--tenant is empty")
	s.command("token create x --role stopper --pool", "").exits(2, "--pool is empty")
	s.command("token create x --role stopper --ttl 0").exits(2, "positive duration")
	s.command("server run --tenant-call-rate 0").exits(2, "whole number")
}
