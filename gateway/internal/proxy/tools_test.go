package proxy_test

import (
	"context"
	"crypto/rand"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
)

const (
	isolatedEnv = "BULKHEAD_TEST_ISOLATED"
	// gateAddress is what every granted name resolves to for the tools.
	gateAddress = "127.0.0.2"
)

// isolated runs the test again in a process whose network has only loopback, and whose mounts are its own.
// It reports whether this is that process.
func isolated(t *testing.T) bool {
	if os.Getenv(isolatedEnv) != "" {
		check(t, netlink.LinkSetUp(must(netlink.LinkByName("lo"))))
		return true
	}
	testkit.NeedRoot(t)
	cmd := exec.CommandContext(t.Context(), must(os.Executable()), "-test.v", "-test.timeout=9m", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), isolatedEnv+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	output, err := cmd.CombinedOutput()
	t.Logf("%s", output)
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
		t.Errorf("the test did not pass in its namespaces: %v", err)
	}
	return false
}

// gate turns each connection to the server's port at gateAddress into one of s-1's tunnels.
func (r *rig) gate(destination string, server *origin.Server) {
	listener := must(net.Listen("tcp", fmt.Sprintf("%s:%d", gateAddress, server.Port)))
	context.AfterFunc(r.t.Context(), func() { _ = listener.Close() })
	carry := func(guest net.Conn) {
		defer guest.Close()
		far, err := r.dial("s-1", destination, server.URL)
		if err != nil {
			return
		}
		go func() {
			defer far.Close()
			_, _ = io.Copy(far, guest)
		}()
		_, _ = io.Copy(guest, far)
	}
	go func() {
		for guest, err := listener.Accept(); err == nil; guest, err = listener.Accept() {
			go carry(guest)
		}
	}()
}

// A shell runs programs as a guest would: it trusts the session's CA, and has no secret and no proxy.
type shell struct {
	t       *testing.T
	dir, ca string
}

func (s shell) try(name string, args ...string) (string, error) {
	cmd := exec.CommandContext(s.t.Context(), testkit.NeedCommand(s.t, name), args...)
	cmd.Dir = s.dir
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + s.dir, "GIT_CONFIG_NOSYSTEM=1", "GIT_TERMINAL_PROMPT=0", "PIP_CONFIG_FILE=" + os.DevNull}
	for _, variable := range []string{"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS"} {
		cmd.Env = append(cmd.Env, variable+"="+s.ca)
	}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func (s shell) want(part, name string, args ...string) {
	s.t.Helper()
	if output, err := s.try(name, args...); err != nil || !strings.Contains(output, part) {
		s.t.Fatalf("%s %q: %v; want %q in:\n%s", name, args, err, part, output)
	}
}

func (s shell) wantFailure(part, name string, args ...string) {
	s.t.Helper()
	if output, err := s.try(name, args...); err == nil || !strings.Contains(output, part) {
		s.t.Errorf("%s %q: %v; want a failure with %q in:\n%s", name, args, err, part, output)
	}
}

// strictPython asks older versions for what is the default since 3.13.
const strictPython = `
import ssl, sys, urllib.request
context = ssl.create_default_context()
if sys.version_info < (3, 13):
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
assert context.verify_flags & ssl.VERIFY_X509_STRICT
print(urllib.request.urlopen(sys.argv[1], context=context).read().decode())
`

