package trip

import (
	"bytes"
	"crypto/sha256"
	"encoding/base32"
	"encoding/base64"
	"encoding/hex"
	"slices"
	"strings"
)

// Canary returns a session's planted credential. It opens nothing, so it can follow from the session's
// id, and nodes and gateways know it without being told.
func Canary(session string) string {
	sum := sha256.Sum256([]byte("bulkhead canary 1 " + session))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:20]))
}

// spellings are the forms in which a canary is looked for, in lower case. The longest is first.
type spellings [][]byte

func spellingsOf(canary string) spellings {
	all := spellings{[]byte(hex.EncodeToString([]byte(canary))), []byte(canary)}
	for _, code := range []struct {
		encode           func([]byte) string
		groupBytes, bits int
	}{{base64.StdEncoding.EncodeToString, 3, 6}, {base32.StdEncoding.EncodeToString, 5, 5}} {
		// Inside a longer text it can begin anywhere in a group, and the characters at its ends depend on its neighbours.
		for offset := range code.groupBytes {
			text := append(make([]byte, offset), canary...)
			first, last := (offset*8+code.bits-1)/code.bits, len(text)*8/code.bits
			all = append(all, []byte(strings.ToLower(code.encode(text)[first:last])))
		}
	}
	return all
}

// A search looks for a canary in one stream, however that is cut up.
type search struct {
	spellings spellings
	tail      []byte
}

func (s *search) finds(piece []byte) bool {
	text := append(s.tail, piece...) //nolint:gocritic // the end of text is the next tail
	for i, b := range text {
		if 'A' <= b && b <= 'Z' {
			text[i] = b - 'A' + 'a'
		}
	}
	if slices.ContainsFunc(s.spellings, func(spelling []byte) bool { return bytes.Contains(text, spelling) }) {
		s.tail = text[:0]
		return true
	}
	s.tail = slices.Delete(text, 0, max(0, len(text)-len(s.spellings[0])))
	return false
}
