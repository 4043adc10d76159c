package e2e

import (
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
)

const originSecret = "only-the-gateway-knows-7f3a9c"

// originHosts has dev's gateway find the origins on loopback.
var originHosts = []string{"--add-host", "tickets.test=127.0.0.1", "--add-host", "git.test=127.0.0.1"}

// origin is an HTTPS server on loopback that wants the secret.
type origin struct {
	url string
	// ca is a string in JSON, and so in YAML.
	ca []byte

	mu    sync.Mutex
	paths []string
}

func startOrigin(t *testing.T, host string, handler http.Handler) *origin {
	t.Helper()
	ca, err := tunnel.NewCA(host, time.Now())
	check(t, err)
	leaf, err := ca.Leaf(host)
	check(t, err)
	o := &origin{}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		o.mu.Lock()
		o.paths = append(o.paths, r.URL.Path)
		o.mu.Unlock()
		if _, password, _ := r.BasicAuth(); password != originSecret && r.Header.Get("Authorization") != "Bearer "+originSecret {
			http.Error(w, "no credential", http.StatusUnauthorized)
			return
		}
		handler.ServeHTTP(w, r)
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*leaf}}
	server.StartTLS()
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	o.url = fmt.Sprintf("https://%s:%d", host, server.Listener.Addr().(*net.TCPAddr).Port)
	o.ca, err = json.Marshal(string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.CertificateDER()})))
	check(t, err)
	return o
}

func (o *origin) saw(path string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Contains(o.paths, path)
}

// destination is the start of an entry in a fleet file, up to its credential and tools.
func (o *origin) destination(name string) string {
	return fmt.Sprintf("name: %s, tenant: demo, url: %q, ca: %s, owner: test, purpose: test, private_ranges: [127.0.0.1]", name, o.url, o.ca)
}

// startTickets also serves a stream that never ends. The channel has a value whenever a reader of it has gone.
func startTickets(t *testing.T) (*origin, <-chan struct{}) {
	mux, gone := http.NewServeMux(), make(chan struct{}, 8)
	mux.HandleFunc("/tickets/{id}", func(w http.ResponseWriter, r *http.Request) { fmt.Fprintln(w, "ticket", r.PathValue("id")) })
	mux.HandleFunc("/events", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "data: first\n\n")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
		gone <- struct{}{}
	})
	return startOrigin(t, "tickets.test", mux), gone
}

// startGit serves acme/app.git, which has one commit, and returns a way to run git on it.
func startGit(t *testing.T) (*origin, func(args ...string) string) {
	binary, root := testkit.NeedCommand(t, "git"), t.TempDir()
	git := func(args ...string) string {
		t.Helper()
		output, err := exec.Command(binary, slices.Concat([]string{"--git-dir", root + "/acme/app.git", "-c", "user.name=t", "-c", "user.email=t@git.test"}, args)...).Output()
		check(t, err)
		return strings.TrimSpace(string(output))
	}
	check(t, os.Mkdir(root+"/acme", 0o755))
	git("init", "--bare", "--initial-branch", "main")
	git("update-ref", "refs/heads/main", git("commit-tree", "-m", "from the origin", git("mktree")))
	return startOrigin(t, "git.test", &cgi.Handler{
		Path: binary, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=agent"},
	}), git
}
