package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
)

const egressFleet = `
tenants: [{name: demo}]
destinations:
  - {%s, credential: {secret: token, as: bearer}, tools: [{name: read, method: GET, path: "/tickets/{ticket}"}, {name: follow, method: GET, path: /events}]}
  - {%s, credential: {secret: token}, preset: github-push, repository: acme/app}
pools:
  - {name: coder, tenant: demo, sensitivity: internal, image: %q, memory: 256MiB, env: {PIP_CERT: /the/pools/own}, tools: [%s]}
`

// attempts tries what is not granted. No call has a time limit, so each one returns only by being refused.
const attempts = `
import errno, socket, struct, sys
def attempt(name, call):
    try:
        print(name, "got", call())
    except socket.gaierror as e:
        print(name, "unknown" if e.errno == socket.EAI_NONAME else e)
    except OSError as e:
        print(name, errno.errorcode[e.errno])
def datagram(s, to, data):
    s.connect(to)
    s.send(data)
    return s.recv(100)
attempt("name", lambda: socket.gethostbyname("elsewhere.test"))
attempt("address", lambda: socket.socket().connect(("203.0.113.9", 443)))
attempt("port", lambda: socket.socket().connect(("tickets.test", 22)))
attempt("udp", lambda: datagram(socket.socket(type=socket.SOCK_DGRAM), ("203.0.113.9", 53), b"query"))
attempt("icmp", lambda: datagram(socket.socket(type=socket.SOCK_RAW, proto=1), ("203.0.113.9", 0), struct.pack("!BBHI", 8, 0, 0xf7ff, 0)))
try:
    socket.socket(socket.AF_INET6).connect(("2001:db8::9", 443))
except OSError as e:
    print("ipv6", "no route" if e.errno in (errno.ENETUNREACH, errno.EADDRNOTAVAIL) else e)
`

// awaitRefusal waits for the node to record one with all of these fields.
func (f *fleet) awaitRefusal(want map[string]any) {
	f.t.Helper()
	f.until(fmt.Sprint("the node has recorded ", want), func() bool {
		for line := range strings.Lines(f.read(filepath.Join(f.dir, "node-1.log"))) {
			var event map[string]any
			found := json.Unmarshal([]byte(line), &event) == nil && event["event"] == "egress_refused"
			for name, value := range want {
				found = found && fmt.Sprint(event[name]) == fmt.Sprint(value)
			}
			if found {
				return true
			}
		}
		return false
	})
}

