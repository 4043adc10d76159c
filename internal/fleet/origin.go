package fleet

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

const maxCABytes = 32 << 10

// normalizeOrigin respells the URL, and sees that whatever weakens it was also asked for by name.
// The origin is zero if the URL is unsound.
func normalizeOrigin(at site, d *pb.Destination) policy.Origin {
	url := at.field("url")
	if !url.require(d.Url, "write an origin such as https://api.example.com, or name a preset") {
		return policy.Origin{}
	}
	if len(d.Url) > maxTextBytes {
		url.failf("is %d bytes long; use at most %d", len(d.Url), maxTextBytes)
		return policy.Origin{}
	}
	origin, err := policy.ParseOrigin(d.Url)
	if !url.check(err) {
		return policy.Origin{}
	}
	d.Url = origin.String()
	for _, choice := range []struct {
		key             string
		chosen, implied bool
		cause, safer    string
	}{
		{"wildcard", d.Wildcard, origin.IsWildcard(), "is a wildcard, which grants hosts that nobody has listed", "name one host"},
		{"plain_http", d.PlainHttp, origin.Scheme == policy.SchemeHTTP, "is plain HTTP, which anyone on the way can read and change", "use https"},
		{"uninspected", d.Uninspected, origin.Scheme == policy.SchemeTCP, "is TCP, in which no request is checked", "use https"},
	} {
		switch {
		case choice.implied && !choice.chosen:
			url.failf(`%s %s; %s, or add "%s: true"`, origin, choice.cause, choice.safer, choice.key)
		case choice.chosen && !choice.implied:
			at.field(choice.key).failf("does not apply to %s; remove it, or write a url such as %s", origin, sampleURLs[choice.key])
		}
	}
	return origin
}

var sampleURLs = map[string]string{
	"wildcard":    "https://*.example.com",
	"plain_http":  "http://mirror.example.com",
	"uninspected": "tcp://db.example.com:5432",
}

// normalizeCA keeps the certificates and drops the text around them.
func normalizeCA(at site, text string, origin policy.Origin) string {
	if text == "" {
		return ""
	}
	if origin.Scheme == policy.SchemeHTTP || origin.Scheme == policy.SchemeTCP {
		at.failf("does not apply to %s, where the gateway checks no certificate; remove it, or use https", origin)
		return text
	}
	certificates, err := parseCA(text)
	if !at.check(err) {
		return text
	}
	var canonical []byte
	for _, certificate := range certificates {
		canonical = append(canonical, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Raw})...)
	}
	if len(canonical) > maxCABytes {
		at.failf("is %d bytes long; keep it within %d, with only the roots that this origin needs", len(canonical), maxCABytes)
	}
	return string(canonical)
}

// parseCA's errors show none of the text, which may be a key.
func parseCA(text string) ([]*x509.Certificate, error) {
	if strings.Contains(text, "PRIVATE KEY") {
		return nil, errors.New("holds a private key; remove it, and give only the CA's certificate")
	}
	var certificates []*x509.Certificate
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("block %d is not a certificate; give only the CA's certificates", len(certificates)+1)
		}
		certificates = append(certificates, certificate)
	}
	// pem.Decode skips a damaged block in silence.
	if len(certificates) == 0 || len(certificates) != strings.Count(text, "-----BEGIN") {
		return nil, errors.New(`is not whole PEM certificates; write "ca: |" and indent their text below it, not a file's name`)
	}
	return certificates, nil
}

// describeCA names certificates in a diff.
func describeCA(text string) string {
	certificates, _ := parseCA(text) // It is normalised.
	names := make([]string, len(certificates))
	for i, certificate := range certificates {
		names[i] = fmt.Sprintf("%q (sha256:%x)", certificate.Subject, sha256.Sum256(certificate.Raw))
	}
	return strings.Join(names, ", ")
}
