package origin

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"net/http"
	"testing"
	"testing/fstest"
	"time"
)

// Greeting is the value that each of the made-up packages exports.
const Greeting = "hello from the origin"

// PyPI is an index with one wheel, greeting 1.0, whose module has the variable text.
func PyPI(t testing.TB) http.Handler {
	t.Helper()
	const path = "/packages/ab/cd/greeting-1.0-py3-none-any.whl"
	var wheel bytes.Buffer
	archive := zip.NewWriter(&wheel)
	check(t, archive.AddFS(files(map[string]string{
		"greeting.py":                     fmt.Sprintf("text = %q\n", Greeting),
		"greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
		"greeting-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"greeting-1.0.dist-info/RECORD":   "",
	})))
	check(t, archive.Close())

	mux := http.NewServeMux()
	mux.HandleFunc("GET /simple/greeting/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprintf(w, `<!DOCTYPE html><a href="%s#sha256=%x">greeting-1.0-py3-none-any.whl</a>`, path, sha256.Sum256(wheel.Bytes()))
	})
	mux.Handle("GET "+path, file(wheel.Bytes()))
	return mux
}

// NPM is a registry with one package, @acme/greeting 1.0.0, which exports a string.
func NPM(t testing.TB) http.Handler {
	t.Helper()
	const path = "/@acme/greeting/-/greeting-1.0.0.tgz"
	var tarball bytes.Buffer
	compressor := gzip.NewWriter(&tarball)
	archive := tar.NewWriter(compressor)
	check(t, archive.AddFS(files(map[string]string{
		"package/package.json": `{"name": "@acme/greeting", "version": "1.0.0"}`,
		"package/index.js":     fmt.Sprintf("module.exports = %q\n", Greeting),
	})))
	check(t, archive.Close())
	check(t, compressor.Close())
	sum := sha512.Sum512(tarball.Bytes())

	mux := http.NewServeMux()
	mux.HandleFunc("GET /@acme%2fgreeting", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"name": "@acme/greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
			{"name": "@acme/greeting", "version": "1.0.0", "dist": {"tarball": %q, "integrity": "sha512-%s"}}}}`,
			"https://"+r.Host+path, base64.StdEncoding.EncodeToString(sum[:]))
	})
	mux.Handle("GET "+path, file(tarball.Bytes()))
	return mux
}

func files(contents map[string]string) fstest.MapFS {
	tree := fstest.MapFS{}
	for name, content := range contents {
		tree[name] = &fstest.MapFile{Data: []byte(content), Mode: 0o644, ModTime: time.Now()}
	}
	return tree
}

func file(content []byte) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
	})
}
