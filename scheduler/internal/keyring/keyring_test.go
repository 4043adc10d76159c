package keyring_test

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"encoding/base64"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
)

var (
	plaintext = []byte("a signing key")
	secret    = bytes.Repeat([]byte{7}, 32)
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want one with %q", err, part)
	}
}

func create(t *testing.T) (ring *keyring.Keyring, path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "keyring.json")
	ring, err := keyring.Create(path)
	check(t, err)
	return ring, path
}

// openDocument writes a keyring file with secret in place of SECRET, and opens it.
func openDocument(t *testing.T, document string) (*keyring.Keyring, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "keyring.json")
	check(t, os.WriteFile(path, []byte(strings.ReplaceAll(document, "SECRET", base64.StdEncoding.EncodeToString(secret))), 0o600))
	return keyring.Open(path)
}

func TestSealedSecretsSurviveARestart(t *testing.T) {
	ring, path := create(t)
	id, sealed := ring.Seal("jwt key", plaintext)
	if _, again := ring.Seal("jwt key", plaintext); bytes.Equal(sealed, again) || bytes.Contains(sealed, plaintext) {
		t.Error("the ciphertext repeats, or shows the plaintext")
	}
	if _, err := keyring.Create(path); !errors.Is(err, fs.ErrExist) {
		t.Errorf("got %v, want fs.ErrExist", err)
	}

	reopened, err := keyring.Open(path)
	check(t, err)
	if got, err := reopened.Unseal("jwt key", id, sealed); !bytes.Equal(got, plaintext) {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestUnsealRefusesAnyChange(t *testing.T) {
	ring, _ := create(t)
	id, sealed := ring.Seal("jwt key", plaintext)

	_, err := ring.Unseal("x509 key", id, sealed)
	wantError(t, err, "another purpose")
	other, _ := create(t)
	_, err = other.Unseal("jwt key", id, sealed)
	wantError(t, err, "has no key")

	for i := range sealed {
		flipped := bytes.Clone(sealed)
		flipped[i] ^= 1
		for _, damaged := range [][]byte{flipped, sealed[:i]} {
			_, err := ring.Unseal("jwt key", id, damaged)
			wantError(t, err, "damaged")
		}
	}
}

// This spells out both stored formats, which must stay readable.
func TestRetiredKeysOfVersion1StillUnseal(t *testing.T) {
	ring, err := openDocument(t, `{"version": 1, "active": "new", "keys": [
		{"id": "old", "secret": "SECRET"},
		{"id": "new", "secret": "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="}]}`)
	check(t, err)
	block, err := aes.NewCipher(secret)
	check(t, err)
	gcm, err := cipher.NewGCM(block)
	check(t, err)
	nonce := []byte("twelve bytes")

	if got, err := ring.Unseal("jwt key", "old", gcm.Seal(nonce, nonce, plaintext, []byte("jwt key"))); !bytes.Equal(got, plaintext) {
		t.Errorf("got %q, %v", got, err)
	}
	if id, _ := ring.Seal("jwt key", plaintext); id != "new" {
		t.Errorf("sealed with key %q", id)
	}
}

func TestOnlyAnAbsentKeyringIsNotExist(t *testing.T) {
	if _, err := keyring.Open(filepath.Join(t.TempDir(), "absent")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v, want fs.ErrNotExist", err)
	}
	for _, c := range []struct{ document, want string }{
		{``, "damaged"},
		{`{}`, "damaged"},
		{`{"version": 1, "active": "a", "keys": [{"id": "a", "secret": "SECRET`, "damaged"},
		{`{"version": 2, "keys": "in a new shape"}`, "upgrade Bulkhead"},
		{`{"version": 1, "active": "b", "keys": [{"id": "a", "secret": "SECRET"}]}`, `active key "b" is missing`},
		{`{"version": 1, "active": "a", "keys": [{"id": "a", "secret": "AAAAAAAAAAAAAAAAAAAAAA=="}]}`, "16 bytes, not 32"},
		{`{"version": 1, "active": "a", "keys": [{"id": "a", "secret": "SECRET"}, {"id": "a", "secret": "SECRET"}]}`, "repeated"},
	} {
		_, err := openDocument(t, c.document)
		wantError(t, err, c.want)
		if errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s counts as absent", c.document)
		}
	}
}

func TestKeyringIsPrivate(t *testing.T) {
	_, path := create(t)
	info, err := os.Stat(path)
	check(t, err)
	if info.Mode() != 0o600 {
		t.Errorf("created with mode %s", info.Mode())
	}
	check(t, os.Chmod(path, 0o644))
	_, err = keyring.Open(path)
	wantError(t, err, "chmod 600")
}
