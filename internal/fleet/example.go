package fleet

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

const (
	maxExamples      = 64
	maxExampleParams = 16
)

// checkExamples puts a sound destination's examples to the matcher. It asks as of the beginning of
// time, so that a file does not become invalid when a destination expires.
func checkExamples(at site, d *pb.Destination, origin policy.Origin) {
	if len(d.Expect) == 0 || !at.atMost(len(d.Expect), maxExamples) {
		return
	}
	timeless := &pb.Destination{Name: d.Name, Url: d.Url, Tools: slices.SortedFunc(slices.Values(d.Tools), compareTools)}
	compiled, err := policy.Compile(timeless)
	if !at.check(err) {
		return
	}
	tools := toolNames(d)
	for i, example := range d.Expect {
		at := at.index(i)
		checkKnownFields(at, example)
		request, ok := normalizeExample(at, example, origin)
		if !ok {
			continue
		}
		allowance, denial := compiled.Ask(policy.Subject{User: example.User, Params: example.Params, Tools: tools}, request)
		switch {
		case example.Allow != "" && denial != nil:
			at.failf("%s should be allowed, but is %v; change the tools or the example", spell.Quote(example.Allow), denial)
		case example.Deny != "" && denial == nil:
			at.failf("%s should be denied, but tool %s allows it; narrow the tool or change the example", spell.Quote(example.Deny), allowance.Tool)
		}
	}
}

// normalizeExample is strict about form, since a mistyped request would be denied and so seem to pass.
func normalizeExample(at site, example *pb.Example, origin policy.Origin) (policy.Question, bool) {
	line := &example.Allow
	if example.Allow == "" {
		line = &example.Deny
	}
	words := strings.Fields(*line)
	known := methods
	if origin.Scheme == policy.SchemeTCP {
		known = []string{policy.MethodConnect}
	}
	switch {
	case (example.Allow == "") == (example.Deny == ""):
		at.failf(`needs one request; write "allow: GET /path" or "deny: GET /path", each in an item of its own`)
	case !isPlainText(strings.Join(words, " ")) || !isPlainText(example.User):
		at.failf("has a control character, or more than %d bytes; percent-encode it, or shorten it", maxTextBytes)
	case !at.atMost(len(example.Params), maxExampleParams) || !checkExampleParams(at.field("params"), example.Params):
	case len(words) != 2 || !slices.Contains(known, strings.ToUpper(words[0])):
		at.failf("%s is not a request; write a method and a path or URL, as in %q", spell.Quote(*line), sampleRequest(origin))
	case origin.IsWildcard() && strings.HasPrefix(words[1], "/"):
		at.failf("%s does not say which host; write a URL, as in %q", spell.Quote(*line), sampleRequest(origin))
	default:
		method, url := strings.ToUpper(words[0]), words[1]
		*line = method + " " + url
		if strings.HasPrefix(url, "/") {
			url = origin.String() + url
		}
		question, err := policy.ParseQuestion(method, url)
		return question, at.check(err)
	}
	return policy.Question{}, false
}

func checkExampleParams(at site, params map[string]string) bool {
	for name, value := range params {
		if !isPlainText(name) || !isPlainText(value) {
			at.failf("has a control character, or more than %d bytes; use plain text", maxTextBytes)
			return false
		}
	}
	return true
}

func sampleRequest(origin policy.Origin) string {
	url := strings.Replace(origin.String(), "*", "a", 1)
	switch {
	case origin.Scheme == policy.SchemeTCP:
		return fmt.Sprint(policy.MethodConnect, " ", url)
	case origin.IsWildcard():
		return "GET " + url + "/path"
	}
	return "GET /path"
}
