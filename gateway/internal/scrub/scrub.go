// Package scrub removes secrets from what an origin sends back.
//
// Each byte of a secret becomes an asterisk, so lengths and the framing of any protocol stay right.
package scrub

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"html"
	"math"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

const (
	mask = '*'
	// minEncodedBytes keeps the stump that is left of a tiny secret's base64 from matching everywhere.
	minEncodedBytes = 6
	// usual are the bytes that most tokens are made of.
	usual = `abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.~+/=%\`
)

var percentEscape = regexp.MustCompile(`%[0-9A-F]{2}`)

// Secret is a value in each of the spellings that an origin is likely to echo it in.
type Secret struct {
	forms             [][]byte
	shortest, longest int
	// alphabet holds the bytes of the forms, and the usual ones, so that it says little of the secret.
	alphabet [256]bool
}

// NewSecret prepares a value once, for any number of replies.
func NewSecret(value string) *Secret {
	quoted := jsonEscaped(value, false)
	forms := []string{value, quoted, jsonEscaped(value, true), strings.ReplaceAll(quoted, "/", `\/`), html.EscapeString(value)}
	query := url.QueryEscape(value)
	component := strings.ReplaceAll(query, "+", "%20")
	for _, escaped := range []string{query, component, strings.ReplaceAll(component, "%2F", "/"), url.PathEscape(value)} {
		forms = append(forms, escaped, percentEscape.ReplaceAllStringFunc(escaped, strings.ToLower))
	}
	digits := hex.EncodeToString([]byte(value))
	for _, encoded := range append(base64Forms(value), digits, strings.ToUpper(digits)) {
		if len(encoded) >= minEncodedBytes {
			forms = append(forms, encoded)
		}
	}

	secret := &Secret{shortest: math.MaxInt}
	slices.Sort(forms)
	for _, form := range slices.Compact(forms) {
		if form == "" {
			continue
		}
		secret.forms = append(secret.forms, []byte(form))
		secret.shortest, secret.longest = min(secret.shortest, len(form)), max(secret.longest, len(form))
	}
	for _, b := range []byte(usual + strings.Join(forms, "")) {
		secret.alphabet[b] = true
	}
	return secret
}

func jsonEscaped(value string, forHTML bool) string {
	var quoted strings.Builder
	encoder := json.NewEncoder(&quoted)
	encoder.SetEscapeHTML(forHTML)
	_ = encoder.Encode(value) // Any string can be encoded.
	return strings.TrimSuffix(strings.TrimPrefix(quoted.String(), `"`), "\"\n")
}

// base64Forms finds the value inside any longer text that was encoded, such as Basic's "user:value".
// It can begin at three offsets in a group. The characters at each end depend on its neighbours too.
func base64Forms(value string) []string {
	var forms []string
	for offset := range 3 {
		text := append(make([]byte, offset), value...)
		first, last := (offset*8+5)/6, len(text)*8/6
		if first >= last {
			continue
		}
		standard := base64.RawStdEncoding.EncodeToString(text)[first:last]
		forms = append(forms, standard, base64.RawURLEncoding.EncodeToString(text)[first:last],
			url.QueryEscape(standard), strings.ReplaceAll(standard, "/", `\/`))
	}
	return forms
}

// Scrubber cleans one reply. It is not for concurrent use.
type Scrubber struct {
	secrets []*Secret
	// reach is how many bytes of a secret can have come without all of it having come.
	reach int
	// shortest is the length of the shortest spelling of any secret.
	shortest int
	found    bool
}

// New returns a scrubber for the secrets.
func New(secrets ...*Secret) *Scrubber {
	s := &Scrubber{secrets: secrets, shortest: math.MaxInt}
	for _, secret := range secrets {
		s.reach, s.shortest = max(s.reach, secret.longest-1), min(s.shortest, secret.shortest)
	}
	return s
}

// Found reports whether anything has been removed.
func (s *Scrubber) Found() bool { return s.found }

// String returns text without the secrets.
func (s *Scrubber) String(text string) string {
	if len(text) < s.shortest {
		return text
	}
	out := []byte(text)
	s.mask([]byte(text), out)
	return string(out)
}

// Header cleans the values of a header or trailer, and drops a field that has a secret in its name.
func (s *Scrubber) Header(header http.Header) {
	for name, values := range header {
		if s.inName(name) {
			s.found = true
			delete(header, name)
			continue
		}
		for i, value := range values {
			values[i] = s.String(value)
		}
	}
}

// inName ignores case, which a field's name does not keep.
func (s *Scrubber) inName(name string) bool {
	if len(name) < s.shortest {
		return false
	}
	text := []byte(name)
	for _, secret := range s.secrets {
		for _, form := range secret.forms {
			for at := 0; at+len(form) <= len(text); at++ {
				if bytes.EqualFold(text[at:at+len(form)], form) {
					return true
				}
			}
		}
	}
	return false
}

// mask looks for secrets in text, and covers them in out, which stands for the last len(out) bytes of it.
func (s *Scrubber) mask(text, out []byte) {
	gone := len(text) - len(out)
	for _, secret := range s.secrets {
		start := secret.firstLongWord(text)
		for _, form := range secret.forms {
			for from, covered := start, gone; ; from++ {
				at := bytes.Index(text[from:], form)
				if at < 0 {
					break
				}
				from += at
				for covered = max(covered, from); covered < from+len(form); covered++ {
					out[covered-gone], s.found = mask, true
				}
			}
		}
	}
}

// firstLongWord returns the first place at which a form could begin, or len(text). Most text has no run
// of the alphabet that is long enough, which shows from a few of its bytes.
func (s *Secret) firstLongWord(text []byte) int {
	for start := 0; s.shortest <= len(text)-start; {
		word := start + s.shortest
		for word > start && s.alphabet[text[word-1]] {
			word--
		}
		if word == start {
			return start
		}
		start = word
	}
	return len(text)
}
