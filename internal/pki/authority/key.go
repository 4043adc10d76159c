package authority

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"fmt"
)

const (
	minRSABits = 2048
	// maxRSABits is the most that crypto/tls accepts, and bounds the work of checking a signature.
	maxRSABits = 8192
)

// CheckKey refuses a public key that is too weak to certify, or of an unknown kind.
func CheckKey(pub crypto.PublicKey) error {
	var strong bool
	switch key := pub.(type) {
	case *ecdsa.PublicKey:
		strong = key.Curve == elliptic.P256() || key.Curve == elliptic.P384() || key.Curve == elliptic.P521()
	case ed25519.PublicKey:
		strong = len(key) == ed25519.PublicKeySize
	case *rsa.PublicKey:
		strong = key.N.BitLen() >= minRSABits && key.N.BitLen() <= maxRSABits && key.E >= 3
	}
	if !strong {
		return fmt.Errorf("the key is weak or unsupported; use P-256, P-384, P-521, Ed25519, or RSA of %d to %d bits", minRSABits, maxRSABits)
	}
	return nil
}

// ParseKey reads one of Bulkhead's own signing keys, which are P-256, from PKCS#8 DER.
func ParseKey(der []byte) (*ecdsa.PrivateKey, error) {
	parsed, err := x509.ParsePKCS8PrivateKey(der)
	if err != nil {
		return nil, err
	}
	key, ok := parsed.(*ecdsa.PrivateKey)
	if !ok || key.Curve != elliptic.P256() {
		return nil, errors.New("the signing key is not P-256")
	}
	return key, nil
}