// TestEgress has one Debian VM, with no proxy settings and no secret, for all its steps.
func TestEgress(t *testing.T) {
	t.Parallel()
	image, _ := pushDebian(t)
	tickets, readerGone := startTickets(t)
	repository, git := startGit(t)
	f := startFleet(t, originHosts...)
	grant := func(f *fleet, tools string) {
		f.ok("apply", "-f", f.write("fleet.yaml", fmt.Sprintf(egressFleet, tickets.destination("tickets"), repository.destination("repo"), image, tools)))
	}
	grant(f, "tickets/*")
	f.start(originSecret, "secret", "put", "demo/token").exits(0)
	id := strings.TrimSpace(f.ok("run", "-d", "--pool", "demo/coder", "--param", "ticket=41", "--traceparent", egressTraceparent, "--", "-c", "import time; time.sleep(3600)"))
	f.await(id, api.SessionRunning)
	read41 := "curl -sS " + tickets.url + "/tickets/41"

	f.run("curl reads the session's own ticket, and no other", func(t *testing.T, f *fleet) {
		got := f.exec(id, "curl -sS -H 'Authorization: Bearer placeholder' -w '%{http_code}\n' "+tickets.url+"/tickets/41 "+tickets.url+"/tickets/42")
		if !strings.HasPrefix(got, "ticket 41\n200\nBulkhead refused this by rule ") || !strings.HasSuffix(got, "\n403\n") || tickets.saw("/tickets/42") {
			t.Errorf("got %q, or the origin saw the second request", got)
		}
		equal(t, "variables", f.exec(id, "env | grep -ci proxy; echo $PIP_CERT $REQUESTS_CA_BUNDLE"), "0\n/the/pools/own /etc/bulkhead/ca-bundle.pem\n")
	})

	f.run("git clones and pushes, once the running session is granted that", func(t *testing.T, f *fleet) {
		f.start("", "session", "exec", id, "--", "getent", "hosts", "git.test").exits(2)
		grant(f, "tickets/*, repo/*")
		f.until("the guest knows the name", func() bool { return f.exec(id, "getent ahostsv4 git.test || true") != "" })
		// With no variable at all, it goes by the system's bundle.
		got := f.exec(id, `set -e; env -i git clone -q `+repository.url+`/acme/app.git; cd app; git log --format=%s
			git -c user.name=a -c user.email=a@git.test commit -q --allow-empty -m "from the guest"; git push -q`)
		equal(t, "what was cloned", got, "from the origin\n")
		equal(t, "what was pushed", git("log", "-1", "--format=%s"), "from the guest")
	})

	f.run("the secret is nowhere in the guest", func(t *testing.T, f *fleet) {
		// The guest is not told what to look for. The image cannot have it, and the rest is what has changed since.
		written := f.ok("session", "exec", id, "--unix-user", "root", "--", "sh", "-c",
			`cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null; find /etc /srv /tmp /run /root /home /usr/local /var/tmp -type f -exec cat {} +`)
		equal(t, "the search finds the clone's settings", strings.Contains(written, repository.url), true)
		equal(t, "it finds the secret", strings.Contains(written, originSecret), false)
		equal(t, "it finds a key", strings.Contains(written, "PRIVATE KEY"), false)
	})

	f.run("all else is refused, and recorded", func(t *testing.T, f *fleet) {
		equal(t, "the attempts", f.ok("session", "exec", id, "--unix-user", "root", "--", "python3", "-IS", "-c", attempts),
			"name unknown\naddress ECONNREFUSED\nport ECONNREFUSED\nudp ECONNREFUSED\nicmp ECONNREFUSED\nipv6 no route\n")
		for _, want := range []map[string]any{
			{"rule": "host", "protocol": "dns", "host": "elsewhere.test", "session": id, "pool": "demo/coder"},
			{"rule": "address", "protocol": "tcp", "address": "203.0.113.9", "port": 443},
			{"rule": "port", "host": "tickets.test", "port": 22},
			{"rule": "protocol", "protocol": "udp", "address": "203.0.113.9", "port": 53},
			{"rule": "protocol", "protocol": "icmp", "address": "203.0.113.9"},
		} {
			f.awaitRefusal(want)
		}
	})

	f.run("a pause cuts an open stream, and HTTPS works at once after it", func(t *testing.T, f *fleet) {
		stream := f.start("", "session", "exec", id, "--", "sh", "-c", "curl -sSN "+tickets.url+"/events >&2 || "+read41)
		stream.awaitSaying("data: first")
		f.stopScope("session", "pause", id)
		f.until("the origin has lost its reader", func() bool { return len(readerGone) == 1 })
		f.stopScope("session", "resume", id)
		equal(t, "the call that follows the cut", stream.exits(0).says("curl: (").stdout.String(), "ticket 41\n")
	})

	f.run("an adopted VM keeps its addresses and its CA, even with a clock that is hours behind", func(t *testing.T, f *fleet) {
		address := strings.Fields(f.exec(id, "getent ahostsv4 tickets.test"))[0]
		f.signal("node-1", syscall.SIGKILL)
		f.awaitDeath("node-1")
		f.restart("node-1")
		f.until("the session has egress again", func() bool {
			c := f.start("", "session", "exec", id, "--", "sh", "-c", read41+" --connect-to ::"+address+":")
			return c.cmd.Wait() == nil && c.stdout.String() == "ticket 41\n"
		})
		equal(t, "behind", f.ok("session", "exec", id, "--unix-user", "root", "--", "sh", "-c", "date -s '-3 hours' >/dev/null && "+read41), "ticket 41\n")
	})

	f.run("the timeline joins all that was seen, and holds no secret", func(t *testing.T, f *fleet) { f.checkTimeline(t, id) })

	f.run("a removed grant cuts its stream, and with no gateway a connection fails", func(t *testing.T, f *fleet) {
		stream := f.start("", "session", "exec", id, "--", "sh", "-c", "curl -sSN "+tickets.url+"/events >&2 || echo cut")
		stream.awaitSaying("data: first")
		grant(f, "repo/*")
		equal(t, "the stream", stream.exits(0).stdout.String(), "cut\n")

		f.kill("gateway-1")
		equal(t, "curl", f.exec(id, "curl -s "+repository.url+" || echo failed"), "failed\n")
		f.awaitRefusal(map[string]any{"rule": "no_gateway", "destination": "repo"})
	})
}

// checkEgress uses plain HTTP, since the TLS of busybox's wget is too old for a gateway.
func (f *fleet) checkEgress(t *testing.T, id string) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprintln(w, "got", r.URL.Path) }))
	defer server.Close()
	url := strings.Replace(server.URL, "127.0.0.1", "tickets.test", 1)
	destination := "destinations: [{name: tickets, tenant: demo, url: '" + url + "', plain_http: true, private_ranges: [127.0.0.1], " +
		"owner: test, purpose: test, tools: [{name: read, method: GET, path: /41}]}]"
	f.ok("apply", "-f", f.write("fleet.yaml", destination+strings.Replace(conformanceFleet, "disk:", "tools: [tickets/read], disk:", 1)))
	f.until("the guest reads its ticket", func() bool { return f.exec(id, "wget -qO- "+url+"/41 || true") == "got /41\n" })
	equal(t, "the guest's CA", f.exec(id, "head -1 $SSL_CERT_FILE"), "-----BEGIN CERTIFICATE-----\n")
	f.start("", "session", "exec", id, "--", "nc", "203.0.113.9", "80").exits(1).says("refused")
	f.awaitRefusal(map[string]any{"rule": "address", "address": "203.0.113.9", "session": id})
}
