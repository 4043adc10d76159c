package fleet

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func newCA(t *testing.T) string {
	t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "Acme root"}, IsCA: true, BasicConstraintsValid: true}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		t.Fatal(err)
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

type edit func(*pb.Destination)

func wildcard(d *pb.Destination)  { d.Url, d.Wildcard = "https://*.a.test", true }
func plainHTTP(d *pb.Destination) { d.Url, d.PlainHttp = "http://a.test", true }
func uninspected(d *pb.Destination) {
	d.Url, d.Uninspected, d.Tools = "tcp://a.test:22", true, []*pb.Tool{{Name: "read"}}
}

func credential(c *pb.Credential) edit { return func(d *pb.Destination) { d.Credential = c } }

func expecting(e *pb.Example) edit {
	return func(d *pb.Destination) { d.Expect = append(d.Expect, e) }
}

func edited(edits ...edit) *pb.Fleet {
	f := sample()
	for _, edit := range edits {
		edit(f.Destinations[0])
	}
	return f
}

func assertOneProblem(t *testing.T, f *pb.Fleet, path, want string) {
	t.Helper()
	_, err := Normalize(f)
	problems, _ := errors.AsType[Problems](err)
	if len(problems) != 1 || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("want one problem with %q and no secret, got %v", want, err)
		return
	}
	assertEqual(t, path, strings.Join(problems[0].Path, "."))
	assertError(t, err, want)
}

func TestUnsafeDestinationsAreRefusedWithTheirFix(t *testing.T) {
	ca := newCA(t)
	for _, test := range []struct {
		edits      []edit
		path, want string
	}{
		{[]edit{wildcard, func(d *pb.Destination) { d.Wildcard = false }}, "url", `add "wildcard: true"`},
		{[]edit{plainHTTP, func(d *pb.Destination) { d.PlainHttp = false }}, "url", `add "plain_http: true"`},
		{[]edit{uninspected, func(d *pb.Destination) { d.Uninspected = false }}, "url", `add "uninspected: true"`},
		{[]edit{func(d *pb.Destination) { d.Uninspected = true }}, "uninspected", "does not apply to https://tickets.test"},
		{[]edit{wildcard, func(d *pb.Destination) { d.Url = "https://*." }}, "url", "malformed wildcard"},
		{[]edit{uninspected, func(d *pb.Destination) { d.Url = "tcp://a.test" }}, "url", "no port"},
		{[]edit{uninspected, func(d *pb.Destination) { d.Tools[0].MaxRequestBytes = 1 }}, "tools.0", "cannot be enforced"},
		{[]edit{func(d *pb.Destination) { d.PrivateRanges = []string{"169.254.169.254"} }}, "private_ranges.0", "metadata"},
		{[]edit{func(d *pb.Destination) { d.Expires = &timestamppb.Timestamp{Nanos: -1} }}, "expires", "not a time"},

		{[]edit{func(d *pb.Destination) { d.Ca = "/etc/ca.pem" }}, "ca", "not a file's name"},
		{[]edit{func(d *pb.Destination) { d.Ca = ca + ca[:100] }}, "ca", "not whole"},
		{[]edit{func(d *pb.Destination) { d.Ca = ca + "-----BEGIN PRIVATE KEY-----\nhunter2" }}, "ca", "private key"},
		{[]edit{plainHTTP, func(d *pb.Destination) { d.Ca = ca }}, "ca", "does not apply"},

		{[]edit{credential(&pb.Credential{As: "bearer"})}, "credential.secret", "is missing"},
		{[]edit{credential(&pb.Credential{As: "mtls", Secret: "s"})}, "credential.secret", "own identity"},
		{[]edit{credential(&pb.Credential{As: "header", Secret: "s"})}, "credential.header", "is missing"},
		{[]edit{credential(&pb.Credential{As: "header", Secret: "s", Header: "X-Key: hunter2"})}, "credential.header", "only the name"},
		{[]edit{credential(&pb.Credential{As: "header", Secret: "s", Header: "host"})}, "credential.header", "routes"},
		{[]edit{credential(&pb.Credential{As: "bearer", Secret: "s", Header: "X-Key"})}, "credential.header", "as: header"},
		{[]edit{credential(&pb.Credential{As: "basic", Secret: "s", Username: "a:hunter2"})}, "credential.username", "colon"},
		{[]edit{credential(&pb.Credential{As: "bearer", Secret: "s", Username: "a"})}, "credential.username", "as: basic"},

		{[]edit{func(d *pb.Destination) { d.Tools[0].Users = []string{"ana", "*"} }}, "tools.0.users.1", "remove users to allow all"},
		{[]edit{func(d *pb.Destination) { d.Tools[0].Query = map[string]string{"id": "1", "ID": "*"} }}, "tools.0.query", "as one key"},
		{[]edit{func(d *pb.Destination) { d.Tools[0].AllowInPath = []string{"space"} }}, "tools.0.allow_in_path.0", `did you mean "spaces"?`},
		{[]edit{func(d *pb.Destination) { d.Tools[0].Method, d.Tools[0].Websocket = "POST", true }}, "tools.0.websocket", "opens with GET"},
		{[]edit{func(d *pb.Destination) { d.Tools[0].Method, d.Tools[0].Read = "DELETE", true }}, "tools.0.read", "changes what it names"},

		{[]edit{expecting(&pb.Example{Allow: "POST /a"})}, "expect.0", "should be allowed, but is denied by rule tool"},
		{[]edit{expecting(&pb.Example{Allow: "GET http://tickets.test:443/a"})}, "expect.0", "does not speak http"},
		{[]edit{expecting(&pb.Example{Deny: "get https://TICKETS.test/a"})}, "expect.0", "should be denied, but tool read allows it"},
		{[]edit{expecting(&pb.Example{Deny: "GET a"})}, "expect.0", "no known scheme"},
		{[]edit{expecting(&pb.Example{Allow: "GET /a", Deny: "GET /b"})}, "expect.0", "needs one request"},
		{[]edit{wildcard, expecting(&pb.Example{Deny: "GET /a"})}, "expect.0", "which host"},
		{[]edit{uninspected, expecting(&pb.Example{Deny: "CONNECT tcp://a.test:22"})}, "expect.0", "tool read allows it"},

		{[]edit{func(d *pb.Destination) { d.Repository = "a/b" }}, "preset", "is missing"},
		{[]edit{func(d *pb.Destination) { d.Preset = "github-read" }}, "repository", "OWNER/NAME"},
		{[]edit{func(d *pb.Destination) { d.Preset, d.Repository = "github-read", "acme/*" }}, "repository", "OWNER/NAME"},
		{[]edit{func(d *pb.Destination) { d.Preset, d.Repository = "github-read", "acme/.." }}, "repository", "OWNER/NAME"},
		{[]edit{func(d *pb.Destination) { d.Preset, d.Repository = "npm", "a/b" }}, "repository", "does not apply"},
		{[]edit{func(d *pb.Destination) { d.Preset, d.PathPrefix = "npm", "/*" }}, "path_prefix", "not a plain path"},
		{[]edit{func(d *pb.Destination) { d.Preset, d.Tools[0].Name = "npm", "tarball" }}, "tools.0", "also a tool of preset npm"},
		{[]edit{wildcard, func(d *pb.Destination) { d.Preset = "npm" }}, "preset", "one HTTP host"},
	} {
		assertOneProblem(t, edited(test.edits...), "destinations.0."+test.path, test.want)
	}
}

