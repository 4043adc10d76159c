package fleet

import (
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestParseSize(t *testing.T) {
	for s, want := range map[string]int{
		"128MiB": 128, "128Mi": 128, "128 MiB": 128, "128\u00a0mib": 128, " 128MIB ": 128, "131072KiB": 128,
		"0.125GiB": 128, "1.5GiB": 1536, "2Ti": 2 << 20, "0MiB": 0, "010MiB": 10,
	} {
		if got, err := ParseSize(s); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v; want %d", s, got, err, want)
		}
	}
	for s, want := range map[string]string{
		"512": "write 512MiB or 512GiB", "536870912": "write 512MiB", "512MB": "write 512MiB", "2G": "write 2GiB",
		"128m": "write 128MiB", "1.1GiB": "write 1126MiB", "99999999999999999999TiB": "too large",
		"": "not a size", "-1MiB": "not a size", "1,5GiB": "not a size", "1e3MiB": "not a size", "1 28MiB": "not a size",
	} {
		_, err := ParseSize(s)
		assertError(t, err, want)
	}
}

func TestFormattedSizesReadBack(t *testing.T) {
	assertEqual(t, []string{"0MiB", "1536MiB", "2GiB", "1TiB"}, []string{FormatSize(0), FormatSize(1536), FormatSize(2048), FormatSize(1 << 20)})
	rapid.Check(t, func(t *rapid.T) {
		mib := rapid.IntRange(0, 1024).Draw(t, "n") << rapid.IntRange(0, 20).Draw(t, "shift")
		for _, parse := range []func(string) (int, error){ParseSize, storedSize} {
			if got, err := parse(FormatSize(mib)); got != mib || err != nil {
				t.Fatalf("%s reads as %d, %v", FormatSize(mib), got, err)
			}
		}
	})
}

var origins = map[string]string{
	"https://a.test": "https://a.test", "HTTPS://A.Test./": "https://a.test", "https://a.test:443": "https://a.test",
	"https://a.test:08443": "https://a.test:8443", "https://faß.test": "https://xn--fa-hia.test",
	"https://127.0.0.1:8443": "https://127.0.0.1:8443", "https://[FD00:0::1]:443": "https://[fd00::1]",
	"https://[::ffff:10.0.0.1]": "https://10.0.0.1",
}

func TestCanonicalOrigin(t *testing.T) {
	for s, want := range origins {
		if got, err := canonicalOrigin(s); got != want || err != nil {
			t.Errorf("canonicalOrigin(%q) = %q, %v; want %q", s, got, err, want)
		}
	}
	for s, want := range map[string]string{
		"a.test": "write https://HOST", "a.test:443": "write https://HOST", "https://": "write https://HOST",
		"http://a.test": "only https", "https://u:hunter2@a.test": "user or password",
		"https://a.test/v1": "write https://a.test,", "https://a.test?key=hunter2": "query", "https://a.test#": "fragment",
		"https://a.test:0": "port", "https://a.test:65536": "port",
		"https://*.a.test": "wildcard", "https://*.": "wildcard",
		"https://a..test": "invalid host", "https://a.test..": "invalid host", "https://-a.test": "invalid host",
		"https://[fe80::1%25eth0]": "invalid host", "https://" + strings.Repeat("a", 64) + ".test": "invalid host",
		"https://127.1": "ambiguous", "https://0x7f000001": "ambiguous", "https://010.0.0.1": "ambiguous",
	} {
		_, err := canonicalOrigin(s)
		assertError(t, err, want)
		if strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("the error shows a secret: %v", err)
		}
	}
}

func FuzzCanonicalOrigin(f *testing.F) {
	for s := range origins {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		origin, err := canonicalOrigin(s)
		if err != nil {
			return
		}
		if again, err := canonicalOrigin(origin); again != origin {
			t.Fatalf("%q became %q, then %q, %v", s, origin, again, err)
		}
	})
}

func TestValidatePath(t *testing.T) {
	for _, path := range []string{"/", "/**", "/simple/", "/a/*/b", "/t/{ticket}/**", "/@scope/a.git", "/v1/m:generate", "/.well-known/x"} {
		if err := validatePath(path); err != nil {
			t.Errorf("%s: %v", path, err)
		}
	}
	for path, want := range map[string]string{
		"a": "absolute", "https://a.test/a": "absolute", "/a?b": "query", "/a#b": "fragment", "/a%2Fb": "percent", "/%2e%2e": "percent",
		"//a": "empty segment", "/a/./b": "dot segment", "/..": "dot segment", "/**/a": "put it last", "/**/": "put it last",
		"/a*": "malformed", "/***": "malformed", "/{}": "malformed", "/{a}.json": "malformed", "/{a": "malformed",
		"/..;/a": "character", `/a\b`: "character", "/a b": "character", "/é": "character", "/a\n": "character",
	} {
		assertError(t, validatePath(path), want)
	}
}

func TestValidateName(t *testing.T) {
	for _, name := range []string{"a", "0", "node-1", "shared", strings.Repeat("a", 63)} {
		if err := ValidateName(name); err != nil {
			t.Error(err)
		}
	}
	for _, name := range []string{"", "A", "-a", "a-", "a_b", "a.b", "..", "a/b", "a\n", "é", strings.Repeat("a", 64)} {
		if ValidateName(name) == nil {
			t.Errorf("%q was accepted", name)
		}
	}
}

func TestSplitPool(t *testing.T) {
	if tenant, pool, err := SplitPool("acme/support"); tenant != "acme" || pool != "support" || err != nil {
		t.Errorf("got %q, %q, %v", tenant, pool, err)
	}
	for name, want := range map[string]string{"support": "TENANT/POOL", "/a": "TENANT/POOL", "a/b/c": "TENANT/POOL", "Acme/a": `as in "acme"`} {
		_, _, err := SplitPool(name)
		assertError(t, err, want)
	}
}

func TestValidateEnv(t *testing.T) {
	if err := ValidateEnv(map[string]string{"_A1": "", "app.mode": "two\nlines é"}); err != nil {
		t.Error(err)
	}
	many := map[string]string{}
	for i := range maxEnvVariables + 1 {
		many[fmt.Sprint("V", i)] = ""
	}
	assertError(t, ValidateEnv(many), "at most 256")
	assertError(t, ValidateEnv(map[string]string{"": "a"}), "not a variable name")
	assertError(t, ValidateEnv(map[string]string{"A": "a\x00"}), "NUL")
	assertError(t, ValidateEnv(map[string]string{"A": "\xff"}), "UTF-8")
	assertError(t, ValidateEnv(map[string]string{"A": strings.Repeat("a", maxEnvBytes)}), "within 65536")
}
