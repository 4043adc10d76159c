package signing

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/go-jose/go-jose/v4"
)

const jwksPath = "/.well-known/jwks.json"

// Documents returns, by path, the handlers of what relying parties fetch. They need no credential.
func (k *Keys) Documents() map[string]http.Handler {
	documents := map[string]http.Handler{
		"/spiffe/bundle": k.document(func(set *Set) any { return json.RawMessage(set.Published.GetSpiffeBundle()) }),
		jwksPath:         k.document(jwks),
		"/.well-known/openid-configuration": k.document(func(*Set) any {
			return map[string]any{
				"issuer": k.config.IssuerURL, "jwks_uri": k.config.IssuerURL + jwksPath,
				"response_types_supported": []string{"id_token"}, "subject_types_supported": []string{"public"},
				"id_token_signing_alg_values_supported": []string{string(jose.ES256)},
			}
		}),
	}
	if k.config.IssuerURL == "" {
		documents["/.well-known/openid-configuration"] = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "this fleet's tokens name no issuer; start its servers with --issuer-url", http.StatusNotFound)
		})
	}
	return documents
}

// jwks differs from the SPIFFE bundle in its "use", which OpenID Connect libraries expect to be "sig".
func jwks(set *Set) any {
	var keys jose.JSONWebKeySet
	authorities := set.Bundle.JWTAuthorities()
	for _, id := range slices.Sorted(maps.Keys(authorities)) {
		keys.Keys = append(keys.Keys, jose.JSONWebKey{Key: authorities[id], KeyID: id, Algorithm: string(jose.ES256), Use: "sig"})
	}
	return keys
}

func (k *Keys) document(content func(*Set) any) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "use GET", http.StatusMethodNotAllowed)
			return
		}
		set, err := k.Current()
		if err != nil {
			http.Error(w, "the keys cannot be read just now", http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", fmt.Sprintf("public, max-age=%.0f", k.config.RefreshHint.Seconds()))
		_ = json.NewEncoder(w).Encode(content(set)) // The caller has hung up if this fails.
	})
}
