package spell

import (
	"strings"
	"testing"
)

func TestNearest(t *testing.T) {
	keys := []string{"name", "tenant", "memory", "cpu_isolation", "vcpus", "ttl", "tools"}
	for word, want := range map[string]string{
		"tlt": "ttl", "Memory": "memory", "memroy": "memory", "cpu-isolation": "cpu_isolation",
		"cpus": "vcpus", "tool": "tools", "TTL": "ttl", "url": "", "replicas": "", "": "",
	} {
		if got, ok := Nearest(word, keys); got != want || ok != (want != "") {
			t.Errorf("Nearest(%q) = %q, %v; want %q", word, got, ok, want)
		}
	}
}

func TestQuote(t *testing.T) {
	for s, want := range map[string]string{
		"a\x1b[2J\u00a0":        `"a\x1b[2J\u00a0"`,
		strings.Repeat("é", 81): `"` + strings.Repeat("é", 80) + `"...`,
	} {
		if got := Quote(s); got != want {
			t.Errorf("Quote(%q) = %s, want %s", s, got, want)
		}
	}
}
