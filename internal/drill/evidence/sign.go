package evidence

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/go-jose/go-jose/v4"
	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

// signatureType is the "typ" of a report's signature.
const signatureType = "bulkhead-drill+jws"

// Sign uses a new key under the cluster's CA. No SVID chains to that CA, and it outlasts the keys that sign them.
func Sign(ca *pki.CA, report *pb.DrillReport, now time.Time) (*pb.SignedDrillReport, error) {
	content, err := encode(report)
	if err != nil {
		return nil, err
	}
	key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	certificate, err := ca.IssueDrillSigner(key.Public(), now)
	if err != nil {
		return nil, err
	}
	signature, err := sign(content, signatureType, key, certificate)
	return &pb.SignedDrillReport{Report: content, Signature: signature}, err
}

// encode writes null for a time that there is none of, so that every key is always present.
func encode(report *pb.DrillReport) ([]byte, error) {
	compact, err := protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}.Marshal(report)
	if err != nil {
		return nil, err
	}
	var content bytes.Buffer
	err = json.Indent(&content, append(compact, '\n'), "", "  ")
	return content.Bytes(), err
}

func sign(content []byte, kind jose.ContentType, key crypto.Signer, certificate []byte) (string, error) {
	options := new(jose.SignerOptions).WithType(kind).WithHeader("x5c", []string{base64.StdEncoding.EncodeToString(certificate)})
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, options)
	if err != nil {
		return "", err
	}
	signature, err := signer.Sign(content)
	if err != nil {
		return "", err
	}
	return signature.DetachedCompactSerialize()
}

// Open returns a report only if the servers of a fleet whose CA is among roots have signed it, exactly as it is.
func Open(signed *pb.SignedDrillReport, roots *x509.CertPool) (*pb.DrillReport, error) {
	if roots == nil { // That would mean the system's.
		return nil, errors.New("there is no CA certificate to check it with")
	}
	signature, err := jose.ParseDetached(signed.GetSignature(), signed.GetReport(), []jose.SignatureAlgorithm{jose.ES256})
	if err != nil {
		return nil, fmt.Errorf("its signature cannot be read: %w", err)
	}
	header := signature.Signatures[0].Protected
	options := x509.VerifyOptions{Roots: roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	// Evidence outlasts the CA, so what counts is the time of the report, which the signature covers.
	if claimed, _ := Decode(signed.GetReport()); claimed.GetRecordedAt() != nil {
		options.CurrentTime = claimed.GetRecordedAt().AsTime()
	}
	chains, err := header.Certificates(options)
	if err != nil {
		return nil, fmt.Errorf("it was not signed under this CA: %w", err)
	}
	// Every node has a key under the same CA.
	signer := chains[0][0]
	if !pki.IsDrillSigner(signer) || header.ExtraHeaders[jose.HeaderType] != signatureType {
		return nil, errors.New("its signature is not one that the servers make for a drill")
	}
	if _, err := signature.Verify(signer.PublicKey); err != nil {
		return nil, errors.New("the report was changed after it was signed")
	}
	return Decode(signed.GetReport())
}

// Decode reads a report without checking who wrote it.
func Decode(content []byte) (*pb.DrillReport, error) {
	report := &pb.DrillReport{}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(content, report); err != nil {
		return nil, fmt.Errorf("the report cannot be read: %w", err)
	}
	if report.GetVersion() != Version {
		return nil, fmt.Errorf("the report has version %d and this release reads %d; use the release that wrote it", report.GetVersion(), Version)
	}
	return report, nil
}
