package scheduler_test

import (
	"crypto/tls"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/spiffe/go-spiffe/v2/federation"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestAnyServerPublishesTheKeysToAnyone(t *testing.T) {
	t.Parallel()
	const issuer = "https://id.example.test"
	all := startServers(t, 2, scheduler.Config{Signing: scheduler.Signing{IssuerURL: issuer + "/"}})
	s := all.without(all.leader(t))[0]
	s.tenant(t, "acme")
	token := s.proofs(t, s.running(t, "acme/main", ""), "tickets")[0].jwt

	before, _ := s.bundle(t).SequenceNumber()
	get(s.Identity.RotateKeys(t.Context(), &pb.RotateKeysRequest{}))(t)
	want := s.bundle(t)
	fetched := get(federation.FetchBundle(t.Context(), want.TrustDomain(), "https://"+s.addr+"/spiffe/bundle", federation.WithWebPKIRoots(s.roots())))(t)
	after, _ := fetched.SequenceNumber()
	equal(t, "it is the API's bundle", fetched.Equal(want), true)
	equal(t, "its sequence has risen", after > before, true)

	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: s.roots()}}}
	defer client.CloseIdleConnections()
	fetch := func(url string, into any) {
		response, err := client.Get(strings.Replace(url, issuer, "https://"+s.addr, 1))
		must(t, err)
		defer response.Body.Close()
		must(t, json.NewDecoder(response.Body).Decode(into))
	}
	var discovery map[string]any
	var keys jose.JSONWebKeySet
	fetch(issuer+"/.well-known/openid-configuration", &discovery)
	fetch(discovery["jwks_uri"].(string), &keys)
	equal(t, "keys", len(keys.Keys), 2)
	equal(t, "a key is public, and for signatures", keys.Keys[0].IsPublic() && keys.Keys[0].Use == "sig", true)
	var claims jwt.Claims
	must(t, get(jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.ES256}))(t).Claims(keys, &claims))
	must(t, claims.Validate(jwt.Expected{Issuer: discovery["issuer"].(string), AnyAudience: jwt.Audience{ticketsOrigin}}))
	equal(t, "the issuer", claims.Issuer, issuer)
}
