package origin

import (
	"bytes"
	"io"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// Readme is the one file, README, that a [Git] repository starts with on its branch main.
const Readme = "Served by git http-backend.\n"

// Git serves one repository with the real git http-backend, and takes pushes.
type Git struct {
	program, root, bare string
}

// NewGit makes the repository OWNER/NAME, which is served at /OWNER/NAME.git.
func NewGit(t testing.TB, repository string) *Git {
	t.Helper()
	g := &Git{program: testkit.NeedCommand(t, "git"), root: t.TempDir()}
	g.bare = filepath.Join(g.root, repository+".git")
	work := t.TempDir()
	check(t, os.MkdirAll(g.bare, 0o755))
	check(t, os.WriteFile(filepath.Join(work, "README"), []byte(Readme), 0o644))
	g.Run(t, "init", "--bare", "--initial-branch=main")
	g.Run(t, "config", "http.receivepack", "true")
	g.Run(t, "--work-tree="+work, "add", "README")
	g.Run(t, "--work-tree="+work, "-c", "user.name=Test", "-c", "user.email=test@example.test", "commit", "--message=Begin")
	return g
}

// Run runs git in the server's own copy, and returns what it printed.
func (g *Git) Run(t testing.TB, args ...string) string {
	t.Helper()
	cmd := exec.Command(g.program, args...)
	cmd.Env = []string{"GIT_DIR=" + g.bare, "GIT_CONFIG_NOSYSTEM=1"}
	cmd.Dir = g.bare
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("git %s: %v\n%s", strings.Join(args, " "), err, output)
	}
	return string(output)
}

func (g *Git) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// CGI needs the length of a body, which git does not give for a large push.
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	backend := cgi.Handler{
		Path: g.program, Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + g.root, "GIT_HTTP_EXPORT_ALL=1", "GIT_CONFIG_NOSYSTEM=1"},
	}
	backend.ServeHTTP(w, r)
}
