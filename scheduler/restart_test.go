package scheduler_test

import (
	"bytes"
	"crypto/x509"
	"os"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
)

func TestARestartLosesNothingAndTheLogHoldsNoSecret(t *testing.T) {
	t.Parallel()
	s, ctx := startServer(t, scheduler.Config{TrustDomain: "spiffe://fleet.example.test"}), t.Context()
	s.tenant(t, "acme")
	create := &pb.CreateSessionsRequest{IdempotencyKey: "once", Sessions: []*pb.SessionSpec{{Pool: "acme/main"}}}
	id := get(s.Sessions.CreateSessions(ctx, create))(t).GetSessions()[0].GetId()
	s.awaitSession(t, id, api.SessionRunning)
	jwt := get(s.Identity.IssueJWTSVID(ctx, &pb.IssueJWTSVIDRequest{Session: id, Destination: "tickets"}))(t).GetToken()
	revoked := s.running(t, "acme/other", "")
	get(s.Stops.Revoke(ctx, stopOf(api.ScopeSession, revoked)))(t)
	get(s.Stops.Pause(ctx, stopOf(api.ScopePool, "acme/main")))(t)
	used, unused := s.joinToken(t, &pb.CreateJoinTokenRequest{Partition: internalFor("x")}), s.joinToken(t, &pb.CreateJoinTokenRequest{Partition: internalFor("x")})
	s.enrol(t, used, nodeSpec{name: "early"})
	before := []*pb.Session{s.session(t, id), s.session(t, revoked)}

	s.stop()
	s.config.Lease = longLease / 2
	s.run(t)
	equal(t, "sessions", []*pb.Session{s.session(t, id), s.session(t, revoked)}, before)
	equal(t, "a repeated create", get(s.Sessions.CreateSessions(ctx, create))(t).GetSessions(), before[:1])
	get(identity.VerifyJWT(jwt, s.bundle(t), "acme", ticketsOrigin))(t)
	s.enrol(t, unused, nodeSpec{name: "late"})
	paused := get(s.Stops.Pause(ctx, stopOf(api.ScopeFleet, "")))(t)
	equal(t, "the node is back", confirmations(paused), map[string]bool{"acme": true})
	equal(t, "the deadline while longer leases may be out", allowance(paused), longLease+receipt.Margin)

	s.stop()
	// Every P-256 key in DER has this before its scalar, whether or not PKCS#8 wraps it.
	keyMarker := "\x02\x01\x01\x04\x20"
	equal(t, "a key has the marker", bytes.Contains(get(x509.MarshalPKCS8PrivateKey(get(pki.NewKey())(t)))(t), []byte(keyMarker)), true)
	for name, content := range map[string][]byte{"raft.db": s.file(t, "raft.db"), "the server's output": s.log.contents()} {
		equal(t, name+" is legible", bytes.Contains(content, []byte(id)), true)
		for _, secret := range []string{keyMarker, "PRIVATE KEY", s.token, used, unused, jwt} {
			if bytes.Contains(content, []byte(secret)) {
				t.Errorf("%s holds %q", name, secret)
			}
		}
	}
	for _, name := range []string{"raft.db", "keyring.json", "operator.token"} {
		equal(t, "mode of "+name, get(os.Stat(s.path(name)))(t).Mode().Perm(), 0o600)
	}
}

func TestADamagedDirectoryIsRefused(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("acme"))
	run := func(trustDomain string) error {
		return scheduler.Run(t.Context(), scheduler.Config{DataDir: s.config.DataDir, Listener: listen(t), TrustDomain: trustDomain, Log: zerolog.Nop()})
	}
	wantText(t, run(""), "another process uses the directory")
	before := s.fleet(t)
	s.stop()

	wantText(t, run("other.example.test"), "trust domain is bulkhead.internal")
	for name, text := range map[string]string{"keyring.json": "keyring.json is missing", "raft.db": "restore raft.db"} {
		must(t, os.Rename(s.path(name), s.path("backup")))
		wantText(t, run(""), text)
		must(t, os.Rename(s.path("backup"), s.path(name)))
	}
	s.run(t)
	equal(t, "the fleet once the files are back", s.fleet(t), before)
}

func TestABadConfigIsRefusedBeforeAnythingIsWritten(t *testing.T) {
	for text, change := range map[string]func(*scheduler.Config){
		"no listener":                   func(c *scheduler.Config) { c.Listener = nil },
		"no data directory":             func(c *scheduler.Config) { c.DataDir = "" },
		"lease of 1ms":                  func(c *scheduler.Config) { c.Lease = time.Millisecond },
		"from 1s to 10m":                func(c *scheduler.Config) { c.Lease = time.Hour },
		`trust domain "Not A Domain"`:   func(c *scheduler.Config) { c.TrustDomain = "Not A Domain" },
		"use kvm, emulated or process":  func(c *scheduler.Config) { c.MinIsolation = "none" },
		`host "fleet.example.test:443"`: func(c *scheduler.Config) { c.Hosts = []string{"fleet.example.test:443"} },
	} {
		dir := t.TempDir()
		config := scheduler.Config{DataDir: dir, Listener: listen(t)}
		change(&config)
		wantText(t, scheduler.Run(t.Context(), config), text)
		equal(t, "files", len(get(os.ReadDir(dir))(t)), 0)
	}
}

func TestDeadlinesFollowAChangedLease(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{Lease: 1100 * time.Millisecond})
	leaseOf := func() time.Duration {
		return allowance(get(s.Stops.Pause(t.Context(), stopOf(api.ScopeFleet, "")))(t)) - receipt.Margin
	}
	s.stop()
	s.config.Lease = time.Second
	s.run(t)
	testkit.Eventually(t, func() error { return check(leaseOf() == time.Second, "the shorter lease never counts") })
	s.stop()
	s.config.Lease = time.Minute
	s.run(t)
	equal(t, "a longer lease counts at once", leaseOf(), time.Minute)
}
