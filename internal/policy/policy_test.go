package policy

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// fixture is a destination and a session for ticket 41 that has all of its tools.
type fixture struct {
	*Destination
	Subject
}

func newFixture(t testing.TB, url string, tools ...*pb.Tool) *fixture {
	t.Helper()
	f := &fixture{Subject: Subject{Params: map[string]string{"ticket": "41"}}}
	for i, tool := range tools {
		if tool.Name == "" {
			tool.Name = fmt.Sprint("tool-", i)
		}
		f.Tools = append(f.Tools, tool.Name)
	}
	var err error
	if f.Destination, err = Compile(&pb.Destination{Name: "tickets", Owner: "support", Url: url, Tools: tools}); err != nil {
		t.Fatal(err)
	}
	return f
}

func get(path string) *pb.Tool { return &pb.Tool{Method: "GET", Path: path} }

func (f *fixture) send(r Request) (Allowance, *Denial) {
	if r.Host == "" {
		r.Host = "a.test"
	}
	if r.Method == "" {
		r.Method = "GET"
	}
	return f.Check(f.Subject, r)
}

// expect takes the rule that must deny r, or "" if it must be allowed.
func (f *fixture) expect(t *testing.T, rule string, r Request) {
	t.Helper()
	allowance, denial := f.send(r)
	wantRule(t, fmt.Sprintf("%+v", r), denial, rule)
	if denial == nil && allowance.Target != r.Target {
		t.Errorf("%q would be forwarded as %q", r.Target, allowance.Target)
	}
}

func wantRule(t *testing.T, what string, denial *Denial, rule string) {
	t.Helper()
	if (denial == nil) != (rule == "") || (denial != nil && denial.Rule != rule) {
		t.Errorf("%q: got %v, want rule %q", what, denial, rule)
	}
}

func wantError(t *testing.T, what string, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%q: got error %v, want one with %q", what, err, want)
	}
}

// escapes are ways from ticket 41 to another ticket or to the list, each on some origin.
var escapes = []string{
	"/tickets/42", "/tickets", "/tickets/", "/tickets/41/..", "/tickets/41/../42", "/tickets/41/./../42",
	"/tickets/41/%2e%2e/42", "/tickets/41/.%2E/42", "/tickets/41/%252e%252e/42", "/tickets/41/%25252e%25252e/42",
	"/tickets/41%2f..%2f42", "/tickets/41%2F..%2F42", "/tickets/41%252f..%252f42", "/tickets/41/x%2f..%2f..%2f42",
	`/tickets/41\..\42`, `/tickets/41/x\..\..\42`, "/tickets/41/..%5c42", "/tickets/41/x%255c..%255c..%255c42",
	"/tickets/41/..;/42", "/tickets/41/..;x=1/42", "/tickets/41/..%3b/42", "/tickets/42;/../41", "/tickets;/41/..",
	"/tickets/41//../42", "/tickets/41/..%00/42", "/tickets/42%00/../41", "/tickets/41/.%09./42", "/tickets/41/.\t./42", "/tickets/41/.%0a./42",
	"/tickets/41/%c0%ae%c0%ae/42", "/tickets/41/x%c0%af..%c0%af..%c0%af42", "/tickets/41/%u002e%u002e/42",
	"/tickets/41/%ef%bc%8e%ef%bc%8e/42", "/tickets/41/%e2%80%a5/42", "/tickets/41/\u2025/42", "/tickets/41/x%ef%bc%8f..%ef%bc%8f..%ef%bc%8f42",
	"/tickets/41/.%cc%81.%cc%81/42", "/tickets/41/.%e2%80%8b./42",
	"/tickets/41/..%20/42", "/tickets/41/%20../42", "/tickets/41/..+/42", "/tickets/41/..::$INDEX_ALLOCATION/42", "/tickets/42.", "/tickets/42%20",
	"/tickets/42%3f/../41", "/tickets/42%23/../41", "/tickets/42#/../41", "/tickets/4%32",
}

