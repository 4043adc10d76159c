package image

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-containerregistry/pkg/authn"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

func TestArgv(t *testing.T) {
	full := Config{Entrypoint: []string{"init", "--"}, Cmd: []string{"serve"}}
	for _, c := range []struct {
		name                      string
		config                    Config
		entrypoint, command, want []string
	}{
		{"no override", full, nil, nil, []string{"init", "--", "serve"}},
		{"a command follows the entrypoint", full, nil, []string{"ls", ""}, []string{"init", "--", "ls", ""}},
		{"an entrypoint drops the command", full, []string{"sh"}, nil, []string{"sh"}},
		{"both", full, []string{"sh"}, []string{"x"}, []string{"sh", "x"}},
		{"entrypoint cleared", full, []string{""}, []string{"ls"}, []string{"ls"}},
		{"entrypoint cleared by the image", Config{Entrypoint: []string{""}, Cmd: []string{"ls"}}, nil, nil, []string{"ls"}},
		{"entrypoint cleared and no command", full, []string{""}, nil, nil},
		{"nothing at all", Config{}, nil, nil, nil},
		{"an empty program", Config{}, nil, []string{"", "x"}, nil},
	} {
		got, err := c.config.Argv(c.entrypoint, c.command)
		if !slices.Equal(got, c.want) || (err != nil) != (c.want == nil) {
			t.Errorf("%s: got %q, %v; want %q", c.name, got, err, c.want)
		}
	}
}

func TestPinnedImageOutlivesItsTag(t *testing.T) {
	repository := startRegistry(t, nil)
	config := v1.Config{Entrypoint: []string{"python"}, Cmd: []string{"a.py"}, Env: []string{"A=1"}, User: "app:staff", WorkingDir: "/app"}
	first := must(mutate.Config(imageOf(t, "version=1"), config))
	push(t, repository+":v1", first)

	pinned, err := Pin(t.Context(), repository+":v1")
	check(t, err)
	if want := fmt.Sprintf("%s:v1@%s", repository, must(first.Digest())); pinned != want {
		t.Fatalf("got %s, want %s", pinned, want)
	}
	push(t, repository+":v1", imageOf(t, "version=2"))

	img := openImage(t, pinned)
	want := Config{Entrypoint: config.Entrypoint, Cmd: config.Cmd, Env: config.Env, User: config.User, Workdir: config.WorkingDir}
	if diff := cmp.Diff(want, img.Config); diff != "" {
		t.Error(diff)
	}
	if got := words(unpack(t, flatten(t, img))); got != "version=1" {
		t.Errorf("got %q", got)
	}
}

func TestFetchedCountsTheLayers(t *testing.T) {
	reference := startRegistry(t, nil) + ":v1"
	push(t, reference, imageOf(t, "a=1", "b=2"))
	img := must(pinAndOpen(t, reference))
	before, total := img.Fetched()
	flatten(t, img)
	if after, _ := img.Fetched(); before != 0 || total == 0 || after != total {
		t.Errorf("of %d bytes, %d were fetched before and %d after", total, before, after)
	}
}

func TestPinnedAndUnpinnedReferencesNeedNoRegistry(t *testing.T) {
	repository := startRegistry(t, func(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
		t.Errorf("the registry was asked for %s", r.URL)
	})
	t.Setenv(busyboxVariable, "/missing")
	digest := "@sha256:" + strings.Repeat("0", 64)
	for _, reference := range []string{repository + ":v1" + digest, "oci:/missing" + digest, "builtin:busybox"} {
		if got, err := Pin(t.Context(), reference); got != reference {
			t.Errorf("got %q, %v; want %q", got, err, reference)
		}
	}
	_, err := Open(t.Context(), repository+":v1")
	wantError(t, err, "not pinned")
}

func TestIndexIsPinnedAndTheHostsImageOpened(t *testing.T) {
	demanding := v1.Platform{OS: "linux", Architecture: native.Architecture, Variant: "v9"}
	index := indexOf(v1.Platform{OS: "windows", Architecture: native.Architecture}, v1.Platform{OS: "linux", Architecture: "mips"}, demanding, native)
	repository := startRegistry(t, nil)
	push(t, repository, index)
	nested := mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: index})

	for reference, root := range map[string]v1.ImageIndex{repository: index, saveLayout(t, index): index, saveLayout(t, nested): nested} {
		pinned, err := Pin(t.Context(), reference)
		if want := fmt.Sprintf("%s@%s", reference, must(root.Digest())); pinned != want {
			t.Fatalf("got %q, %v; want %s", pinned, err, want)
		}
		img := openImage(t, pinned)
		if img.Config.Cmd[0] != native.String() || img.Digest != must(index.IndexManifest()).Manifests[3].Digest.String() {
			t.Errorf("%s: opened %s, which is for %s", reference, img.Digest, img.Config.Cmd[0])
		}
	}
}

