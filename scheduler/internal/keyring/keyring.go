// Package keyring encrypts secrets, such as signing keys, before they enter the Raft log or a snapshot.
//
// Its keys live in a file of their own, so a copy of the log or of a snapshot gives nothing away
// without it. Every ciphertext is stored with the id of its key, which leaves room for rotation.
package keyring

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

const (
	formatVersion = 1
	keyBytes      = 32 // AES-256
	maxFileBytes  = 1 << 20
)

// Keyring seals with its active key, and unseals with any of its keys. It is safe for concurrent use.
type Keyring struct {
	active string
	keys   map[string]cipher.AEAD
}

type storedKeyring struct {
	Version int         `json:"version"`
	Active  string      `json:"active"`
	Keys    []storedKey `json:"keys"`
}

type storedKey struct {
	ID     string `json:"id"`
	Secret []byte `json:"secret"`
}

// Create writes a keyring with one new key. It fails with fs.ErrExist rather than replace a file,
// since whatever the old keys sealed would be lost.
func Create(path string) (*Keyring, error) {
	key := storedKey{ID: rand.Text(), Secret: make([]byte, keyBytes)}
	rand.Read(key.Secret)
	stored := storedKeyring{Version: formatVersion, Active: key.ID, Keys: []storedKey{key}}
	data, err := json.MarshalIndent(stored, "", "  ")
	if err != nil {
		return nil, fmt.Errorf("cannot encode keyring: %w", err)
	}
	if err := durable.CreateFile(path, append(data, '\n'), 0o600); err != nil {
		return nil, err
	}
	return Open(path)
}

// Open reads a keyring. If there is none, its error wraps fs.ErrNotExist.
func Open(path string) (*Keyring, error) {
	ring, err := open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot open keyring %s: %w", path, err)
	}
	return ring, nil
}

func open(path string) (*Keyring, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if perm := info.Mode().Perm(); perm&0o077 != 0 {
		return nil, fmt.Errorf("its mode %04o lets other users at it; run `chmod 600 %s`", perm, path)
	}
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes))
	if err != nil {
		return nil, err
	}

	var stored storedKeyring
	err = json.Unmarshal(data, &stored)
	if stored.Version > formatVersion {
		return nil, fmt.Errorf("it has format version %d, and this program knows only %d; upgrade Bulkhead", stored.Version, formatVersion)
	}
	// The decoder's error stays out of the message, since it may quote a key.
	if err != nil || stored.Version != formatVersion {
		return nil, errors.New("it is damaged or not a keyring; restore it from a backup")
	}
	ring, err := load(stored)
	if err != nil {
		return nil, fmt.Errorf("%w; restore it from a backup", err)
	}
	return ring, nil
}

func load(stored storedKeyring) (*Keyring, error) {
	ring := &Keyring{active: stored.Active, keys: map[string]cipher.AEAD{}}
	for _, key := range stored.Keys {
		if key.ID == "" || ring.keys[key.ID] != nil {
			return nil, fmt.Errorf("key id %q is empty or repeated", key.ID)
		}
		if len(key.Secret) != keyBytes {
			return nil, fmt.Errorf("key %q has %d bytes, not %d", key.ID, len(key.Secret), keyBytes)
		}
		block, err := aes.NewCipher(key.Secret)
		if err != nil {
			return nil, err
		}
		if ring.keys[key.ID], err = cipher.NewGCMWithRandomNonce(block); err != nil {
			return nil, err
		}
	}
	if ring.keys[ring.active] == nil {
		return nil, fmt.Errorf("its active key %q is missing", ring.active)
	}
	return ring, nil
}

// Seal encrypts with AES-256-GCM. The result unseals only for the same purpose, so one secret
// cannot be put in the place of another. It is random, so seal before proposing a command, not in the FSM.
func (k *Keyring) Seal(purpose string, plaintext []byte) (keyID string, ciphertext []byte) {
	return k.active, k.keys[k.active].Seal(nil, nil, plaintext, []byte(purpose))
}

// Unseal reverses [Keyring.Seal].
func (k *Keyring) Unseal(purpose, keyID string, ciphertext []byte) ([]byte, error) {
	key, ok := k.keys[keyID]
	if !ok {
		return nil, fmt.Errorf("cannot unseal %s: the keyring has no key %q; restore the keyring that belongs to this data", purpose, keyID)
	}
	plaintext, err := key.Open(nil, nil, ciphertext, []byte(purpose))
	if err != nil {
		return nil, fmt.Errorf("cannot unseal %s: it is damaged, or was sealed for another purpose", purpose)
	}
	return plaintext, nil
}