func TestRealToolsNeedNoSecretAndNoProxy(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"curl", "git", "pip3", "python3", "npm", "node"} {
		testkit.NeedCommand(t, name)
	}
	if !isolated(t) {
		return
	}
	r, repository := newRig(t), origin.NewGit(t, "acme/app")
	var destinations []*pb.Destination
	hosts := gateAddress
	serve := func(name, preset, authorization string, handler http.Handler, options ...origin.Option) string {
		server := origin.Start(t, name+".test", origin.Require("Authorization", authorization, handler), options...)
		d := anything(name, server)
		if preset != "" {
			d.Preset, d.Tools, d.Credential = preset, nil, &pb.Credential{Secret: "key"}
		}
		if strings.HasPrefix(preset, "github") {
			d.Repository = "acme/app"
		}
		destinations, hosts = append(destinations, d), hosts+" "+server.Host
		r.gate(name, server)
		return server.URL
	}
	api := serve("api", "", "Bearer "+apiKey, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		flush(w, "data: hello\n\n")
		flush(w, "data: "+request.Header.Get("Authorization")+"\n\n")
	}))
	push := serve("push", "github-push", basic("x-access-token:"+apiKey), repository)
	read := serve("read", "github-read", basic("x-access-token:"+apiKey), repository, origin.HTTP1Only)
	pypi := serve("pypi", "pypi", basic("__token__:"+apiKey), origin.PyPI(t))
	npm := serve("npm", "npm", "Bearer "+apiKey, origin.NPM(t))
	normalised, err := fleet.Normalize(&pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme"}}, Destinations: destinations})
	check(t, err)
	r.grant(normalised.Destinations...)

	dir := t.TempDir()
	ca := filepath.Join(dir, "ca.pem")
	check(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: r.ca.CertificateDER()}), 0o644))
	check(t, os.WriteFile(filepath.Join(dir, "hosts"), []byte(hosts+"\n"), 0o644))
	check(t, syscall.Mount(filepath.Join(dir, "hosts"), "/etc/hosts", "", syscall.MS_BIND, ""))
	run := func(name string, test func(sh shell)) {
		t.Run(name, func(t *testing.T) { test(shell{t, t.TempDir(), ca}) })
	}

	run("curl", func(sh shell) {
		events := "data: hello\n\ndata: Bearer " + stars(apiKey) + "\n\n"
		sh.want(events+"1.1", "curl", "-sSfN", "--http1.1", "-w", "%{http_version}", api+"/events")
		sh.want(events+"2", "curl", "-sSfN", "--compressed", "-H", "Authorization: Bearer placeholder", "-w", "%{http_version}", api+"/events")
		sh.wantFailure("refused this by rule tool", "curl", "-sS", "--fail-with-body", "-X", "DELETE", api+"/events")
	})
	run("strict Python", func(sh shell) { sh.want("data: hello", "python3", "-c", strictPython, api+"/events") })
	run("git", func(sh shell) {
		sh.want("", "git", "clone", read+"/acme/app.git")
		sh.want(origin.Readme, "git", "-C", "app", "show", "HEAD:README")
		// This is more than git sends in one piece.
		noise := make([]byte, 2<<20)
		must(rand.Read(noise))
		check(sh.t, os.WriteFile(filepath.Join(sh.dir, "app", "noise"), noise, 0o644))
		sh.want("", "git", "-C", "app", "add", "noise")
		sh.want("", "git", "-C", "app", "-c", "user.name=Test", "-c", "user.email=test@example.test", "commit", "-m", "Add noise")
		sh.wantFailure("remote: Bulkhead refused this by rule query", "git", "-C", "app", "push")
		sh.want("", "git", "-C", "app", "push", strings.Replace(push, "//", "//placeholder:placeholder@", 1)+"/acme/app.git")
		if log := repository.Run(sh.t, "log", "--format=%s", "main"); log != "Add noise\nBegin\n" {
			sh.t.Errorf("the origin's history is %q", log)
		}
		sh.want("", "git", "clone", push+"/acme/app.git", "again")
		sh.wantFailure("by rule tool", "git", "clone", push+"/acme/other.git")
	})
	run("pip", func(sh shell) {
		sh.want("Successfully installed greeting-1.0", "pip3", "install", "--disable-pip-version-check", "--target", ".", "--index-url", pypi+"/simple/", "greeting")
		sh.want(origin.Greeting, "python3", "-c", "import greeting; print(greeting.text)")
	})
	run("npm", func(sh shell) {
		sh.want("added 1 package", "npm", "install", "--prefix", ".", "--registry", npm, "@acme/greeting")
		sh.want(origin.Greeting, "node", "-p", `require("@acme/greeting")`)
	})
}