func TestSessionForTicket41ReadsOnlyThat(t *testing.T) {
	// The second is the widest that a rule under the ticket can be.
	wide := &pb.Tool{Method: "GET", Path: "/tickets/{ticket}/**", AllowInPath: []string{AllowSpaces, AllowUnicode}}
	f := newFixture(t, "https://a.test", get("/tickets/{ticket}"), wide)
	f.expect(t, "", Request{Target: "/tickets/41"})
	f.expect(t, "", Request{Target: "/tickets/41/files/r%C3%A9sum%C3%A9%202.pdf"})

	for _, target := range append([]string{
		"", "*", "tickets/41", "https://a.test/tickets/41", "https://b.test/tickets/41", "//b.test/tickets/41", "a.test:443",
		"/tickets//41", "/./tickets/41", "/tickets/%34%31", "/tickets%2f41", "/Tickets/41", "/tickets/41.", "/tickets/41%20", "/tickets/41 ",
		"/tickets/41;42", "/tickets/41,42", "/tickets/410", "/tickets/041", "/tickets/41.json", "/tickets/41%", "/tickets/41%0d%0aX:y",
		"/tickets/%EF%BC%94%EF%BC%91", "/tickets/*", "/tickets/41/*", "/tickets/{ticket}", "/tickets/41#", "/tickets/41/" + strings.Repeat("a", maxTargetBytes),
		"/tickets/41?id=42", "/tickets/41?_method=DELETE", "/tickets/41?/../42",
	}, escapes...) {
		if allowance, denial := f.send(Request{Target: target}); denial == nil {
			t.Errorf("%q was allowed by %s", target, allowance.Tool)
		}
	}
	for _, method := range []string{"HEAD", "POST", "DELETE", "get", "GET ", "CONNECT", "TRACE"} {
		f.expect(t, RuleTool, Request{Method: method, Target: "/tickets/41"})
	}
	for _, name := range []string{
		"X-Http-Method-Override", "x-http-method", "X-Method-Override", "X_HTTP_METHOD_OVERRIDE", "X.Original.URL",
		"X-Original-Url", "X-Rewrite-Url", "X-Forwarded-Uri", "X-Forwarded-Prefix", "X-Forwarded-Host", "Forwarded",
	} {
		f.expect(t, RuleHeader, Request{Target: "/tickets/41", Header: http.Header{name: {"Host=b.test"}}})
	}
	f.expect(t, "", Request{Target: "/tickets/41", Header: http.Header{"Accept": {"*/*"}, "X-Forwarded-For": {"192.0.2.1"}}})
}

func TestHostileParamOpensNothing(t *testing.T) {
	f := newFixture(t, "https://a.test", get("/tickets/{ticket}"), &pb.Tool{Method: "GET", Path: "/find", Query: map[string]string{"id": "{ticket}"}})
	for _, value := range []string{"", ".", "..", "*", "**", "41/../42", "41/", "%2e%2e", "41%2f", "41,42", "41;", "41.", "41 ", "41?", "41&id=42", "{ticket}", "{41,42}", "+", "４１"} {
		f.Params["ticket"] = value
		for _, prefix := range []string{"/tickets/", "/find?id="} {
			if _, denial := f.send(Request{Target: prefix + value}); denial == nil {
				t.Errorf("%q was allowed", prefix+value)
			}
			f.expect(t, RuleParam, Request{Target: prefix + "42"})
		}
	}
	f.Params = nil
	f.expect(t, RuleParam, Request{Target: "/tickets/41"})
	f.expect(t, RuleParam, Request{Target: "/find?id="})

	f.Params = map[string]string{"ticket": "ana+1@a.test"}
	for target, rule := range map[string]string{
		"/tickets/ana+1@a.test": "", "/tickets/ana%2B1%40a.test": "", "/find?id=ana%2B1%40a.test": "", "/find?id=ana+1@a.test": RuleQuery,
	} {
		f.expect(t, rule, Request{Target: target})
	}
}

func TestPaths(t *testing.T) {
	for path, want := range map[string]struct{ allowed, denied string }{
		"/":                    {"/ /?", "/a //"},
		"/**":                  {"/ /a /a/ /a/b/c /.well-known/x /%7Eana /c++", "/a%2fb /a%20b /%C3%A9 /a//"},
		"/a/**":                {"/a/ /a/b /a/b/", "/a /ab /a%2fb"},
		"/simple/*/":           {"/simple/a/", "/simple/a /simple/ /simple/a/b/"},
		"/packages/*.whl":      {"/packages/a-1%212.0%2Bcpu-py3.whl /packages/a-1!2+cpu.whl", "/packages/.whl /packages/a.zip /packages/a%23.whl /packages/a%2Ewhl"},
		"/@*%2f*":              {"/@types%2fnode /@types%2Fnode", "/@types/node /-%2fwhoami /@%2fa /@a%2f /@a%2f.. /@a%2fb%2fc /@a%252fb"},
		"/p/a%2Fb/**":          {"/p/a%2fb/issues", "/p/a/b/issues /p/a%2fb%2fissues"},
		"/o/{r,r.git}/x":       {"/o/r/x /o/r.git/x", "/o/r2/x /o/r,r.git/x /o/r%2egit/x"},
		"/m/*:generate":        {"/m/a-2.5:generate", "/m/a%3Agenerate /m/:generate /m/a:delete /m/a"},
		"/t/{ticket}.json":     {"/t/41.json", "/t/41 /t/42.json /t/.json"},
		"/echo.v1.Echo/*":      {"/echo.v1.Echo/Stream", "/echo.v1.Admin/Stream"},
		"/x*0":                 {"/x10", "/x%40 /x0"},
		"/v2/*/blobs/sha256:*": {"/v2/a/blobs/sha256:ab12", "/v2/a/blobs/uploads"},
	} {
		f := newFixture(t, "https://a.test", get(path))
		for target := range strings.FieldsSeq(want.allowed) {
			f.expect(t, "", Request{Target: target})
		}
		for target := range strings.FieldsSeq(want.denied) {
			if _, denial := f.send(Request{Target: target}); denial == nil {
				t.Errorf("%s allows %s", path, target)
			}
		}
	}
}

