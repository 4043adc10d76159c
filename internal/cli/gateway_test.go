package cli

import (
	"strings"
	"syscall"
	"testing"
)

func TestSecretCommands(t *testing.T) {
	s := operatorShell(t)
	s.command("apply -f -").input(`tenants: [{name: acme}]
destinations:
  - {tenant: acme, name: d, url: "https://d.example.test", owner: o, purpose: p, credential: {secret: key, as: bearer}, tools: [{name: t, method: GET, path: /}]}
`).exits(0, "warning: destination acme/d needs secret key")

	s.command("secret put acme/key").input("one\n").exits(0).prints("Stored secret acme/key, version 1\n")
	s.command("secret put acme/key").input("two\r\n").exits(0).prints("Stored secret acme/key, version 2\n")
	s.command("secret put acme/key").input("two\nlines\n").exits(1, "line break")
	s.command("secret put acme/key").input("\n").exits(1, "empty")
	s.command("secret put acme/key").input("\xff").exits(1, "UTF-8")
	s.command("secret put acme/key").input(strings.Repeat("x", 9000)).exits(1, "over 8192 bytes")
	s.command("secret put acme/key --session", "").input("one").exits(2, "--session is empty")
	equal(t, strings.Contains(s.command("secret put acme/key hunter2").exits(2, "goes on stdin").stderr.String(), "hunter2"), false)

	contains(t, strings.Join(strings.Fields(s.command("secret list acme").exits(0).stdout.String()), " "), "acme/key - 2")
	s.command("secret delete acme/key").exits(0).prints("Deleted secret acme/key\n")
	s.command("secret delete acme/key").exits(1, "there is no secret")
}

func TestGatewayCommands(t *testing.T) {
	s := operatorShell(t)
	const run = "gateway run --data-dir gateway --name out --listen 127.0.0.1:0"
	s.command(run).exits(1, "bulkhead gateway token")
	s.command(run+" --advertise out.example.test").exits(1, "HOST:PORT")
	s.write("join.token", s.command("gateway token").exits(0).stdout.String())
	contains(t, s.command("node token list").exits(0).stdout.String(), "(a gateway)")

	daemon := s.command(run + " --join-token-file join.token").start()
	daemon.stderr.await(t, "readiness changed")
	contains(t, strings.Join(strings.Fields(s.command("fleet pause").exits(0).stdout.String()), " "), "gateway out - confirmed after")
	contains(t, s.command("gateway drain out").exits(0).stdout.String(), "draining")
	s.command("gateway remove out").exits(1, "may still hold a lease")
	must(t, daemon.Process.Signal(syscall.SIGTERM))
	daemon.exits(0)

	contains(t, s.command("fleet revoke --yes --no-wait").exits(1).stdout.String(), "An unconfirmed gateway may forward until the deadline")
	s.command("gateway revoke out").exits(0)
	contains(t, strings.Join(strings.Fields(s.command("gateway list").exits(0).stdout.String()), " "), "out revoked 127.0.0.1:")
	s.command(run).exits(1, "gateway out was revoked")
	s.command("gateway confirm nobody").exits(1, "there is no gateway")
}
