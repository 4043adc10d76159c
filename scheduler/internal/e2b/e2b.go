// Package e2b answers the E2B SDKs, by calling the fleet's own API with the caller's key.
//
// A sandbox is a session, a template is a pool, and an API key is a harness token. The package keeps
// no state and has no rights of its own, so roles, limits, holds and the audit trail apply as they do
// to any client, and any server can answer. What it cannot honour it refuses, unknown fields included.
package e2b

import (
	"net/http"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
)

// The two services that E2B runs inside a sandbox. They speak the Connect protocol, and the rest is plain HTTP.
const (
	processService    = "/process.Process/"
	filesystemService = "/filesystem.Filesystem/"
)

type endpoint struct {
	// fleet has no token of its own. Each call takes one from its context.
	fleet *api.Client
	ring  *keyring.Keyring
	// roomPatience is how long a new sandbox waits for a node. The SDKs give up, and learn no reason, after a minute.
	roomPatience time.Duration
}

// Handler serves both of the SDKs' URLs: the API's and the sandboxes'. The client must have no token
// and no certificate, and the keyring must be the one that all servers share.
func Handler(fleet *api.Client, ring *keyring.Keyring) http.Handler {
	return (&endpoint{fleet: fleet, ring: ring, roomPatience: 30 * time.Second}).handler()
}

func (e *endpoint) handler() http.Handler {
	mux := http.NewServeMux()
	// SDKs before 2.51 create and connect without the prefix.
	for _, version := range []string{"", "/v2"} {
		mux.Handle("POST "+version+"/sandboxes", e.withKey(e.create))
		mux.Handle("POST "+version+"/sandboxes/{id}/connect", e.withKey(e.connect))
	}
	mux.Handle("GET /v2/sandboxes", e.withKey(e.list, listParameters...))
	mux.Handle("GET /sandboxes/{id}", e.withKey(e.get))
	mux.Handle("DELETE /sandboxes/{id}", e.withKey(e.kill))
	mux.Handle("POST /sandboxes/{id}/timeout", e.withKey(e.setTimeout))
	mux.Handle("POST /sandboxes/{id}/pause", e.withKey(e.pause))

	mux.Handle("GET /health", e.withAccess(e.health))
	mux.Handle("GET /files", e.withAccess(e.readFile, fileParameters...))
	mux.Handle("POST /files", e.withAccess(e.writeFiles, fileParameters...))

	mountServerStream(e, mux, processService+"Start", e.startCommand)
	mountServerStream(e, mux, processService+"Connect", e.connectToCommand)
	mountClientStream(e, mux, processService+"StreamInput", e.streamInput)
	mountUnary(e, mux, processService+"List", e.listCommands)
	mountUnary(e, mux, processService+"SendInput", e.sendInput)
	mountUnary(e, mux, processService+"CloseStdin", e.closeStdin)
	mountUnary(e, mux, processService+"SendSignal", e.sendSignal)
	mountUnary(e, mux, processService+"Update", e.resize)

	mountUnary(e, mux, filesystemService+"Stat", e.stat)
	mountUnary(e, mux, filesystemService+"ListDir", e.listDir)
	mountUnary(e, mux, filesystemService+"MakeDir", e.makeDir)
	mountUnary(e, mux, filesystemService+"Move", e.move)
	mountUnary(e, mux, filesystemService+"Remove", e.remove)

	mux.Handle(filesystemService+"WatchDir", unsupported(noWatching))
	mux.Handle(filesystemService+"CreateWatcher", unsupported(noWatching))
	mux.Handle("/sandboxes/{id}/network", unsupported(networkIsThePools))
	mux.Handle("/sandboxes/{id}/metrics", unsupported("`bulkhead usage` shows what sessions use"))
	for _, path := range []string{"/sandboxes/{id}/fork", "/sandboxes/{id}/snapshots", "/snapshots"} {
		mux.Handle(path, unsupported("a session is one VM, used once, and is never copied"))
	}
	for _, path := range []string{"/templates", "/templates/", "/v2/templates", "/v2/templates/", "/v3/templates"} {
		mux.Handle(path, unsupported("a template is a pool, which `bulkhead apply` makes from an image"))
	}
	mux.Handle("/", unsupported("docs/e2b.md lists what is supported"))
	return withoutStalls(withoutBrowsers(mux))
}

const (
	noWatching        = "to see changes in a directory, list it again"
	networkIsThePools = "a sandbox reaches what its pool is granted in the fleet file, and nothing else"
)

func unsupported(instead string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fail(w, r, transport.Errorf(connect.CodeUnimplemented, "Bulkhead does not support %.16s %.128s: %s", r.Method, r.URL.Path, instead))
	})
}

// withoutBrowsers refuses every request that a web page has made. No page is served from here, so
// none has this origin; nor is anything that a guest has written ever shown as a page.
func withoutBrowsers(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		if r.Header.Get("Origin") != "" || r.Header.Get("Sec-Fetch-Site") != "" {
			fail(w, r, transport.Errorf(connect.CodePermissionDenied, "this endpoint takes no requests from browsers; call it from a server, where the key is safe"))
			return
		}
		next.ServeHTTP(w, r)
	})
}
