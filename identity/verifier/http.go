package verifier

import (
	"bufio"
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/identity"
)

type idKey struct{}

// FromContext returns the session that Middleware let in.
func FromContext(ctx context.Context) (identity.ID, bool) {
	id, ok := ctx.Value(idKey{}).(identity.ID)
	return id, ok
}

// Middleware lets in the requests of accepted sessions, by the connection's X.509-SVID or else by a
// JWT-SVID as the bearer token. It answers 401 to anyone else, 403 to a session that is not accepted,
// and 503 while it is out of touch with the fleet.
//
// A revocation ends the request's context and fails its reads and writes, on a hijacked connection too.
func (v *Verifier) Middleware(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		id, err := v.identify(r)
		if err != nil {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, err.Error(), http.StatusUnauthorized)
			return
		}
		ctx, cancel := context.WithCancelCause(context.WithValue(r.Context(), idKey{}, id))
		defer cancel(nil)
		controller := http.NewResponseController(w)
		release, err := v.admit(ctx, id.Session(), func() {
			// A writer without deadlines leaves only the context.
			_ = controller.SetReadDeadline(time.Unix(1, 0))
			_ = controller.SetWriteDeadline(time.Unix(1, 0))
			cancel(errRevoked)
		})
		switch {
		case errors.Is(err, errStale):
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		case err != nil:
			http.Error(w, err.Error(), http.StatusForbidden)
		default:
			defer release()
			next.ServeHTTP(hijackable{w, v, id}, r.WithContext(ctx))
		}
	})
}

func (v *Verifier) identify(r *http.Request) (identity.ID, error) {
	bundle, origin := v.trust()
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		v.mu.Lock()
		known := v.peers[string(r.TLS.PeerCertificates[0].Raw)]
		v.mu.Unlock()
		if known != nil {
			return known.id, nil
		}
		return identity.VerifyX509(r.TLS.PeerCertificates, bundle, v.tenant, v.name)
	}
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return identity.VerifyJWT(strings.TrimSpace(token), bundle, v.tenant, origin)
	}
	return identity.ID{}, errors.New("an X.509-SVID is required, or a JWT-SVID as the bearer token")
}

// hijackable keeps hold of a connection that outlives its handler, as a WebSocket's may.
type hijackable struct {
	http.ResponseWriter
	verifier *Verifier
	id       identity.ID
}

func (h hijackable) Unwrap() http.ResponseWriter { return h.ResponseWriter }

// Flush cannot report a failure; the next write does.
func (h hijackable) Flush() { _ = http.NewResponseController(h.ResponseWriter).Flush() }

func (h hijackable) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	taken, buffered, err := http.NewResponseController(h.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	// Closing TLS can wait for the peer.
	release, err := h.verifier.admit(context.Background(), h.id.Session(), func() { go taken.Close() }) //nolint:errcheck // It is being cut off.
	if err != nil {
		return nil, nil, errors.Join(err, taken.Close())
	}
	return &conn{Conn: taken, release: release}, buffered, nil
}
