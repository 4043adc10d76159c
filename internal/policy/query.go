package policy

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

var queryKeyPattern = regexp.MustCompile(`^[A-Za-z0-9_$][A-Za-z0-9_$.:\[\]-]{0,127}$`)

// A queryKey is one key that a tool lists.
type queryKey struct {
	name     string
	value    pattern
	optional bool // "*" or "**"
	anything bool // "**": any bytes, any number of times
}

// A queryPattern is sorted by key.
type queryPattern []queryKey

// ValidateQuery checks a tool's query.
func ValidateQuery(query map[string]string) error {
	_, err := parseQueryPattern(query)
	return err
}

func parseQueryPattern(query map[string]string) (queryPattern, error) {
	var keys queryPattern
	alike := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		text, folded := query[name], foldKey(name)
		key := queryKey{name: name, optional: text == anyName || text == anyRest, anything: text == anyRest}
		if key.anything {
			text = anyName
		}
		var ok bool
		key.value, ok = parsePattern(text)
		switch {
		case !queryKeyPattern.MatchString(name):
			return nil, fmt.Errorf("%s is not a key; use letters, digits and _$.:[]-", spell.Quote(name))
		case overridesByQuery(name):
			return nil, fmt.Errorf("the key %q makes servers take a request for another method or path; remove it, and add a tool for what is meant", name)
		case alike[folded] != "":
			return nil, fmt.Errorf("some servers read %q and %q as one key; remove one", alike[folded], name)
		case !ok:
			return nil, fmt.Errorf(`%s has the malformed pattern %s; give it at most one "*", "{param}" or "{this,that}"`, name, spell.Quote(text))
		case !isPlainValue(text):
			return nil, fmt.Errorf(`%s has a character that servers read in different ways; write its value unencoded and without &;#%%, or write "**"`, name)
		}
		alike[folded] = name
		keys = append(keys, key)
	}
	return keys, nil
}

// foldKey is the key as the laxest server sees it: ASP.NET ignores case, PHP reads a dot as an
// underscore, and Rack reads a[] as a.
func foldKey(key string) string {
	return strings.NewReplacer(".", "_", "[]", "").Replace(strings.ToLower(key))
}

// isPlainValue reports whether a value stays one value if it is decoded or folded once more.
func isPlainValue(value string) bool {
	return utf8.ValidString(value) && !strings.ContainsFunc(norm.NFKC.String(value), func(r rune) bool {
		return unicode.IsControl(r) || strings.ContainsRune("&;#%", r)
	})
}

// check's errors are predicates about the tool. They show no value, which may be a secret.
func (q queryPattern) check(pairs []pair, params map[string]string) error {
	seen := make([]bool, len(q))
	for _, p := range pairs {
		i := slices.IndexFunc(q, func(key queryKey) bool { return key.name == p.key })
		switch {
		case i < 0:
			return fmt.Errorf("does not allow the query key %s", spell.Quote(p.key))
		case q[i].anything:
		case seen[i]:
			return fmt.Errorf("allows the query key %q only once", p.key)
		case !isPlainValue(p.value):
			return fmt.Errorf("allows no control character and none of &;#%% in the value of %q", p.key)
		case !q[i].matches(p, params):
			return fmt.Errorf("allows only %s=%s", p.key, q[i].value.describe(params))
		}
		seen[i] = true
	}
	for i, key := range q {
		if !seen[i] && !key.optional {
			return fmt.Errorf("needs %s=%s in the query", key.name, key.value.describe(params))
		}
	}
	return nil
}

func (k queryKey) matches(p pair, params map[string]string) bool {
	if k.optional {
		return true
	}
	hole, ok := k.value.hole(p.value)
	if _, err := decode(p.rawValue); err != nil || !ok {
		return false
	}
	switch {
	case k.value.wild:
		return hole != ""
	case k.value.param != "":
		return hole == params[k.value.param]
	case k.value.choices != nil:
		return slices.Contains(k.value.choices, hole)
	}
	return hole == ""
}

// describe puts the keys that may be left out in brackets: "?state=open[&page=*]".
func (q queryPattern) describe(params map[string]string) string {
	var required, optional []string
	for _, key := range q {
		if text := key.name + "=" + key.value.describe(params); key.optional {
			optional = append(optional, text)
		} else {
			required = append(required, text)
		}
	}
	text, next := "", "?"
	if len(required) > 0 {
		text, next = next+strings.Join(required, "&"), "&"
	}
	if len(optional) > 0 {
		text += "[" + next + strings.Join(optional, "&") + "]"
	}
	return text
}
