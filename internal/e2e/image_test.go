package e2e

import (
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const report = `
import os, sys, time
with open("report.txt", "w") as out:
    print(sum(range(101)), os.getuid(), os.getcwd(), os.environ["FROM_IMAGE"], os.environ["FROM_POOL"], sys.flags.isolated, file=out)
print("written", flush=True)
time.sleep(3600)
`

func pushDebian(t *testing.T, more ...v1.Layer) (reference string, digest v1.Hash) {
	t.Helper()
	root, err := os.ReadFile(testkit.RepoPath(t, ".cache", "debian-tools.tar"))
	if err != nil {
		testkit.Missing(t, "the Debian image; `make test` makes it")
	}
	image, err := mutate.AppendLayers(mutate.MediaType(empty.Image, types.OCIManifestSchema1), static.NewLayer(root, types.OCIUncompressedLayer))
	check(t, err)
	image, err = mutate.AppendLayers(image, more...)
	check(t, err)
	config, err := image.ConfigFile()
	check(t, err)
	config.OS, config.Architecture = "linux", "amd64"
	config.Config = v1.Config{
		Entrypoint: []string{"python3", "-I"}, Cmd: []string{"/job/report.py"},
		Env: []string{"FROM_IMAGE=image", "FROM_POOL=overridden"}, User: "nobody", WorkingDir: "/srv/job",
	}
	image, err = mutate.ConfigFile(image, config)
	check(t, err)

	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	reference = strings.TrimPrefix(server.URL, "http://") + "/debian:python"
	tag, err := name.NewTag(reference)
	check(t, err)
	check(t, remote.Write(tag, image))
	digest, err = image.Digest()
	check(t, err)
	return reference, digest
}

func TestDebianImageRunsPython(t *testing.T) {
	t.Parallel()
	reference, digest := pushDebian(t)
	f := startFleet(t)
	pool := func(name, image string) {
		f.ok("apply", "-f", f.write("pool.yaml", "tenants: [{name: demo}]\npools: [{name: "+name+", tenant: demo, sensitivity: internal, env: {FROM_POOL: pool}, image: '"+image+"'}]"))
	}
	pool("python", reference)

	id := strings.TrimSpace(f.ok("run", "-d", "--pool", "demo/python", "--file", f.write("report.py", report)+":/job/report.py"))
	equal(t, "image", f.await(id, api.SessionRunning).GetImage(), reference+"@"+digest.String())
	f.until("the script has written its file", func() bool { return f.ok("session", "logs", id) == "written\n" })
	out := filepath.Join(t.TempDir(), "report.txt")
	f.ok("session", "cp", id+":report.txt", out)
	equal(t, "the file", f.read(out), "5050 65534 /srv/job image pool 1\n")
	equal(t, "release", strings.HasPrefix(f.exec(id, "cat /etc/debian_version"), "12."), true)

	pool("missing", reference+"@sha256:"+strings.Repeat("0", 64))
	f.refused("sha256:0000", "run", "--pool", "demo/missing")
}
