package ref_test

import (
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
)

var digest = "sha256:" + strings.Repeat("0f", 32)

type parts struct {
	repository, layout, tag, digest string
	builtin, pinned                 bool
}

var wellFormed = map[string]parts{
	"builtin:busybox":                        {builtin: true, pinned: true},
	"agent":                                  {repository: "agent"},
	"agent:3.12-slim":                        {repository: "agent", tag: "3.12-slim"},
	"acme/code__agent":                       {repository: "acme/code__agent"},
	"registry.example.test:5000/a/b":         {repository: "registry.example.test:5000/a/b"},
	"registry.example.test/a:V_1@" + digest:  {repository: "registry.example.test/a", tag: "V_1", digest: digest, pinned: true},
	"localhost/a@" + digest:                  {repository: "localhost/a", digest: digest, pinned: true},
	"[::1]:5000/a:v1":                        {repository: "[::1]:5000/a", tag: "v1"},
	"oci:.":                                  {layout: "."},
	"oci:../My Images/agent:v1":              {layout: "../My Images/agent", tag: "v1"},
	"oci:/home/me@corp/12:30/agent":          {layout: "/home/me@corp/12:30/agent"},
	"oci:/srv/agent:v1@" + digest:            {layout: "/srv/agent", tag: "v1", digest: digest, pinned: true},
	"oci:/srv/named:like-a-tag/@" + digest:   {layout: "/srv/named:like-a-tag/", digest: digest, pinned: true},
	"registry.example.test/builtin:busybox2": {repository: "registry.example.test/builtin", tag: "busybox2"},
}

func parse(t *testing.T, s string) ref.Ref {
	t.Helper()
	r, err := ref.Parse(s)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestParse(t *testing.T) {
	for s, want := range wellFormed {
		r := parse(t, s)
		if got := (parts{r.Repository(), r.LayoutPath(), r.Tag(), r.Digest(), r.Builtin(), r.Pinned()}); got != want {
			t.Errorf("%s: got %+v, want %+v", s, got, want)
		}
	}
}

func TestParseSaysWhatIsWrong(t *testing.T) {
	for s, want := range map[string]string{
		"":                                  "empty",
		"builtin:alpine":                    "only built-in image is builtin:busybox",
		"builtin:busybox@" + digest:         "only built-in image",
		"https://registry.example.test/a":   "not a URL",
		"./images/agent":                    "oci:PATH",
		"/srv/agent":                        "oci:PATH",
		"oci:":                              "path is missing",
		"oci::v1":                           "path is missing",
		"oci:/srv/a\n":                      "control character",
		"Agent":                             "lower-case",
		"my agent":                          "lower-case",
		"registry.example.test/":            "lower-case",
		"registry.example.test/a/../b":      "lower-case",
		"me:secret@registry.example.test/a": "HOST or HOST:PORT",
		"agent:":                            "a tag is",
		"agent:a:b":                         "a tag is",
		"agent:" + strings.Repeat("v", 129): "a tag is",
		"agent@sha256:abc":                  "64 lower-case hex",
		"agent@" + strings.ToUpper(digest):  "64 lower-case hex",
		strings.Repeat("a", 256):            "longer than 255",
		"oci:" + strings.Repeat("a", 5000):  "longer than 4096",
	} {
		if _, err := ref.Parse(s); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.50q: got %v, want an error with %q", s, err, want)
		}
	}
}

func TestWith(t *testing.T) {
	for want, got := range map[string]ref.Ref{
		"agent:v1@" + digest:    parse(t, "agent:v1").WithDigest(digest),
		"builtin:busybox":       parse(t, "builtin:busybox").WithDigest(digest),
		"oci:/srv/a:v1":         parse(t, "oci:a:v1").WithLayoutPath("/srv/a"),
		"oci:/srv/12:30/":       parse(t, "oci:.").WithLayoutPath("/srv/12:30"),
		"not-a-layout:whatever": parse(t, "not-a-layout:whatever").WithLayoutPath("/srv/a"),
	} {
		if got != parse(t, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func FuzzStringRoundTrips(f *testing.F) {
	for s := range wellFormed {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		r, err := ref.Parse(s)
		if err != nil {
			return
		}
		if r.String() != s {
			t.Errorf("%q came back as %q", s, r)
		}
	})
}