func TestWhereEachCredentialMayGo(t *testing.T) {
	for _, c := range []*pb.Credential{
		{As: "bearer", Secret: "s"}, {As: "basic", Secret: "s", Username: "ana"}, {As: "header", Secret: "s", Header: "X-Key"}, {As: "jwt-svid"}, {As: "mtls"},
	} {
		normalized(t, edited(credential(c)))
		assertOneProblem(t, edited(credential(c), uninspected), "destinations.0.credential", "uninspected TCP")
		assertOneProblem(t, edited(credential(c), plainHTTP), "destinations.0.credential", "plain HTTP")
		if c.As == "mtls" {
			normalized(t, edited(credential(c), wildcard))
		} else {
			assertOneProblem(t, edited(credential(c), wildcard), "destinations.0.credential", "any host")
		}
	}
}

func TestAPoolsDestinationsDifferInHostOrPort(t *testing.T) {
	for _, test := range []struct {
		a, b  string
		clash bool
	}{
		{"https://x.a.test", "tcp://x.a.test:443", true},
		{"https://x.a.test:80", "http://X.a.test", true},
		{"https://x.a.test", "https://*.a.test", true},
		{"https://*.a.test", "https://x.a.test", true},
		{"https://*.a.test", "https://*.a.test.", true},
		{"https://x.a.test", "http://x.a.test", false},
		{"https://*.a.test", "https://a.test", false},
		{"https://*.a.test", "https://*.x.a.test", false},
		{"https://*.a.test", "https://x.a.test:8443", false},
	} {
		f := &pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme"}}, Pools: []*pb.Pool{newPool("acme", "p", "d0/*", "d1/*")}}
		for i, url := range []string{test.a, test.b} {
			d := newDestination("acme", fmt.Sprint("d", i))
			d.Url, d.Wildcard, d.PlainHttp = url, strings.Contains(url, "*"), strings.HasPrefix(url, "http:")
			if strings.HasPrefix(url, "tcp:") {
				d.Uninspected, d.Tools = true, nil
			}
			f.Destinations = append(f.Destinations, d)
		}
		if test.clash {
			assertOneProblem(t, f, "pools.0.tools.1", "cannot be told apart")
		} else {
			normalized(t, f)
		}
	}
}

func TestGrantOfEveryToolDoesNotGrowLater(t *testing.T) {
	f := sample()
	f.Pools[0].Tools = []string{"tickets/*", "tickets/read"}
	wider := newDestination("acme", "tickets")
	wider.Tools = append(wider.Tools, &pb.Tool{Name: "write", Method: "PUT", Path: "/**"})
	merged, err := Merge(normalized(t, f), &pb.Fleet{Destinations: []*pb.Destination{wider}}, false)
	if err != nil {
		t.Fatal(err)
	}
	assertEqual(t, []string{"tickets/read"}, merged.Pools[0].Tools)
}

func TestPresetsExpandOnceAndMeetTheirExamples(t *testing.T) {
	for _, name := range presetNames {
		for _, mirror := range []struct{ url, prefix string }{{}, {"https://mirror.test:8443", "/a/b"}} {
			d := &pb.Destination{Tenant: "acme", Name: "d", Owner: "team", Preset: name, Url: mirror.url, PathPrefix: mirror.prefix, Credential: &pb.Credential{Secret: "s"}}
			if strings.HasPrefix(name, "github") {
				d.Repository = "acme/app.git"
			}
			f := normalized(t, &pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme"}}, Destinations: []*pb.Destination{d}})
			assertEqual(t, f, normalized(t, f))

			d = f.Destinations[0]
			allowed, denied := d.Expect[0].Allow, d.Expect[len(d.Expect)-1].Deny
			if d.Preset != "" || !strings.Contains(allowed, " "+mirror.prefix+"/") || denied == "" || !strings.HasPrefix(d.Url, mirror.url) {
				t.Errorf("%s expands to %v", name, d)
			}
		}
	}
}

func TestPresetsMarkAllButWhatPushesOrGenerates(t *testing.T) {
	var writes []string
	for _, name := range presetNames {
		for _, tool := range presets[name]("acme/app").Tools {
			if !tool.Read {
				writes = append(writes, name+"/"+tool.Name)
			}
		}
	}
	if got, want := strings.Join(writes, " "), "anthropic/messages gemini/generate gemini/stream github-push/push openai/responses openai/chat"; got != want {
		t.Errorf("the tools that are not reads are %s, want %s", got, want)
	}
}

func TestOwnToolsAndExamplesJoinAPresets(t *testing.T) {
	f := normalized(t, edited(func(d *pb.Destination) {
		d.Preset, d.Url, d.Tools[0].Method, d.Tools[0].Path = "Anthropic", "", "POST", "/v1/files"
	}, credential(&pb.Credential{Secret: "s", As: "bearer"}), expecting(&pb.Example{Allow: "POST /v1/files"})))
	d := f.Destinations[0]
	assertEqual(t, "https://api.anthropic.com", d.Url)
	assertEqual(t, &pb.Credential{Secret: "s", As: "bearer"}, d.Credential)
	assertEqual(t, []string{"count-tokens", "messages", "model", "models", "read"}, toolNames(d))
}

func TestDiffShowsEgress(t *testing.T) {
	changed := func(before, after *pb.Fleet) string {
		var lines []string
		for _, change := range Diff(normalized(t, before), normalized(t, after)) {
			for _, field := range change.Fields {
				line, _, _ := strings.Cut(field.Field+": "+field.New, "sha256:")
				lines = append(lines, line)
			}
		}
		return strings.Join(lines, "\n")
	}
	after := edited(wildcard, credential(&pb.Credential{As: "mtls"}), expecting(&pb.Example{Deny: "GET https://xa.test/", User: "ana"}), func(d *pb.Destination) {
		d.Ca, d.Expires = "Our root\n"+newCA(t), timestamppb.New(time.Date(2030, 1, 31, 0, 0, 0, 0, time.UTC))
		d.Tools[0].Query, d.Tools[0].Users, d.Tools[0].MaxResponseBytes = map[string]string{"q": "*"}, []string{"bo, cy", "ana"}, 100
	})
	after.Pools[0].WorkloadApi = true
	assertEqual(t, `ca: "CN=Acme root" (
credential.as: mtls
expect.0.deny: GET https://xa.test/
expect.0.user: ana
expires: 2030-01-31T00:00:00Z
tools.read.max_response_bytes: 100
tools.read.query.q: "*"
tools.read.users: ana, "bo, cy"
url: https://*.a.test
wildcard: true
workload_api: true`, changed(sample(), after))

	trusting := func(d *pb.Destination) { d.Ca = newCA(t) }
	assertEqual(t, `ca: "CN=Acme root" (`, changed(edited(trusting), edited(trusting)))
	assertEqual(t, "tools.admin: declared", changed(edited(uninspected), edited(uninspected, func(d *pb.Destination) {
		d.Tools = append(d.Tools, &pb.Tool{Name: "admin"})
	})))
}
