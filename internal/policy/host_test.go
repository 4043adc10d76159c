package policy

import (
	"fmt"
	"strings"
	"testing"
)

var origins = map[string]string{
	"https://a.test": "https://a.test", "HTTPS://A.Test./": "https://a.test", "https://a.test:443": "https://a.test",
	"https://a.test:08443": "https://a.test:8443", "https://faß.test": "https://xn--fa-hia.test",
	"https://127.0.0.1:8443": "https://127.0.0.1:8443", "https://[FD00:0::1]:443": "https://[fd00::1]",
	"https://[::ffff:10.0.0.1]": "https://10.0.0.1", "https://*.Bücher.test.": "https://*.xn--bcher-kva.test",
	"http://a.test:80": "http://a.test", "http://a.test:443": "http://a.test:443", "tcp://a.test:443": "tcp://a.test:443",
	"https://*.acme.co.uk": "https://*.acme.co.uk",
}

func TestParseOrigin(t *testing.T) {
	for s, want := range origins {
		if got, err := ParseOrigin(s); got.String() != want || err != nil {
			t.Errorf("ParseOrigin(%q) = %q, %v; want %q", s, got, err, want)
		}
	}
	for s, want := range map[string]string{
		"a.test": "write https://HOST", "a.test:443": "write https://HOST", "https://": "write https://HOST",
		"ssh://a.test": "tcp://HOST:PORT", "tcp://a.test": "no port", "https://u:hunter2@a.test": "user or password",
		"https://a.test/v1": "write https://a.test,", "https://a.test?key=hunter2": "query", "https://a.test#": "fragment",
		"https://a.test:0": "port", "https://a.test:65536": "port",
		"https://*.": "malformed wildcard", "https://*": "malformed wildcard", "https://*a.test": "malformed wildcard",
		"https://a.*.test": "malformed wildcard", "https://*.*.a.test": "malformed wildcard", "https://*.0.0.1": "invalid wildcard",
		"https://*.com": "anyone", "https://*.test": "anyone", "https://*.CO.UK.": "anyone", "https://*.github.io": "anyone",
		"https://*.s3.amazonaws.com": "anyone", "https://*.compute.amazonaws.com": "anyone",
		"https://a..test": "invalid host", "https://a.test..": "invalid host", "https://-a.test": "invalid host",
		"https://[fe80::1%25eth0]": "invalid host", "https://" + strings.Repeat("a", 64) + ".test": "invalid host",
		"https://127.1": "ambiguous", "https://0x7f000001": "ambiguous", "https://010.0.0.1": "ambiguous",
	} {
		_, err := ParseOrigin(s)
		wantError(t, s, err, want)
		if strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("the error shows a secret: %v", err)
		}
	}
}

func TestRulesAndRequestsShareOneSpellingOfHosts(t *testing.T) {
	for url, want := range map[string]struct{ allowed, denied string }{
		"https://A.test.": {
			"a.test A.TEST a.test. a.test:443 a.test.:443 a.test: ａ.test",
			"xa.test x.a.test a.test.x a.test.. a.test:80 a.test:+443 a.test:443:443 [a.test] x@a.test a.test/ a%2etest a.test\x00",
		},
		"https://*.a.test":    {"x.a.test X.A.Test.:443 bücher.a.test", "a.test xa.test .a.test x.y.a.test x.a.test.b *.a.test x/.a.test x.a.test:444"},
		"https://bücher.test": {"xn--bcher-kva.test BÜCHER.test", "bucher.test"},
		"http://a.test":       {"a.test a.test:80", "a.test:443"},
		"https://a.test:8443": {"a.test:8443", "a.test"},
		"https://[fd00::1]":   {"[fd00::1] [FD00:0::1]:443", "fd00::1 [fd00::1%eth0] [fd00::2]"},
	} {
		f := newFixture(t, url, get("/"))
		for host := range strings.FieldsSeq(want.allowed) {
			f.expect(t, "", Request{Host: host, Target: "/"})
		}
		for host := range strings.FieldsSeq(want.denied) {
			f.expect(t, RuleHost, Request{Host: host, Target: "/"})
		}
	}
}

func FuzzParseOrigin(f *testing.F) {
	for s := range origins {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		origin, err := ParseOrigin(s)
		if err != nil {
			return
		}
		if again, err := ParseOrigin(origin.String()); again != origin {
			t.Fatalf("%q became %q, then %q, %v", s, origin, again, err)
		}
		if host := strings.Replace(origin.Host, "*", "x", 1); !HostMatches(origin.Host, host) {
			t.Fatalf("%q does not match %q", origin.Host, host)
		}
	})
}

func FuzzAPlainNameIsItsOwnSpelling(f *testing.F) {
	long := strings.Repeat("a", 63)
	for _, host := range []string{
		"", "a", "a.test", "a-1.b2.test", "1.a", "a.1", "a.0x7f", "127.0.0.1", "A.test", "a.test.", ".a", "a..b", "-a.b", "a-.b", "a_b.c", "ab--c.d", "xn--a.test",
		long + ".b", long + "a.b", strings.Repeat(long+".", 3) + long[:61], strings.Repeat(long+".", 3) + long[:62],
	} {
		f.Add(host)
	}
	f.Fuzz(func(t *testing.T, host string) {
		if spelled, err := respell(host); isPlainName(host) && (err != nil || spelled != host) {
			t.Errorf("%q is taken for plain, and is spelled %q (%v)", host, spelled, err)
		}
	})
}

func FuzzAuthority(f *testing.F) {
	for _, s := range []string{"x.a.test", "X.a.test.:443", "xa.test", "x。a。test", "[::1]:1", "x.a.test:", "xn--.a.test"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		host, port, err := SplitAuthority(s, SchemeHTTPS)
		if err != nil {
			return
		}
		if again, err := NormalizeHost(host); again != host || port == 0 || strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789.:-") != "" {
			t.Fatalf("%q became %q and %d, then %q, %v", s, host, port, again, err)
		}
		if labels := strings.Split(host, "."); HostMatches("*.a.test", host) != (len(labels) == 3 && labels[1] == "a" && labels[2] == "test") {
			t.Fatalf("the wildcard misjudges %q", host)
		}
	})
}

func FuzzParseQuestion(f *testing.F) {
	for s := range origins {
		f.Add("GET", s+"/a/../b?c")
		f.Add(MethodConnect, s)
	}
	d := newFixture(f, "https://a.test", get("/**"))
	f.Fuzz(func(t *testing.T, method, url string) {
		q, err := ParseQuestion(method, url)
		if err != nil {
			return
		}
		if !strings.HasSuffix(url, strings.TrimPrefix(q.Request.Target, "/")) {
			t.Fatalf("the target of %q was respelt as %q", url, q.Request.Target)
		}
		if _, denial := d.Ask(d.Subject, q); denial == nil && q.Origin.String() != "https://a.test" {
			t.Fatalf("%q was allowed", url)
		}
	})
}
