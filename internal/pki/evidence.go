package pki

import (
	"crypto"
	"crypto/x509"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
)

const drillSignerPath = "/drill-report"

// IssueDrillSigner certifies a key as spiffe://DOMAIN/drill-report, which may sign a drill's report and
// is let in nowhere. It lasts as long as the root, so use the key once and forget it.
func (ca *CA) IssueDrillSigner(pub crypto.PublicKey, now time.Time) (certDER []byte, err error) {
	id := func(td spiffeid.TrustDomain) (spiffeid.ID, error) { return spiffeid.FromPath(td, drillSignerPath) }
	if certDER, err = ca.issueEnrolled(id, "", pub, now, ca.Certificate().NotAfter.Sub(now)); err != nil {
		return nil, fmt.Errorf("cannot issue a certificate for a drill's report: %w", err)
	}
	return certDER, nil
}

// IsDrillSigner reports whether a leaf came from IssueDrillSigner. The caller must have verified it against the cluster's root.
func IsDrillSigner(leaf *x509.Certificate) bool {
	id, err := x509svid.IDFromCert(leaf)
	return err == nil && !leaf.IsCA && id.Path() == drillSignerPath
}
