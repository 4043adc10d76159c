package policy

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const (
	maxTargetBytes = 8 << 10

	// Beside letters and digits, a name may have these, which no server takes for a separator.
	namePunctuation = "-._~!$&'()+,=:@"
	encodedSlash    = "%2f"
)

// extras are what a name may hold only if its tool says so.
type extras uint8

const (
	hasSpace extras = 1 << iota
	hasUnicode
)

// A target is a request's path and query, in a spelling that every origin splits alike.
type target struct {
	rawPath       string
	names         []name
	trailingSlash bool
	query         []pair
}

// A name is the text between two slashes.
type name struct {
	raw    string
	joined bool // the slash before it is encoded, as in npm's /@scope%2fname
	extras extras
}

// A pair is one key of a query.
type pair struct{ key, rawValue, value string }

// parseTarget's errors start with "target", "path" or "query".
func parseTarget(raw string) (t target, err error) {
	switch {
	case len(raw) > maxTargetBytes:
		return t, fmt.Errorf("target has %d bytes; use at most %d", len(raw), maxTargetBytes)
	case !strings.HasPrefix(raw, "/"):
		return t, errors.New(`target is not a path; start it with "/", and name the host only in the Host header`)
	case strings.ContainsFunc(raw, func(r rune) bool { return r <= ' ' || r > '~' || r == '#' }):
		return t, errors.New(`target has a space, a "#" or a byte that is not printable ASCII`)
	}
	var query string
	t.rawPath, query, _ = strings.Cut(raw, "?")
	t.names, t.trailingSlash = splitPath(t.rawPath)
	for i, n := range t.names {
		if t.names[i].extras, err = checkName(n.raw); err != nil {
			return t, fmt.Errorf("path %w, which servers read in different ways", err)
		}
	}
	if t.query, err = parseQuery(query); err != nil {
		return t, fmt.Errorf("query %w, which servers read in different ways", err)
	}
	return t, nil
}

// splitPath cuts an absolute path, or the pattern of one, at its plain and encoded slashes.
func splitPath(path string) (names []name, trailingSlash bool) {
	path, trailingSlash = strings.CutSuffix(path, "/")
	if path == "" {
		return nil, trailingSlash
	}
	names = make([]name, 0, strings.Count(path, "/"))
	for segment := range strings.SplitSeq(strings.ReplaceAll(path[1:], "%2F", encodedSlash), "/") {
		joined := false
		for raw := range strings.SplitSeq(segment, encodedSlash) {
			names, joined = append(names, name{raw: raw, joined: joined}), true
		}
	}
	return names, trailingSlash
}

// checkName accepts only what stays one name however often it is decoded, trimmed or folded.
func checkName(raw string) (found extras, err error) {
	text, err := decode(raw)
	if err != nil {
		return 0, err
	}
	for _, r := range text {
		switch {
		case isAlphanumeric(r) || strings.ContainsRune(namePunctuation, r):
		case r == ' ':
			found |= hasSpace
		case r >= utf8.RuneSelf && isPlainLetter(r):
			found |= hasUnicode
		default:
			return 0, fmt.Errorf("has the character %+q", r)
		}
	}
	// Windows drops trailing dots and spaces, and what follows a colon; some servers read "+" as a
	// space, and some strip accents.
	stem, _, _ := strings.Cut(text, ":")
	stem = strings.TrimLeftFunc(stem, func(r rune) bool { return strings.ContainsRune(". +", r) || unicode.IsMark(r) })
	switch {
	case text == "":
		return 0, errors.New("has an empty segment")
	case stem == "" || strings.HasPrefix(text, ".."):
		return 0, fmt.Errorf("has the dot segment %s", spell.Quote(raw))
	case strings.HasSuffix(text, ".") || strings.TrimSpace(text) != text:
		return 0, fmt.Errorf("has a dot or a space at the edge of %s", spell.Quote(raw))
	}
	return found, nil
}

// decode undoes percent-encoding, but not where no client needs it: there it only serves to disguise.
func decode(raw string) (string, error) {
	text, err := url.PathUnescape(raw)
	if err != nil || !utf8.ValidString(text) {
		return "", errors.New("has a malformed escape")
	}
	for i := range len(raw) {
		if raw[i] != '%' {
			continue
		}
		escape := raw[i : i+3]
		if c, _ := url.PathUnescape(escape); isAlphanumeric(rune(c[0])) || strings.ContainsAny(c, "-._") {
			return "", fmt.Errorf("has %s in place of %q", escape, c)
		}
	}
	return text, nil
}

func isAlphanumeric(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
}

// isPlainLetter reports whether r is visible, part of a word, and no other character's look-alike.
func isPlainLetter(r rune) bool {
	return unicode.In(r, unicode.L, unicode.M, unicode.Nd) &&
		!unicode.In(r, unicode.Other_Default_Ignorable_Code_Point, unicode.Variation_Selector) &&
		norm.NFKC.IsNormalString(string(r))
}

func parseQuery(query string) ([]pair, error) {
	if query == "" {
		return nil, nil
	}
	if i := strings.IndexAny(query, ";?"); i >= 0 {
		return nil, fmt.Errorf("has a %q that is not encoded", query[i:i+1])
	}
	var pairs []pair
	for field := range strings.SplitSeq(query, "&") {
		rawKey, rawValue, _ := strings.Cut(field, "=")
		key, err := decode(rawKey)
		if err != nil {
			return nil, err
		}
		value, err := url.QueryUnescape(rawValue)
		switch {
		case err != nil:
			return nil, errors.New("has a malformed escape")
		case key == "":
			return nil, errors.New("has an empty key")
		}
		pairs = append(pairs, pair{key: key, rawValue: rawValue, value: value})
	}
	return pairs, nil
}
