package pki

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
)

const (
	certificateBlock = "CERTIFICATE"
	keyBlock         = "PRIVATE KEY"
	requestBlock     = "CERTIFICATE REQUEST"

	maxCSRBytes = 16 << 10
)

// NewKey makes a P-256 key.
func NewKey() (*ecdsa.PrivateKey, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, fmt.Errorf("cannot generate a key: %w", err)
	}
	return key, nil
}

// KeyHash returns the SHA-256 of a key's SubjectPublicKeyInfo.
func KeyHash(pub crypto.PublicKey) ([]byte, error) {
	der, err := x509.MarshalPKIXPublicKey(pub)
	if err != nil {
		return nil, fmt.Errorf("cannot hash a public key: %w", err)
	}
	sum := sha256.Sum256(der)
	return sum[:], nil
}

// EncodeKey returns a key as unencrypted PKCS#8 PEM.
func EncodeKey(key crypto.Signer) ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, fmt.Errorf("cannot encode a private key: %w", err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: keyBlock, Bytes: der}), nil
}

// ParseKey reads what [EncodeKey] wrote.
func ParseKey(data []byte) (crypto.Signer, error) {
	der, err := decodeOne(data, keyBlock)
	if err != nil {
		return nil, fmt.Errorf("cannot parse private key: %w; `openssl pkey` converts other forms", err)
	}
	parsed, err := x509.ParsePKCS8PrivateKey(der)
	if err != nil {
		return nil, fmt.Errorf("cannot parse private key: %w", err)
	}
	key, ok := parsed.(crypto.Signer)
	if !ok {
		return nil, errors.New("cannot parse private key: it is not a signing key")
	}
	return key, nil
}

// EncodeCertificate returns a certificate as PEM.
func EncodeCertificate(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: certificateBlock, Bytes: der})
}

// ParseCertificates returns the certificates in PEM data, in order. There is at least one.
func ParseCertificates(data []byte) ([]*x509.Certificate, error) {
	blocks, err := decode(data, certificateBlock)
	if err != nil {
		return nil, fmt.Errorf("cannot parse certificates: %w", err)
	}
	certificates := make([]*x509.Certificate, len(blocks))
	for i, der := range blocks {
		if certificates[i], err = x509.ParseCertificate(der); err != nil {
			return nil, fmt.Errorf("cannot parse certificate %d: %w", i+1, err)
		}
	}
	return certificates, nil
}

// NewCSR returns a PEM certificate request. It asks for no name, because the signer chooses that.
func NewCSR(key crypto.Signer) ([]byte, error) {
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return nil, fmt.Errorf("cannot create a certificate request: %w", err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: requestBlock, Bytes: der}), nil
}

// ParseCSR returns the key of a PEM certificate request, if the key is strong and signed the request.
func ParseCSR(data []byte) (crypto.PublicKey, error) {
	pub, err := parseCSR(data)
	if err != nil {
		return nil, fmt.Errorf("cannot accept the certificate request: %w", err)
	}
	return pub, nil
}

func parseCSR(data []byte) (crypto.PublicKey, error) {
	if len(data) > maxCSRBytes {
		return nil, fmt.Errorf("it is larger than %d bytes", maxCSRBytes)
	}
	der, err := decodeOne(data, requestBlock)
	if err != nil {
		return nil, err
	}
	request, err := x509.ParseCertificateRequest(der)
	if err != nil {
		return nil, err
	}
	// The key comes first: checking a signature by a huge one is costly.
	if err := authority.CheckKey(request.PublicKey); err != nil {
		return nil, err
	}
	if err := request.CheckSignature(); err != nil {
		return nil, fmt.Errorf("its own key did not sign it: %w", err)
	}
	return request.PublicKey, nil
}

// decode returns the blocks of one type. Unlike pem.Decode, it does not pass over a damaged block.
func decode(data []byte, blockType string) ([][]byte, error) {
	var blocks [][]byte
	rest := bytes.TrimPrefix(data, []byte("\uFEFF"))
	for {
		var block *pem.Block
		if block, rest = pem.Decode(rest); block == nil {
			break
		}
		if block.Type == blockType {
			blocks = append(blocks, block.Bytes)
		}
	}
	if len(blocks) != bytes.Count(data, []byte("-----BEGIN "+blockType+"-----")) {
		return nil, fmt.Errorf("a PEM block %q is damaged or cut short", blockType)
	}
	if len(blocks) == 0 {
		return nil, fmt.Errorf("there is no PEM block %q", blockType)
	}
	return blocks, nil
}

func decodeOne(data []byte, blockType string) ([]byte, error) {
	blocks, err := decode(data, blockType)
	if err != nil {
		return nil, err
	}
	if len(blocks) > 1 {
		return nil, fmt.Errorf("there is more than one PEM block %q", blockType)
	}
	return blocks[0], nil
}
