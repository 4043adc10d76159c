package e2b

import (
	"cmp"
	"context"
	"encoding/base64"
	"net/http"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	// accessVersion begins every access token.
	accessVersion = "bha1"
	// servicePort is where the SDKs expect the services inside a sandbox.
	servicePort = "49983"
)

// harness is a caller who has shown an API key.
type harness struct {
	*pb.Token
	key string
}

// withKey serves a call on sandboxes. It admits only a harness, so that an SDK never has an operator's rights.
func (e *endpoint) withKey(serve func(http.ResponseWriter, *http.Request, harness) error, parameters ...string) http.Handler {
	admit := func(w http.ResponseWriter, r *http.Request) error {
		key := strings.TrimSpace(r.Header.Get("X-Api-Key"))
		if key == "" {
			return transport.Errorf(connect.CodeUnauthenticated, "the request has no X-API-Key header; set E2B_API_KEY to a harness token")
		}
		r = r.WithContext(callingWith(key, r))
		token, err := e.fleet.Tokens.GetOwnToken(r.Context(), &pb.GetOwnTokenRequest{})
		if err != nil {
			return err
		}
		if token.GetRole() != api.RoleHarness {
			return transport.Errorf(connect.CodePermissionDenied,
				"token %s has the role %s, and an API key must be a harness's; make one with `bulkhead token create NAME --role harness --pool TENANT/POOL`", token.GetName(), token.GetRole())
		}
		if err := checkQuery(r, parameters); err != nil {
			return err
		}
		return serve(w, r, harness{token, key})
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := admit(w, r); err != nil {
			fail(w, r, err)
		}
	})
}

// callingWith returns a request's context, under which calls to the fleet carry this token. They must not overlap.
func callingWith(token string, r *http.Request) context.Context {
	ctx, call := connect.NewClientContext(r.Context())
	call.RequestHeader().Set("Authorization", "Bearer "+token)
	if parent := r.Header.Get(audit.TraceHeader); parent != "" {
		call.RequestHeader().Set(audit.TraceHeader, parent)
	}
	return ctx
}

// accessToken is the API key, sealed for one sandbox. Only a server can open it, and then calls with the
// key, so it reaches no other sandbox and stops working when the key does.
func (e *endpoint) accessToken(key, sandbox string) string {
	keyID, sealed := e.ring.Seal(accessPurpose(sandbox), []byte(key))
	return accessVersion + "." + keyID + "." + base64.RawURLEncoding.EncodeToString(sealed)
}

func accessPurpose(sandbox string) string { return "E2B access to " + sandbox }

func (e *endpoint) openAccessToken(token, sandbox string) (key string, ok bool) {
	parts := strings.Split(token, ".")
	if len(parts) != 3 || parts[0] != accessVersion {
		return "", false
	}
	sealed, err := base64.RawURLEncoding.DecodeString(parts[2])
	if err != nil {
		return "", false
	}
	opened, err := e.ring.Unseal(accessPurpose(sandbox), parts[1], sealed)
	return string(opened), err == nil
}

// visit is a call inside one sandbox.
type visit struct {
	sandbox string
	// user is a Unix user, or empty for the image's.
	user   string
	header http.Header
}

type visitKey struct{}

func visitOf(ctx context.Context) visit { return ctx.Value(visitKey{}).(visit) }

// withAccess serves a call inside a sandbox.
func (e *endpoint) withAccess(serve func(http.ResponseWriter, *http.Request) error, parameters ...string) http.Handler {
	admit := func(w http.ResponseWriter, r *http.Request) error {
		if r.URL.Query().Has("signature") {
			return transport.Errorf(connect.CodeUnimplemented, "Bulkhead does not support signed URLs; use the SDK's files.read and files.write")
		}
		sandbox := r.Header.Get("E2b-Sandbox-Id")
		key, ok := e.openAccessToken(r.Header.Get("X-Access-Token"), sandbox)
		if !ok {
			return transport.Errorf(connect.CodeUnauthenticated, "the X-Access-Token header has no token for sandbox %.64q; connect to the sandbox for one", sandbox)
		}
		if port := cmp.Or(r.Header.Get("E2b-Sandbox-Port"), servicePort); port != servicePort {
			return transport.Errorf(connect.CodeUnimplemented, "Bulkhead does not support requests to port %.8s of a sandbox; use `bulkhead session forward`", port)
		}
		if err := checkQuery(r, parameters); err != nil {
			return err
		}
		user, _, _ := r.BasicAuth()
		ctx := context.WithValue(callingWith(key, r), visitKey{}, visit{sandbox, cmp.Or(r.URL.Query().Get("username"), user), r.Header})
		return e.explainVisit(ctx, serve(w, r.WithContext(ctx)))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := admit(w, r); err != nil {
			fail(w, r, err)
		}
	})
}
