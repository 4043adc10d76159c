// Package console is what the API's listener offers to browsers: the operator's console, and a refusal
// for pages of any other origin.
//
// The console is the static files under web, which call the public JSON API like any other client.
// It has no state here, and so is served with or without a leader.
package console

import (
	"embed"
	"net/http"
	"path"
	"strings"
)

const prefix = "/console/"

// policy lets the page load this server's files and call this server, and nothing else. It allows no
// Trusted Types policy, so no script can turn a string into markup.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

//go:embed web
var files embed.FS

// contentTypes are not left to package mime, whose answers depend on the host.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8",
	".css":  "text/css; charset=utf-8",
	".js":   "text/javascript; charset=utf-8",
	".svg":  "image/svg+xml",
}

// Before returns a handler that serves the console, and passes all else on to api. What a page of another
// origin has sent is refused instead, unless it asks for one of the public documents, which are by path.
func Before(api http.Handler, documents map[string]http.Handler) http.Handler {
	guarded := sameOriginOnly(api)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch at := r.URL.Path; {
		case at == "/" || at+"/" == prefix:
			http.Redirect(w, r, prefix, http.StatusFound)
		case strings.HasPrefix(at, prefix):
			// A link from elsewhere, such as an alert, may lead here.
			serveFile(w, r, strings.TrimPrefix(at, prefix))
		case documents[at] != nil:
			api.ServeHTTP(w, r)
		default:
			guarded.ServeHTTP(w, r)
		}
	})
}

func serveFile(w http.ResponseWriter, r *http.Request, name string) {
	header := w.Header()
	header.Set("Content-Security-Policy", policy)
	header.Set("Cross-Origin-Opener-Policy", "same-origin")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("X-Content-Type-Options", "nosniff")
	// The files are small, and must be those of the release that answers their calls.
	header.Set("Cache-Control", "no-store")

	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		header.Set("Allow", "GET, HEAD")
		http.Error(w, "use GET", http.StatusMethodNotAllowed)
		return
	}
	if name == "" {
		name = "index.html"
	}
	content, err := files.ReadFile("web/" + name)
	if err != nil {
		http.Error(w, "the console has no such file; it is at "+prefix, http.StatusNotFound)
		return
	}
	header.Set("Content-Type", contentTypes[path.Ext(name)])
	_, _ = w.Write(content) // The browser has hung up if this fails.
}
