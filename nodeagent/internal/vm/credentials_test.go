package vm

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// servePrivateImage points c.reference at a registry on loopback, and returns a Docker config for it.
func (c *cacheTest) servePrivateImage() []byte {
	open := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "made-up" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		open.ServeHTTP(w, r)
	}))
	c.Cleanup(server.Close)
	built, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH})
	c.check(err)
	digest, err := built.Digest()
	c.check(err)
	c.reference = fmt.Sprintf("%s/acme/agent@%s", server.Listener.Addr(), digest)
	target, err := name.ParseReference(c.reference)
	c.check(err)
	c.check(remote.Write(target, built, remote.WithAuth(&authn.Basic{Username: "robot", Password: "made-up"})))
	return fmt.Appendf(nil, `{"auths": {%q: {"username": "robot", "password": "made-up"}}}`, server.Listener.Addr())
}

func TestTenantCannotPullWithAnothersCredentials(t *testing.T) {
	c := newCacheTest(t)
	login, own, dir := c.servePrivateImage(), t.TempDir(), t.TempDir()
	t.Setenv("DOCKER_CONFIG", own)
	c.check(os.WriteFile(filepath.Join(own, "config.json"), login, 0o600))
	refused := func(tenant, want string) {
		t.Helper()
		if _, err := c.host.Unpack(t.Context(), tenant, c.reference); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("tenant %s got error %v, want one with %q", tenant, err, want)
		}
	}
	c.unpack("anyone", 0)

	c.host.config.RegistryAuthDir = dir
	c.reopen()
	refused("acme", filepath.Join(dir, "acme.json"))
	c.check(os.WriteFile(filepath.Join(dir, "acme.json"), login, 0o600))
	c.unpack("acme", 0)
	// Neither acme's file nor its unpacked image helps another tenant.
	refused("globex", filepath.Join(dir, "globex.json"))
	refused("./acme", "not a tenant's name")

	c.check(os.WriteFile(filepath.Join(dir, "_default.json"), login, 0o600))
	c.unpack("globex", 0)
	c.check(os.WriteFile(filepath.Join(dir, "initech.json"), []byte("{}"), 0o600))
	refused("initech", filepath.Join(dir, "initech.json"))
}
