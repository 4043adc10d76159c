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
