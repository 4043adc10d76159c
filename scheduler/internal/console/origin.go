package console

import (
	"net/http"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// sameOriginOnly refuses what a browser says is from another origin. Other clients send neither of the
// headers that say so. It comes before a follower forwards, while the request is as the browser sent it.
func sameOriginOnly(next http.Handler) http.Handler {
	protection, refusals := http.NewCrossOriginProtection(), connect.NewErrorWriter()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Check passes every GET and OPTIONS, but Connect answers reads by GET too.
		if protection.Check(&http.Request{Method: http.MethodPost, URL: r.URL, Host: r.Host, Header: r.Header}) != nil {
			// The browser has hung up if this fails.
			_ = refusals.Write(w, r, transport.Errorf(connect.CodePermissionDenied,
				"a page of another origin may not call this server; use its own console at %s, or call it from a program", prefix))
			return
		}
		next.ServeHTTP(w, r)
	})
}
