package fleet

import (
	"net/textproto"
	"regexp"
	"slices"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

const (
	asBearer = "bearer"
	asBasic  = "basic"
	asHeader = "header"
	asJWT    = "jwt-svid"
	asMTLS   = "mtls"
)

var (
	credentialKinds = []string{asBearer, asBasic, asHeader, asJWT, asMTLS}

	headerName = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9_-]{0,127}$`)
	// Printable ASCII but the colon, which ends the user in Basic authentication.
	basicUser = regexp.MustCompile(`^[!-9;-~]{1,256}$`)
)

func normalizeCredential(at site, c *pb.Credential, origin policy.Origin) {
	if c == nil {
		return
	}
	if c.As = normalizeWord(at.field("as"), c.As, credentialKinds); !slices.Contains(credentialKinds, c.As) {
		return
	}
	switch {
	case origin.Scheme == policy.SchemeTCP:
		at.failf("cannot be added to uninspected TCP, whose bytes the gateway only passes on; remove it")
	case origin.Scheme == policy.SchemeHTTP:
		at.failf("cannot be sent over plain HTTP, to a server that has not proved who it is; use https, with ca for a private CA")
	case origin.IsWildcard() && c.As != asMTLS:
		at.failf("would go to any host of %s, which could then use it at the others; declare a destination for each host, or use mtls", origin)
	}

	if secret := at.field("secret"); c.As != asJWT && c.As != asMTLS {
		checkName(secret, c.Secret)
	} else if c.Secret != "" {
		secret.failf("does not apply to %s, which uses the session's own identity; remove it", c.As)
	}

	switch header := at.field("header"); {
	case c.As != asHeader:
		if c.Header != "" {
			header.failf(`does not apply to %s; remove it, or write "as: header"`, c.As)
		}
	case !header.require(c.Header, "name the header that carries the secret, such as X-Api-Key"):
	case !headerName.MatchString(c.Header):
		header.failf("is not a header's name; write only the name, such as X-Api-Key")
	case policy.IsReservedHeader(c.Header):
		header.failf("%s frames or routes a request; name another header", spell.Quote(c.Header))
	default:
		c.Header = textproto.CanonicalMIMEHeaderKey(c.Header)
	}

	switch username := at.field("username"); {
	case c.Username == "":
	case c.As != asBasic:
		username.failf(`does not apply to %s; remove it, or write "as: basic"`, c.As)
	case !basicUser.MatchString(c.Username):
		username.failf("is not a user's name; use printable ASCII without a space or a colon, and keep the password in the secret")
	}
}