func TestBadPatternsAreRefused(t *testing.T) {
	for path, want := range map[string]string{
		"a": "absolute", "https://a.test/a": "absolute", "/a?b": "query", "/a#b": "fragment", "/a%20b": "percent", "/%2e%2e": "percent",
		"//a": "empty segment", "//": "empty segment", "/a%2f": "empty segment", "/a/./b": "dot segment", "/..": "dot segment",
		"/**/a": "put it last", "/**/": "put it last", "/a%2f**": "put it last",
		"/a**": "malformed", "/***": "malformed", "/{}": "malformed", "/{a}{b}": "malformed", "/{a": "malformed", "/{1}": "malformed",
		"/..;/a": "character", `/a\b`: "character", "/a b": "character", "/é": "character", "/a\n": "character", "/a.": "character",
		"/{a,..}": "character", "/{a,}": "character", "/{a, b}": "character",
	} {
		wantError(t, path, ValidatePath(path), want)
	}
	for want, query := range map[string]map[string]string{
		"not a key": {"a b": "*"}, "another method": {"_method": "*"}, "method or path": {"$httpMethod": "GET"},
		"as one key": {"ticket_id": "{ticket}", "Ticket.Id": "*"}, "malformed": {"a": "{b"}, "unencoded": {"a": "b%20c"},
	} {
		wantError(t, fmt.Sprint(query), ValidateQuery(query), want)
	}
}

func TestQueries(t *testing.T) {
	f := newFixture(t, "https://a.test", get("/none"), &pb.Tool{Method: "GET", Path: "/find", Query: map[string]string{
		"ticket": "{ticket}", "state": "{open,closed}", "page[size]": "*", "text": "**",
	}})
	const ours = "/find?ticket=41&state=open"
	for target, rule := range map[string]string{
		ours: "", "/find?state=closed&ticket=41": "", ours + "&page%5Bsize%5D=a+b%2F=": "", ours + "&page[size]": "", ours + "&text=a%26b%0a&text=100%25": "",
		"/none?a": RuleQuery, "/find": RuleQuery, "/find?state=open": RuleQuery, "/find?ticket=42&state=open": RuleQuery, "/find?ticket&state=open": RuleQuery,
		"/find?ticket=41&state=all": RuleQuery, "/find?ticket=%34%31&state=open": RuleQuery, "/find?ticket=41+&state=open": RuleQuery,
		ours + "&ticket=42": RuleQuery, ours + "&ticket=41": RuleQuery, ours + "&Ticket=42": RuleQuery, ours + "&ticket[]=42": RuleQuery, ours + "&+ticket=42": RuleQuery,
		ours + "&page[size]=1%26ticket=42": RuleQuery, ours + "&page[size]=1%2526ticket=42": RuleQuery, ours + "&page[size]=%EF%BC%86ticket=42": RuleQuery,
		ours + "&page[size]=%00": RuleQuery, ours + "&page[size]=%c0%a6": RuleQuery,
		ours + "&text=a;ticket=42": RuleSpelling, ours + "&text=a?ticket=42": RuleSpelling, ours + "&%74icket=42": RuleSpelling,
		ours + "&": RuleSpelling, ours + "&=42": RuleSpelling, ours + "&text=%zz": RuleSpelling, "/find?text=#&ticket=41&state=open": RuleSpelling,
	} {
		f.expect(t, rule, Request{Target: target})
	}
}