func TestOpenRefuses(t *testing.T) {
	mips := v1.Platform{OS: "linux", Architecture: "mips"}
	mislabelled := mutate.IndexAddendum{Add: baseImage(mips, v1.Config{}), Descriptor: v1.Descriptor{Platform: &native}}
	withURL := mutate.Addendum{Layer: plainLayer(nil), URLs: []string{"https://layers.example.test/a"}}
	var deep mutate.Appendable = hostImage()
	for range maxManifests {
		deep = mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: deep})
	}
	wrongPlatform := `["linux/mips"]; this host needs a build for ` + native.String()

	for name, c := range map[string]struct {
		content mutate.Appendable
		want    string
	}{
		"another platform":      {baseImage(mips, v1.Config{}), wrongPlatform},
		"an index without ours": {indexOf(mips, v1.Platform{OS: "unknown", Architecture: "unknown"}), wrongPlatform},
		"a mislabelled image":   {mutate.AppendManifests(empty.Index, mislabelled), wrongPlatform},
		"endless indexes":       {deep, "first 32 manifests"},
		"an artifact":           {mutate.ConfigMediaType(hostImage(), "application/vnd.example.chart"), "not a container image"},
		"a layer with a URL":    {must(mutate.Append(hostImage(), withURL)), "follows no URL"},
		"a foreign layer":       {hostImage(static.NewLayer(nil, types.DockerForeignLayer)), "follows no URL"},
		"an encrypted layer":    {hostImage(static.NewLayer(nil, types.OCILayer+"+encrypted")), "unsupported type"},
		"too many layers":       {hostImage(slices.Repeat([]v1.Layer{plainLayer(nil)}, maxLayers+1)...), "limit is 256"},
		"a huge config":         {baseImage(native, v1.Config{User: strings.Repeat("x", maxDocumentBytes)}), "larger than"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := pinAndOpen(t, saveLayout(t, c.content))
			wantError(t, err, c.want)
		})
	}
}

func TestOpenRefusesMalformedManifests(t *testing.T) {
	config := must(hostImage().RawConfigFile())
	for document, want := range map[string]string{
		`{"schemaVersion": 1}`: "schema version 1",
		`{"schemaVersion": 2}`: "either an index or an image",
		`{"schemaVersion": 2, "config": CONFIG, "manifests": [{}]}`:                                   "either an index or an image",
		`{"schemaVersion": 2, "manifests": [{}]}`:                                                     "unsupported hash",
		`{"schemaVersion": 2, "manifests": [{"digest": "sha256:../../index.json"}]}`:                  "non-hex",
		`{"schemaVersion": 2, "config": CONFIG, "layers": [{"mediaType": LAYER, "size": -1}]}`:        "add up to at most",
		`{"schemaVersion": 2, "config": CONFIG, "layers": [{"mediaType": LAYER, "size": 1TERABYTE}]}`: "add up to at most",
	} {
		source := &memoryStore{blobs: map[v1.Hash][]byte{}}
		document = strings.NewReplacer(
			"CONFIG", fmt.Sprintf(`{"mediaType": %q, "digest": %q}`, types.OCIConfigJSON, source.add("", config).Digest),
			"LAYER", fmt.Sprintf("%q", types.OCILayer),
			"1TERABYTE", "1000000000000",
		).Replace(document)
		_, err := findHostImage(t.Context(), source, source.add("", []byte(document)).Digest)
		wantError(t, err, want)
	}
}

func TestLayoutTags(t *testing.T) {
	dir := must(layout.Write(t.TempDir(), empty.Index))
	reference := "oci:" + string(dir)
	_, err := Pin(t.Context(), reference)
	wantError(t, err, "holds no image")

	for tag, content := range map[string]string{"v1": "is=v1", "registry.example.test:5000/agent:v2": "is=v2"} {
		check(t, dir.AppendImage(imageOf(t, content), layout.WithAnnotations(map[string]string{tagAnnotation: tag})))
	}
	untagged := imageOf(t, "is=untagged")
	check(t, dir.AppendImage(untagged))
	byDigest := "@" + must(untagged.Digest()).String()

	for suffix, want := range map[string]string{":v1": "is=v1", ":v2": "is=v2", byDigest: "is=untagged"} {
		if got := words(unpack(t, flatten(t, openImage(t, reference+suffix)))); got != want {
			t.Errorf("%s: got %q", suffix, got)
		}
	}
	_, err = Pin(t.Context(), reference)
	wantError(t, err, "several images", ":v1@", ":v2@", byDigest)
	_, err = Pin(t.Context(), reference+":v3")
	wantError(t, err, `no tag "v3"`, ":v1@")
}

func TestPinRefusesWhatIsNotALayout(t *testing.T) {
	dir := t.TempDir()
	_, err := Pin(t.Context(), "oci:"+dir)
	wantError(t, err, "not the directory of an OCI image layout")

	check(t, syscall.Mkfifo(filepath.Join(dir, "index.json"), 0o600))
	_, err = Pin(t.Context(), "oci:"+dir)
	wantError(t, err, "not a regular file")
}

func TestPrivateRegistryGetsDockerCredentials(t *testing.T) {
	repository := startRegistry(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if user, password, _ := r.BasicAuth(); user != "robot" || password != "made-up" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
	push(t, repository, imageOf(t, "a=1"), remote.WithAuth(&authn.Basic{Username: "robot", Password: "made-up"}))
	address, _, _ := strings.Cut(repository, "/")

	_, err := Pin(t.Context(), repository)
	wantError(t, err, "docker login "+address)

	config := fmt.Appendf(nil, `{"auths": {%q: {"username": "robot", "password": "made-up"}}}`, address)
	check(t, os.WriteFile(filepath.Join(os.Getenv("DOCKER_CONFIG"), "config.json"), config, 0o600))
	if got := words(unpack(t, flatten(t, openImage(t, repository)))); got != "a=1" {
		t.Errorf("got %q", got)
	}
}

func TestStalledDownloadEnds(t *testing.T) {
	var stall atomic.Bool
	repository := startRegistry(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if !stall.Load() {
			next.ServeHTTP(w, r)
			return
		}
		fmt.Fprint(w, "the start of a layer")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})
	push(t, repository, imageOf(t, "a=1"))
	img := openImage(t, repository)

	stall.Store(true)
	img.store.(*registryStore).stallTimeout = 50 * time.Millisecond
	wantError(t, img.Flatten(t.Context(), io.Discard), errStalled.Error())
}
