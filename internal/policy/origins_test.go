package policy

import (
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode"

	"golang.org/x/text/unicode/norm"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// A step is one thing that some server does to a path or a query. These are models, written from
// the servers' known habits and sharing no code with the matcher.
type step func(string) string

func replacing(pattern string, with func(string) string) step {
	re := regexp.MustCompile(pattern)
	return func(s string) string { return re.ReplaceAllStringFunc(s, with) }
}

func removing(pattern string) step { return replacing(pattern, func(string) string { return "" }) }

func hexadecimal(s string) uint64 {
	n, _ := strconv.ParseUint(s, 16, 32) // The patterns admit only hexadecimal digits.
	return n
}

var (
	unescape        = replacing(`%[[:xdigit:]]{2}`, func(s string) string { return string([]byte{byte(hexadecimal(s[1:]))}) })
	unescapeWide    = replacing(`%u[[:xdigit:]]{4}`, func(s string) string { return string(rune(hexadecimal(s[2:]))) })
	dropParams      = removing(`;[^/]*`)
	dropStreams     = removing(`:[^/]*`)
	dropControls    = removing(`[\x00-\x1f]`)
	cutAtNUL        = removing(`(?s)\x00.*`)
	cutAtQuery      = removing(`(?s)[?#].*`)
	plusAsSpace     = strings.NewReplacer("+", " ").Replace
	backslashes     = strings.NewReplacer(`\`, "/", "\u00a5", "/", "\u2215", "/", "\u2044", "/").Replace
	acceptOverlong  = strings.NewReplacer("\xc0\xae", ".", "\xc0\xaf", "/", "\xc1\x9c", `\`, "\xc0\xa6", "&").Replace
	trimSegmentEnds = replacing(`[^/]+`, func(s string) string {
		if s = strings.TrimSpace(s); s == ".." {
			return s
		}
		return strings.TrimRight(s, ". ")
	})
)

func foldUnicode(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.In(r, unicode.M, unicode.Cf) {
			return -1
		}
		return r
	}, norm.NFKD.String(s))
}

var (
	steps = []step{
		unescape, unescapeWide, dropParams, dropStreams, dropControls, cutAtNUL, cutAtQuery, plusAsSpace,
		backslashes, acceptOverlong, trimSegmentEnds, foldUnicode, strings.ToLower, path.Clean,
	}
	models = map[string][]step{
		"a router that does not decode": {cutAtQuery},
		"nginx":                         {cutAtQuery, unescape},
		"a browser's URL parser":        {dropControls, backslashes, cutAtQuery},
		"a servlet container":           {dropParams, unescape},
		"a proxy before a servlet":      {unescape, dropParams, unescape},
		"a chain of decoding proxies":   {unescape, cutAtQuery, unescape, cutAtQuery, unescape, dropControls, backslashes},
		"IIS":                           {unescapeWide, unescape, acceptOverlong, backslashes, dropStreams, trimSegmentEnds},
		"a server in C":                 {unescape, cutAtNUL},
		"one that drops NUL":            {unescape, dropControls},
		"an object store":               {plusAsSpace, unescape, trimSegmentEnds},
		"one that folds Unicode":        {unescape, foldUnicode, strings.ToLower},
		"a router that cuts at ;":       {removing(`(?s);.*`)},
	}
)

func read(s string, model []step) string {
	for _, step := range model {
		s = step(s)
	}
	return s
}

// meant is what each tool of the modelled destination is meant to reach, once a server has resolved the path.
var meant = map[string]*regexp.Regexp{
	"read":    regexp.MustCompile(`^/tickets/41$`),
	"below":   regexp.MustCompile(`^/tickets/41(/[^/]+)*$`),
	"profile": regexp.MustCompile(`^/users/[^/]+/profile$`),
	"scoped":  regexp.MustCompile(`^/@[^/]*(/[^/]+)?$`),
	"find":    regexp.MustCompile(`^/find$`),
}

func modelled(t testing.TB) *fixture {
	wide := []string{AllowSpaces, AllowUnicode}
	return newFixture(t, "https://a.test",
		&pb.Tool{Name: "read", Method: "GET", Path: "/tickets/{ticket}"},
		&pb.Tool{Name: "below", Method: "GET", Path: "/tickets/{ticket}/**", AllowInPath: wide},
		&pb.Tool{Name: "profile", Method: "GET", Path: "/users/*/profile", AllowInPath: wide},
		&pb.Tool{Name: "scoped", Method: "GET", Path: "/@*%2f*"},
		&pb.Tool{Name: "find", Method: "GET", Path: "/find", Query: map[string]string{"ticket": "{ticket}", "q": "*"}})
}

// ticketsIn returns every value that a lax server could take for the key "ticket".
func ticketsIn(query string, model []step) (values []string) {
	query, _, _ = strings.Cut(read(query, model), "#")
	for _, field := range strings.FieldsFunc(query, func(r rune) bool { return r == '&' || r == ';' }) {
		key, value, _ := strings.Cut(field, "=")
		if key, _, _ = strings.Cut(unescape(plusAsSpace(key)), "["); strings.EqualFold(strings.TrimSpace(key), "ticket") {
			values = append(values, unescape(plusAsSpace(value)))
		}
	}
	return values
}

var queryModels = [][]step{nil, {unescape}, {unescape, unescape, cutAtNUL}, {unescapeWide, unescape, acceptOverlong, foldUnicode}}

// checkAgainstOrigins fails if the target is allowed and some origin would read it as something else.
func (f *fixture) checkAgainstOrigins(t *testing.T, target string, another []step) (allowed bool) {
	t.Helper()
	allowance, denial := f.send(Request{Target: target})
	if denial != nil {
		return false
	}
	rawPath, query, _ := strings.Cut(allowance.Target, "?")
	check := func(origin string, model []step) {
		if got := path.Clean(read(rawPath, model)); !meant[allowance.Tool].MatchString(got) {
			t.Fatalf("tool %s allows %q, which %s reads as %q", allowance.Tool, target, origin, got)
		}
	}
	check("a made-up origin", another)
	for origin, model := range models {
		check(origin, model)
	}
	if u, err := url.ParseRequestURI(allowance.Target); err != nil || u.RequestURI() != allowance.Target {
		t.Fatalf("net/url would not pass %q on as it is: %v, %v", target, u, err)
	}
	for _, model := range queryModels {
		if got := ticketsIn(query, model); allowance.Tool == "find" && !slices.Equal(got, []string{"41"}) {
			t.Fatalf("%q is allowed, and can be read as asking for tickets %q", target, got)
		}
	}
	return true
}

// Without this, models that noticed nothing would pass the tests below.
func TestModelsFallForEveryEscape(t *testing.T) {
	for _, target := range escapes {
		fooled := false
		for _, model := range models {
			got := path.Clean(read(target, model))
			fooled = fooled || got == "/tickets/42" || got == "/tickets"
		}
		if !fooled {
			t.Errorf("no model reads %q as another ticket or the list", target)
		}
	}
}

func TestNoMixOfTrickyPiecesEscapes(t *testing.T) {
	pieces := strings.Fields(`a . / + : ; % %2e %2f %5c %25 %20 %00 %3f %26 & ticket=42 %cc%81 %e2%80%a5`)
	f, allowed := modelled(t), 0
	for _, a := range pieces {
		for _, b := range pieces {
			for _, c := range pieces {
				for _, template := range []string{"/tickets/41/_/42", "/users/_/profile", "/find?q=_&ticket=41"} {
					if f.checkAgainstOrigins(t, strings.Replace(template, "_", a+b+c, 1), nil) {
						allowed++
					}
				}
			}
		}
	}
	if allowed == 0 {
		t.Error("nothing was allowed, so nothing was checked")
	}
}

func FuzzAllowedTargetsMeanOneThing(f *testing.F) {
	for i, target := range append([]string{
		"/tickets/41", "/tickets/41/a%20b/%C3%A9.txt/", "/users/a+b:c/profile", "/@types%2fnode", "/find?ticket=41&q=a%2Fb", "/find?q=%26ticket=42&ticket=41",
	}, escapes...) {
		f.Add(target, []byte{0, byte(i), byte(i / 2)})
	}
	fixture := modelled(f)
	f.Fuzz(func(t *testing.T, target string, recipe []byte) {
		var another []step
		for _, i := range recipe[:min(len(recipe), 8)] {
			another = append(another, steps[int(i)%len(steps)])
		}
		// The fuzzer would seldom find a tool's fixed text by itself.
		for _, template := range []string{"_", "/tickets/41/_", "/users/_/profile", "/@_", "/find?ticket=41&q=_", "/find?_&ticket=41"} {
			fixture.checkAgainstOrigins(t, strings.Replace(template, "_", target, 1), another)
		}
	})
}

func FuzzParamsStayInTheirSegment(f *testing.F) {
	for _, value := range []string{"41", "a@b.test", "", "..", "*", "41/../42", "+", ".:a"} {
		f.Add(value, value)
		f.Add(value, "42")
	}
	fixture := newFixture(f, "https://a.test", get("/tickets/{ticket}/notes"))
	shape := regexp.MustCompile(`^/tickets/[^/*,]+/notes$`)
	f.Fuzz(func(t *testing.T, value, sent string) {
		fixture.Params["ticket"] = value
		target := "/tickets/" + sent + "/notes"
		if _, denial := fixture.send(Request{Target: target}); denial != nil {
			return
		}
		if unescape(sent) != value {
			t.Fatalf("ticket %q allows %q", value, target)
		}
		for origin, model := range models {
			if got := path.Clean(read(target, model)); !shape.MatchString(got) {
				t.Fatalf("ticket %q allows %q, which %s reads as %q", value, target, origin, got)
			}
		}
	})
}

// A pattern that is accepted must be of use: it allows the plainest request that it describes.
func FuzzPatterns(f *testing.F) {
	for _, path := range []string{"/", "/**", "/a/*/", "/@*%2f*", "/{ticket}.json/**", "/{a,b}/*:c", "/a/../b", "/{"} {
		f.Add(path, "key", "{open,closed}")
		f.Add(path, "a[b]", "x-*")
	}
	hole := regexp.MustCompile(`\{([^,}]*)(,[^}]*)?\}`)
	f.Fuzz(func(t *testing.T, path, key, value string) {
		tool := &pb.Tool{Name: "a", Method: "GET", Path: path, Query: map[string]string{key: value}}
		if len(path+value) > 1024 || ValidatePath(path) != nil || ValidateQuery(tool.Query) != nil {
			return
		}
		fixture := newFixture(t, "https://a.test", tool)
		fill := func(pattern string) string {
			return hole.ReplaceAllStringFunc(strings.ReplaceAll(pattern, "*", "x"), func(s string) string {
				parts := hole.FindStringSubmatch(s)
				if parts[2] != "" {
					return parts[1]
				}
				fixture.Params[parts[1]] = "x"
				return "x"
			})
		}
		fixture.expect(t, "", Request{Target: fill(path) + "?" + key + "=" + url.QueryEscape(fill(value))})
	})
}
