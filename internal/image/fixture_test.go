package image

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

var native = v1.Platform{OS: "linux", Architecture: runtime.GOARCH}

// must is for steps that build a fixture, and fail only if the test itself is broken.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

type member struct {
	tar.Header
	content string
}

// members reads words like "dir/", "file=content", "symlink->target" and "hardlink=>target".
func members(words string) []member {
	var all []member
	for word := range strings.FieldsSeq(words) {
		m := member{Header: tar.Header{Mode: 0o755}}
		var found bool
		if m.Name, m.Linkname, found = strings.Cut(word, "->"); found {
			m.Typeflag = tar.TypeSymlink
		} else if m.Name, m.Linkname, found = strings.Cut(word, "=>"); found {
			m.Typeflag = tar.TypeLink
		} else if strings.HasSuffix(word, "/") {
			m.Typeflag = tar.TypeDir
		} else {
			m.Typeflag = tar.TypeReg
			m.Name, m.content, _ = strings.Cut(word, "=")
		}
		all = append(all, m)
	}
	return all
}

// words is the reverse of members.
func words(all []member) string {
	var out []string
	for _, m := range all {
		infix := map[byte]string{tar.TypeSymlink: "->", tar.TypeLink: "=>", tar.TypeReg: "="}[m.Typeflag]
		out = append(out, m.Name+infix+m.Linkname+m.content)
	}
	return strings.Join(out, " ")
}

func pack(t *testing.T, all []member) []byte {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, m := range all {
		m.Size = int64(len(m.content))
		check(t, w.WriteHeader(&m.Header))
		must(io.WriteString(w, m.content))
	}
	check(t, w.Close())
	return archive.Bytes()
}

func unpack(t *testing.T, archive []byte) []member {
	t.Helper()
	var all []member
	for r := tar.NewReader(bytes.NewReader(archive)); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return all
		}
		check(t, err)
		all = append(all, member{*header, string(must(io.ReadAll(r)))})
	}
}

func plainLayer(archive []byte) v1.Layer { return static.NewLayer(archive, types.OCIUncompressedLayer) }

func compressedLayer(archive []byte, options ...tarball.LayerOption) v1.Layer {
	return must(tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil }, options...))
}

func baseImage(platform v1.Platform, config v1.Config) v1.Image {
	return must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: platform.OS, Architecture: platform.Architecture, Config: config}))
}

func hostImage(layers ...v1.Layer) v1.Image {
	return must(mutate.AppendLayers(baseImage(native, v1.Config{}), layers...))
}

// imageOf takes each layer as words.
func imageOf(t *testing.T, layers ...string) v1.Image {
	t.Helper()
	var built []v1.Layer
	for _, layer := range layers {
		built = append(built, plainLayer(pack(t, members(layer))))
	}
	return hostImage(built...)
}

// indexOf has an image for each platform, whose command is that platform's name.
func indexOf(platforms ...v1.Platform) v1.ImageIndex {
	var index v1.ImageIndex = empty.Index
	for _, platform := range platforms {
		img := baseImage(platform, v1.Config{Cmd: []string{platform.String()}})
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: img, Descriptor: v1.Descriptor{Platform: &platform}})
	}
	return index
}

// saveLayout returns the unpinned reference of a new layout that holds an image or an index.
func saveLayout(t *testing.T, content mutate.Appendable) string {
	t.Helper()
	return "oci:" + string(must(layout.Write(t.TempDir(), mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: content}))))
}

// startRegistry returns the name of a repository on loopback. A non-nil front sees every request first.
func startRegistry(t *testing.T, front func(w http.ResponseWriter, r *http.Request, next http.Handler)) string {
	t.Helper()
	// Keep the developer's own credentials out of the test.
	for _, variable := range []string{"HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"} {
		t.Setenv(variable, t.TempDir())
	}
	t.Setenv("REGISTRY_AUTH_FILE", "")

	next := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if front == nil {
			next.ServeHTTP(w, r)
		} else {
			front(w, r, next)
		}
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String() + "/acme/agent"
}

func push(t *testing.T, reference string, content remote.Taggable, options ...remote.Option) {
	t.Helper()
	check(t, remote.Push(must(name.ParseReference(reference)), content, options...))
}

func pinAndOpen(t *testing.T, reference string) (*Image, error) {
	t.Helper()
	pinned, err := Pin(t.Context(), reference)
	check(t, err)
	return Open(t.Context(), pinned)
}

func openImage(t *testing.T, reference string) *Image {
	t.Helper()
	img, err := pinAndOpen(t, reference)
	check(t, err)
	return img
}

func flatten(t *testing.T, img *Image) []byte {
	t.Helper()
	var archive bytes.Buffer
	check(t, img.Flatten(t.Context(), &archive))
	return archive.Bytes()
}
