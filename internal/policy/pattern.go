package policy

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const (
	anyName = "*"
	anyRest = "**"
)

var (
	// A pattern is text around at most one hole.
	patternParts = regexp.MustCompile(`^([^*{}]*)(?:(\*|\{[^*{}]+\})([^*{}]*))?$`)
	paramName    = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_-]{0,62}$`)
)

// A param's value has nothing that a server could take for a list, a glob or a path.
func usableParam(value string) bool {
	_, err := checkName(value)
	return err == nil && !strings.ContainsFunc(value, func(r rune) bool { return !isAlphanumeric(r) && !strings.ContainsRune("._~@+:-", r) })
}

// A pattern stands for one name of a path, or for one value of a query. At most one of wild, param
// and choices is set; with none, the pattern is its prefix.
type pattern struct {
	prefix, suffix string
	wild           bool     // *
	param          string   // {ticket}
	choices        []string // {open,closed}
}

func parsePattern(text string) (p pattern, ok bool) {
	parts := patternParts.FindStringSubmatch(text)
	if parts == nil {
		return p, false
	}
	p.prefix, p.suffix = parts[1], parts[3]
	switch hole := strings.Trim(parts[2], "{}"); {
	case hole == "":
	case hole == anyName:
		p.wild = true
	case strings.Contains(hole, ","):
		p.choices = strings.Split(hole, ",")
	case paramName.MatchString(hole):
		p.param = hole
	default:
		return p, false
	}
	return p, true
}

// hole returns what text has between the pattern's prefix and suffix.
func (p pattern) hole(text string) (string, bool) {
	text, hasPrefix := strings.CutPrefix(text, p.prefix)
	text, hasSuffix := strings.CutSuffix(text, p.suffix)
	return text, hasPrefix && hasSuffix
}

// samples are texts that the pattern matches, one for each of its choices.
func (p pattern) samples() []string {
	holes := []string{""}
	if p.wild || p.param != "" {
		holes = []string{"x"}
	} else if p.choices != nil {
		holes = slices.Clone(p.choices)
	}
	for i, hole := range holes {
		holes[i] = p.prefix + hole + p.suffix
	}
	return holes
}

// describe spells the pattern with the session's own param filled in.
func (p pattern) describe(params map[string]string) string {
	var hole string
	switch {
	case p.wild:
		hole = anyName
	case p.param != "":
		hole = params[p.param]
	case p.choices != nil:
		hole = "{" + strings.Join(p.choices, ",") + "}"
	}
	return p.prefix + hole + p.suffix
}

type segment struct {
	pattern
	joined bool // as a name is
}

type pathPattern struct {
	segments      []segment
	trailingSlash bool
	rest          bool // "/**" follows the segments
}

// ValidatePath checks a tool's path. Its errors are predicates: "has a dot segment; ...".
func ValidatePath(path string) error {
	_, err := parsePathPattern(path)
	return err
}

func parsePathPattern(path string) (p pathPattern, err error) {
	switch {
	case !strings.HasPrefix(path, "/"):
		return p, errors.New(`is not an absolute path; start it with "/"`)
	case strings.ContainsAny(path, "?#"):
		return p, errors.New("has a query or fragment; give only the path, and list the keys under query")
	}
	if p.rest = strings.HasSuffix(path, "/"+anyRest); p.rest {
		path = strings.TrimSuffix(path, anyRest)
	}
	var names []name
	names, p.trailingSlash = splitPath(path)
	for _, n := range names {
		parsed, err := parseSegment(n.raw)
		if err != nil {
			return p, err
		}
		p.segments = append(p.segments, segment{pattern: parsed, joined: n.joined})
	}
	return p, nil
}

func parseSegment(text string) (pattern, error) {
	p, ok := parsePattern(text)
	switch {
	case text == "":
		return p, errors.New("has an empty segment; use single slashes")
	case text == anyRest:
		return p, errors.New(`goes on after "**"; put it last, after a plain slash, or use "*" for one segment`)
	case strings.Contains(text, "%"):
		return p, errors.New(`is percent-encoded; write the character itself, or "*" for that segment`)
	case strings.Trim(text, ".") == "":
		return p, errors.New("has a dot segment; write the path that it leads to")
	case !ok:
		return p, fmt.Errorf(`has the malformed pattern %s; give a segment at most one "*", "{param}" or "{this,that}"`, spell.Quote(text))
	}
	for _, sample := range p.samples() {
		if found, err := checkName(sample); err != nil || found != 0 {
			return p, fmt.Errorf(`has a character in %s that servers read in different ways; write "*" for that segment`, spell.Quote(text))
		}
	}
	return p, nil
}

func (p pathPattern) matches(t target, params map[string]string, allowed extras) bool {
	switch extra := len(t.names) - len(p.segments); {
	case extra < 0, extra > 0 && !p.rest, extra == 0 && t.trailingSlash != p.trailingSlash:
		return false
	}
	for i, n := range t.names {
		s := segment{pattern: pattern{wild: true}}
		if i < len(p.segments) {
			s = p.segments[i]
		}
		if n.joined != s.joined || n.extras&^allowed != 0 || !s.matches(n.raw, params) {
			return false
		}
	}
	return true
}

// matches compares the pattern's own text undecoded, as a router that does not decode would.
func (s segment) matches(raw string, params map[string]string) bool {
	hole, ok := s.hole(raw)
	switch {
	case !ok:
		return false
	case s.choices != nil:
		return slices.Contains(s.choices, hole)
	case !s.wild && s.param == "":
		return hole == ""
	}
	text, err := decode(hole)
	if err != nil || text == "" {
		return false
	}
	// Without a usable param the request still belongs to this tool, which refuses it and says why.
	return s.wild || text == params[s.param] || !usableParam(params[s.param])
}

func (p pathPattern) describe(params map[string]string) string {
	var b strings.Builder
	for _, s := range p.segments {
		if s.joined {
			b.WriteString(encodedSlash)
		} else {
			b.WriteByte('/')
		}
		b.WriteString(s.describe(params))
	}
	if p.trailingSlash {
		b.WriteByte('/')
	}
	if p.rest {
		b.WriteString(anyRest)
	}
	return b.String()
}
