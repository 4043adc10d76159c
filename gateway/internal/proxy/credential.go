package proxy

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"net/http"
	"slices"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway/internal/scrub"
)

// The kinds of credential.
const (
	asBearer = "bearer"
	asBasic  = "basic"
	asHeader = "header"
	asJWT    = "jwt-svid"
	asMTLS   = "mtls"
)

const (
	// keptTokens covers a JWT-SVID's five minutes, if they are replaced no faster than once a minute.
	keptTokens = 6
	// minPartBytes is the shortest part of a secret that is looked for on its own.
	minPartBytes = 8
)

// A credential is a header to add, with what must not come back.
type credential struct {
	header, value string
	secrets       []*scrub.Secret
}

// addTo replaces whatever the client sent in the credential's place.
func (c *credential) addTo(header http.Header) {
	dropHeaders(header, "Authorization", c.header)
	header.Set(c.header, c.value)
}

// credential returns nil if the destination's requests carry none in a header.
func (l *link) credential(ctx context.Context) (*credential, *refusal) {
	g := l.grant.Load()
	switch spec := g.Spec().GetCredential(); {
	case spec == nil || spec.GetAs() == asMTLS:
		return nil, nil
	case spec.GetAs() == asJWT:
		token, err := l.proxy.config.Identities.JWT(ctx, g.session.GetId(), g.Spec().GetName())
		if err != nil {
			return nil, refuse(ruleCredential, "cannot get this session's JWT-SVID for destination %s; try again", g.Spec().GetName()).because(err)
		}
		return &credential{"Authorization", "Bearer " + token, l.tokens.add(token)}, nil
	default:
		return l.secretCredential(g, spec)
	}
}

func (l *link) clientCertificate(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
	g := l.grant.Load()
	svid, err := l.proxy.config.Identities.X509(request.Context(), g.session.GetId(), g.Spec().GetName())
	if err != nil {
		return nil, refuse(ruleCredential, "cannot get this session's X.509-SVID for destination %s; try again", g.Spec().GetName()).because(err)
	}
	return svid, nil
}

// A preparedSecret is good for as long as the session's and the tenant's secret stay what they were.
type preparedSecret struct {
	own, tenants secret
	credential
}

func (l *link) secretCredential(g *grant, spec *pb.Credential) (*credential, *refusal) {
	tenant, name := l.session.tenant, spec.GetSecret()
	l.proxy.mu.RLock()
	own, hasOwn := l.proxy.state.secrets[owner{tenant, g.session.GetId()}][name]
	tenants := l.proxy.state.secrets[owner{tenant: tenant}][name]
	l.proxy.mu.RUnlock()

	chosen := tenants
	if hasOwn {
		chosen = own
	}
	value := trimLine(chosen.value)
	if value == "" {
		return nil, refuse(ruleCredential, "destination %s needs the secret %s/%s, which is not set; an operator can set it with `bulkhead secret put %[2]s/%[3]s`",
			g.Spec().GetName(), tenant, name)
	}
	if known := l.prepared.Load(); known != nil && known.own == own && known.tenants == tenants {
		return &known.credential, nil
	}

	c := credential{header: "Authorization"}
	switch spec.GetAs() {
	case asBearer:
		c.value = "Bearer " + value
	case asBasic:
		c.value = "Basic " + basicToken(spec, value)
	case asHeader:
		c.header, c.value = spec.GetHeader(), value
	default:
		return nil, refuse(ruleCredential, "this gateway cannot add a credential as %q; an operator must upgrade it", spec.GetAs())
	}
	if !httpguts.ValidHeaderFieldValue(value) {
		return nil, refuse(ruleCredential, "the secret %s/%s has a line break or a control character, so it cannot go in a header; an operator must put it again", tenant, name)
	}
	var sensitive []string
	for _, known := range []string{own.value, own.previous, tenants.value, tenants.previous} {
		sensitive = append(sensitive, sensitiveParts(spec, trimLine(known))...)
	}
	slices.Sort(sensitive)
	for _, text := range slices.Compact(sensitive) {
		c.secrets = append(c.secrets, scrub.NewSecret(text))
	}
	l.prepared.Store(&preparedSecret{own, tenants, c})
	return &c, nil
}

// trimLine drops what a header cannot begin or end with, such as the newline of `echo`.
func trimLine(value string) string { return strings.Trim(value, " \t\r\n") }

func basicToken(spec *pb.Credential, value string) string {
	if spec.GetUsername() != "" {
		value = spec.GetUsername() + ":" + value
	}
	return base64.StdEncoding.EncodeToString([]byte(value))
}

// sensitiveParts returns the value, and those parts of it that an origin takes it apart into.
func sensitiveParts(spec *pb.Credential, value string) []string {
	if value == "" {
		return nil
	}
	var parts []string
	switch spec.GetAs() {
	case asBasic:
		parts = append(parts, basicToken(spec, value))
		if user, password, _ := strings.Cut(value, ":"); spec.GetUsername() == "" {
			parts = append(parts, password)
			if len(user) > len(password) { // Some APIs take their key as the user.
				parts = append(parts, user)
			}
		}
	case asHeader: // As in "Token KEY".
		parts = append(parts, value[strings.LastIndexByte(value, ' ')+1:])
	}
	return append(slices.DeleteFunc(parts, func(part string) bool { return len(part) < minPartBytes }), value)
}

// tokens are the last JWT-SVIDs that were sent to one destination for one session.
type tokens struct {
	mu      sync.Mutex
	values  []string
	secrets []*scrub.Secret
}

// add returns them all, this one included.
func (t *tokens) add(token string) []*scrub.Secret {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !slices.Contains(t.values, token) {
		// The signature is what makes a token good, and the rest can be worked out.
		signature := token[strings.LastIndexByte(token, '.')+1:]
		drop := max(len(t.values)+1-keptTokens, 0)
		t.values = append(t.values[drop:], token)
		t.secrets = slices.Concat(t.secrets[2*drop:], []*scrub.Secret{scrub.NewSecret(token), scrub.NewSecret(signature)})
	}
	return t.secrets
}
