package image

import (
	"bytes"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

// The first and last bytes matter most: a tar reader never needs the end of a layer.
var damages = map[string]func([]byte) []byte{
	"first byte":  func(b []byte) []byte { return flip(b, 0) },
	"middle byte": func(b []byte) []byte { return flip(b, len(b)/2) },
	"last byte":   func(b []byte) []byte { return flip(b, len(b)-1) },
	"cut short":   func(b []byte) []byte { return b[:len(b)-1] },
	"extended":    func(b []byte) []byte { return append(bytes.Clone(b), '\n') },
}

func flip(b []byte, at int) []byte {
	b = bytes.Clone(b)
	b[at] ^= 1
	return b
}

// tamperTargets returns an index, and the digest of each of its parts.
func tamperTargets(t *testing.T) (v1.ImageIndex, map[string]v1.Hash) {
	t.Helper()
	// Nothing of the lower layer survives, and it must be checked all the same.
	lower, upper := compressedLayer(pack(t, members("a=1"))), plainLayer(pack(t, members("a=2")))
	img := hostImage(lower, upper)
	index := mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: img, Descriptor: v1.Descriptor{Platform: &native}})
	return index, map[string]v1.Hash{
		"index":       must(index.Digest()),
		"manifest":    must(img.Digest()),
		"config":      must(img.ConfigName()),
		"lower layer": must(lower.Digest()),
		"upper layer": must(upper.Digest()),
	}
}

func wantRefused(t *testing.T, pinned string, damaged v1.Hash) {
	t.Helper()
	var out bytes.Buffer
	img, err := Open(t.Context(), pinned)
	if err == nil {
		err = img.Flatten(t.Context(), &out)
	}
	wantError(t, err, damaged.String()+": ")
	if out.Len() > 0 {
		t.Errorf("wrote %d bytes of a damaged image", out.Len())
	}
}

func TestTamperedLayoutIsRefused(t *testing.T) {
	index, parts := tamperTargets(t)
	reference := saveLayout(t, index)
	pinned := must(Pin(t.Context(), reference))
	for part, digest := range parts {
		blob := filepath.Join(strings.TrimPrefix(reference, "oci:"), "blobs", digest.Algorithm, digest.Hex)
		original := must(os.ReadFile(blob))
		for name, damage := range damages {
			t.Run(part+"/"+name, func(t *testing.T) {
				check(t, os.WriteFile(blob, damage(original), 0o600))
				wantRefused(t, pinned, digest)
			})
		}
		check(t, os.WriteFile(blob, original, 0o600))
		flatten(t, openImage(t, pinned))
	}
}

func TestTamperingRegistryIsRefused(t *testing.T) {
	type fault struct {
		digest v1.Hash
		damage func([]byte) []byte
	}
	var current atomic.Pointer[fault]
	repository := startRegistry(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		f := current.Load()
		if f == nil || path.Base(r.URL.Path) != f.digest.String() {
			next.ServeHTTP(w, r)
			return
		}
		honest := httptest.NewRecorder()
		next.ServeHTTP(honest, r)
		maps.Copy(w.Header(), honest.Header())
		w.Header().Del("Content-Length")
		_, _ = w.Write(f.damage(honest.Body.Bytes()))
	})
	index, parts := tamperTargets(t)
	push(t, repository, index)
	pinned := must(Pin(t.Context(), repository))
	flatten(t, openImage(t, pinned))

	for part, digest := range parts {
		for name, damage := range damages {
			t.Run(part+"/"+name, func(t *testing.T) {
				current.Store(&fault{digest, damage})
				wantRefused(t, pinned, digest)
			})
		}
	}
}