func TestSizesAndUpgrades(t *testing.T) {
	f := newFixture(t, "https://a.test", get("/plain"), &pb.Tool{Method: "GET", Path: "/ws", Websocket: true},
		&pb.Tool{Method: "POST", Path: "/any"}, &pb.Tool{Name: "small", Method: "GET", Path: "/small", MaxRequestBytes: 10, MaxResponseBytes: 20})
	f.expect(t, "", Request{Method: "POST", Target: "/any", ContentLength: 1 << 40})
	f.expect(t, RuleSize, Request{Target: "/plain", ContentLength: 1})
	f.expect(t, RuleSize, Request{Target: "/plain", ContentLength: -1})
	f.expect(t, "", Request{Target: "/small", ContentLength: 10})
	f.expect(t, RuleSize, Request{Target: "/small", ContentLength: 11})
	if got, _ := f.send(Request{Target: "/small", ContentLength: -1}); got != (Allowance{Tool: "small", Target: "/small", MaxRequestBytes: 10, MaxResponseBytes: 20}) {
		t.Errorf("got %+v", got)
	}

	upgrade := func(to ...string) http.Header { return http.Header{"Upgrade": to} }
	f.expect(t, RuleUpgrade, Request{Target: "/plain", Header: upgrade("websocket")})
	for _, header := range []http.Header{upgrade("h2c"), upgrade("websocket, h2c"), upgrade("websocket", "h2c")} {
		f.expect(t, RuleUpgrade, Request{Target: "/ws", Header: header})
	}
	asked, _ := f.send(Request{Target: "/ws", Header: upgrade("WebSocket")})
	unasked, _ := f.send(Request{Target: "/ws"})
	if !asked.Upgrade || unasked.Upgrade {
		t.Errorf("got %+v when asked, and %+v when not", asked, unasked)
	}
}

func TestUsersGrantsAndExpiry(t *testing.T) {
	f := newFixture(t, "https://a.test", &pb.Tool{Method: "GET", Path: "/a", Users: []string{"ana"}})
	db := newFixture(t, "tcp://a.test:5432", &pb.Tool{Users: []string{"ana"}})
	for user, rule := range map[string]string{"ana": "", "Ana": RuleUser, "": RuleUser} {
		f.User, db.User = user, user
		f.expect(t, rule, Request{Target: "/a"})
		wantRule(t, user, db.CheckConnect(db.Subject, "a.test", 5432), rule)
	}
	f.User, db.User = "ana", "ana"
	db.expect(t, RuleTool, Request{Host: "a.test:5432", Target: "/"})

	end := time.Date(2030, 1, 31, 0, 0, 0, 0, time.UTC)
	f.Spec().Expires = timestamppb.New(end)
	f.Now = end.Add(-time.Nanosecond)
	f.expect(t, "", Request{Target: "/a"})
	f.Now = end
	f.expect(t, RuleExpired, Request{Target: "/a"})
	wantRule(t, "a late connection", f.CheckConnect(f.Subject, "a.test", 443), RuleExpired)

	db.Tools = []string{"removed"}
	wantRule(t, "no grant", db.CheckConnect(db.Subject, "a.test", 5432), RuleTool)
}

func TestDenialOffersOnlyWhatTheSessionMayDo(t *testing.T) {
	f := newFixture(t, "https://a.test",
		&pb.Tool{Name: "read", Method: "GET", Path: "/tickets/{ticket}", Query: map[string]string{"v": "2", "fields": "*"}},
		&pb.Tool{Name: "close", Method: "POST", Path: "/close", Users: []string{"boss"}},
		&pb.Tool{Name: "export", Method: "GET", Path: "/export"})
	f.Tools = []string{"close", "read"}
	const offer = ". This session may send: GET /tickets/41?v=2[&fields=*]"
	for request, want := range map[string]string{
		"GET /export":                 `denied by rule tool: no tool of destination tickets that this session has allows "GET /export"`,
		"GET /absent":                 `denied by rule tool: no tool of destination tickets that this session has allows "GET /absent"`,
		"POST /close":                 `denied by rule user: tool close is not for a session without a user`,
		"GET /tickets/41?key=hunter2": `denied by rule query: tool read does not allow the query key "key"`,
		"GET /tickets/41/..":          `denied by rule spelling: the request's path has the dot segment "..", which servers read in different ways`,
	} {
		method, target, _ := strings.Cut(request, " ")
		if _, denial := f.send(Request{Method: method, Target: target}); fmt.Sprint(denial) != want+offer {
			t.Errorf("got  %v\nwant %s", denial, want+offer)
		}
	}
}

func TestCompileRefusesWhatItCannotEnforce(t *testing.T) {
	newer := get("/")
	newer.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	for want, spec := range map[string]*pb.Destination{
		"does not know": {Url: "https://a.test", Tools: []*pb.Tool{newer}},
		"dot segment":   {Url: "https://a.test", Tools: []*pb.Tool{get("/..")}},
		"not an origin": nil,
	} {
		_, err := Compile(spec)
		wantError(t, want, err, want)
	}
}
