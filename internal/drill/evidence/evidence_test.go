package evidence

import (
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newCA(t *testing.T) (*pki.CA, *x509.CertPool) {
	certificate, key, err := pki.NewCA(spiffeid.RequireTrustDomainFromString("fleet.test"), time.Now())
	must(t, err)
	ca, err := pki.LoadCA(certificate, key)
	must(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(ca.Certificate())
	return ca, roots
}

func TestVerifyFindsEveryEdit(t *testing.T) {
	ca, roots := newCA(t)
	stranger, _ := newCA(t)
	files := Files{"trail.jsonl": []byte("{}\n")}
	signAs := func(ca *pki.CA, version uint32) *pb.SignedDrillReport {
		signed, err := Sign(ca, &pb.DrillReport{Version: version, Outcome: Failed, Files: files.Digests()}, time.Now())
		must(t, err)
		return signed
	}
	genuine := signAs(ca, Version)
	key, err := pki.NewKey()
	must(t, err)
	node, nodeErr := ca.IssueNode(pki.Node{Name: "n1"}, key.Public(), time.Now(), time.Hour)
	signer, signerErr := ca.IssueDrillSigner(key.Public(), time.Now())
	byNode, byNodeErr := sign(genuine.GetReport(), signatureType, key, node)
	asJWT, asJWTErr := sign(genuine.GetReport(), "JWT", key, signer)
	must(t, errors.Join(nodeErr, signerErr, byNodeErr, asJWTErr))
	foreign, later := signAs(stranger, Version), signAs(ca, Version+1)

	for _, test := range []struct {
		// An empty file is removed.
		edits map[string]string
		want  string
	}{
		{nil, ""},
		{map[string]string{reportFile: strings.Replace(string(genuine.GetReport()), Failed, Passed, 1)}, "the report was changed"},
		{map[string]string{"trail.jsonl": "\n"}, "trail.jsonl was changed"},
		{map[string]string{"trail.jsonl": ""}, "trail.jsonl is missing"},
		{map[string]string{signatureFile: ""}, "report.jws is missing"},
		{map[string]string{signatureFile: "garbage"}, "cannot be read"},
		{map[string]string{"case-new.log": "all is well"}, "no part of what was signed"},
		{map[string]string{signatureFile: foreign.GetSignature()}, "not signed under this CA"},
		{map[string]string{signatureFile: byNode}, "not one that the servers make"},
		{map[string]string{signatureFile: asJWT}, "not one that the servers make"},
		{map[string]string{reportFile: string(later.GetReport()), signatureFile: later.GetSignature()}, "has version 2"},
	} {
		dir := filepath.Join(t.TempDir(), "evidence")
		must(t, errors.Join(Prepare(dir), Write(dir, genuine, files)))
		if Prepare(dir) == nil {
			t.Error("evidence could be written over")
		}
		for name, content := range test.edits {
			if content == "" {
				must(t, os.Remove(filepath.Join(dir, name)))
			} else {
				must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
			}
		}
		report, _, err := Verify(dir, roots)
		if test.want == "" && report.GetOutcome() != Failed || test.want != "" && (err == nil || !strings.Contains(err.Error(), test.want)) {
			t.Errorf("got %v, want %q", err, test.want)
		}
	}
}
