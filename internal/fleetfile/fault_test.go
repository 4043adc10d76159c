package fleetfile

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// Each file has one fault. The want is how its message starts, with "…" for any text.
var mistakes = map[string]struct{ text, want string }{
	"unknown key":          {edit("memory: 128", "memroy: 128"), `f:18: unknown key "memroy" in a pool; did you mean "memory"?`},
	"unknown required key": {edit("sensitivity", "Sensitivity"), `f:15: unknown key…did you mean "sensitivity"?`},
	"unknown section":      {edit("tenants", "tenats"), `f:1: unknown key…did you mean "tenants"?`},
	"foreign key":          {plain + "    replicas: 3\n", `f:22: unknown key "replicas"…use one of name, tenant, sensitivity`},
	"nested x- key":        {plain + "    x-note: a\n", `f:22: unknown key "x-note"`},
	"no space after colon": {edit("sessions: 0", "sessions:0"), `f:3: unknown key…put a space after the colon`},
	"duplicate key":        {plain + "    memory: 1GiB\n", `f:22: key "memory" appears twice, first on line 18; remove one`},
	"duplicate JSON name":  {plain + "    cpuIsolation: node\n", `f:22: key "cpu_isolation" appears twice, first on line 19`},
	"duplicate section":    {plain + "tenants: []\n", `f:22: key "tenants" appears twice, first on line 1; join`},
	"duplicate variable":   {plain + "    env:\n      A: 1\n      A: 2\n", `f:24: key "A" appears twice, first on line 23`},
	"duplicate object":     {plain + "---\ntenants:\n  - name: acme\n", `f:24: tenant acme: is declared twice, first on line 2; remove or rename one`},
	"duplicate by alias":   {edit("- {name", "- &r {name", "pools:", "      - *r\npools:"), `f:12: …tool read: is declared twice, first on line 11`},
	"dangling tenant":      {edit("support\n    tenant: acme", "support\n    tenant: acne"), `f:14: …no tenant "acne"; did you mean "acme"?`},
	"dangling destination": {edit(" [tickets/read]", "\n      - tickets/read\n      - wiki/read"), `f:23: …no destination "wiki"; declare it`},
	"dangling tool":        {edit("tickets/read", "tickets/write"), `f:21: …no tool "write"; add it`},
	"dangling anchor":      {edit("128MiB", "*size"), `f:18: unknown anchor…same document`},
	"missing key":          {edit("    sensitivity: internal\n", ""), `f:13: pool acme/support: sensitivity: is missing; write public`},
	"bare size":            {edit("128MiB", "512"), `f:18: pool acme/support: memory: "512" has no unit; write 512MiB`},
	"decimal size":         {edit("128MiB", "512MB"), `f:18: …ambiguous…write 512MiB`},
	"size under an anchor": {"x-a: &a\n  memory: 512\n" + edit("memory: 128MiB", "<<: *a"), `f:2: …no unit`},
	"bare duration":        {edit("30m", "30"), `f:20: ttl: "30" has no unit; write 30s, 30m or 30h`},
	"days":                 {edit("30m", "7d"), `f:20: …write 168h`},
	"months or minutes":    {edit("30m", "1M"), `f:20: …not a duration`},
	"split duration":       {edit("30m", "1 30m"), `f:20: …not a duration`},
	"octal":                {edit("vcpus: 2", "vcpus: 010"), `f:17: vcpus: "010" is ambiguous…write 10`},
	"fraction":             {edit("vcpus: 2", "vcpus: 1.5"), `f:17: vcpus: "1.5" is not a whole number`},
	"thousands":            {edit("sessions: 0", "sessions: 1.000"), `f:3: …not a whole number`},
	"negative":             {edit("sessions: 0", "sessions: -1"), `f:3: …not a whole number`},
	"overflow":             {edit("vcpus: 2", "vcpus: 4294967297"), `f:17: …too large`},
	"zero":                 {edit("vcpus: 2", "vcpus: 0"), `f:17: vcpus: 0 is out of range`},
	"value for a list":     {edit("[tickets/read]", "tickets/read"), `f:21: tools: expected a list`},
	"list for a value":     {edit("internal", "[internal]"), `f:15: sensitivity: expected one value`},
	"value for an object":  {edit("tenants:\n", "tenants:\n  - globex\n"), `f:2: tenants: expected keys and values, but found "globex"`},
	"list for env":         {plain + "    env: [A=1]\n", `f:22: env: expected keys and values`},
	"list for a fleet":     {"- a\n", `f:1: expected a fleet`},
	"merge of a word":      {plain + "    <<: small\n", `f:22: cannot merge "small"`},
	"template":             {edit("internal", "{{ level }}"), `f:15: sensitivity: expected one value`},
	"tag":                  {plain + "    env: {A: !secret a}\n", `f:22: env: the YAML tag "!secret"`},
	"tab":                  {edit("    vcpus", "\tvcpus"), `f:17: …tab…indent with spaces`},
	"indentation":          {edit("    vcpus", "     vcpus"), `f:17: invalid YAML`},
	"open quote":           {edit("internal", `"internal`), `f:21: invalid YAML…from line 15`},
	"conflict":             {edit("    ttl", "<<<<<<< ours\n    ttl") + "=======\n>>>>>>> theirs\n", `f:20: …merge conflict`},
	"curly quotes":         {edit("Zoë", "“Zoë”"), `f:8: owner: the value is in curly quotes`},
	"odd indentation":      {edit("    vcpus", "\u00a0 \u00a0 vcpus"), `f:17: …non-breaking…U+00A0`},
	"odd space after key":  {edit("vcpus: 2", "vcpus:\u00a02"), `f:17: …non-breaking`},
	"odd space in env":     {plain + "    env:\n      A: b\u00a0\n", `f:23: env: …non-breaking`},
	"Latin-1":              {edit("Zoë", "Zo\xeb"), `f:8: …Latin-1…save the file as UTF-8`},
	"cut UTF-16":           {inUTF16(plain, binary.LittleEndian) + "a", `f:22: …UTF-16`},
	"binary":               {"\x1f\x8b\x08", `f:1: …control character`},
	"line in CRLF UTF-16":  {inUTF16(strings.ReplaceAll(edit("128MiB", "1"), "\n", "\r\n"), binary.BigEndian), `f:18: …no unit`},
	"line in JSON":         {strings.Replace(plainJSON, `"128MiB"`, "512", 1), `f:10: …no unit`},
	"duplicate in JSON":    {strings.Replace(plainJSON, `"env": {}`, `"name": "b"`, 1), `f:10: key "name" appears twice, first on line 9`},
	"cut JSON":             {`{"tenants": [`, `f:1: invalid JSON`},
	"comment in JSON":      {strings.Replace(plainJSON, `"pools"`, "// b\n\"pools\"", 1), `f:8: invalid JSON…remove any comment`},
	"code fence":           {"```yaml\n" + plain + "```\n", `f:1: …Markdown code fence`},
	"blank quota":          {edit("sessions: 0", "sessions: "), `f:3: sessions: has no value`},

	"empty":          {"", "f:1: the file declares nothing"},
	"only a BOM":     {byteOrderMark, "f:1: the file declares nothing"},
	"only comments":  {"# a\n---\n", "f:1: the file declares nothing"},
	"only anchors":   {"x-a: &a {vcpus: 1}\n", "f:1: the file declares nothing"},
	"only a heading": {"tenants:\n", "f:1: the file declares nothing"},
	"empty object":   {"{}", "f:1: the file declares nothing"},

	"alias cycle": {"x-a: &a [*a]\n", "f:1: the file nests more than 32"},
	"merge cycle": {"tenants:\n  - &a {<<: *a}\n", "f:2: the file nests more than 32"},
}

func assertOneFault(t *testing.T, text, want string) {
	t.Helper()
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(want), "…", ".*") + ".*$"
	f, err := Parse("f", strings.NewReader(text))
	if f != nil || err == nil || !regexp.MustCompile(pattern).MatchString(err.Error()) {
		t.Errorf("got:\n%v\nwant one line like:\n%s", err, want)
	}
}

func TestMistakesGetFileLineAndFix(t *testing.T) {
	for name, mistake := range mistakes {
		t.Run(name, func(t *testing.T) { assertOneFault(t, mistake.text, mistake.want) })
	}
}

func TestFaultsAreReportedTogetherInOrder(t *testing.T) {
	_, err := Parse("f", strings.NewReader(edit("https", "http", "vcpus", "cpus", "128MiB", "128", "30m", "30", "tickets/read", "a/b")))
	assertEqual(t, []string{"f:7:", "f:17:", "f:18:", "f:20:", "f:21:"}, regexp.MustCompile(`(?m)^f:\d+:`).FindAllString(fmt.Sprint(err), -1))
}

func TestFaultsAreBounded(t *testing.T) {
	for _, item := range []string{"  - name: A\n", "  - name: a\n    size: 1\n"} {
		_, err := Parse("f", strings.NewReader("tenants:\n"+strings.Repeat(item, 500)))
		lines := strings.Split(fmt.Sprint(err), "\n")
		if len(lines) != fleet.MaxProblems+1 || !strings.Contains(lines[fleet.MaxProblems], "more problems") {
			t.Errorf("got %d lines:\n%v", len(lines), err)
		}
	}
}

// aliasBomb expands to 10^levels copies of seed.
func aliasBomb(seed, level string, levels int) string {
	text := "x-0: &a0 " + seed + "\n"
	for i := 1; i <= levels; i++ {
		text += fmt.Sprintf("x-%d: &a%d "+level+"\n", i, i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 10))
	}
	return text
}

func nested(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }

var excesses = map[string]struct{ text, want string }{
	"deep flow":   {"x-a: " + strings.Repeat("[", 1<<20), "f:1: the file nests more than 32"},
	"deep block":  {strings.Repeat("- ", 1<<20), "f:1: the file nests more than 32"},
	"deep JSON":   {nested(5000), "f:1: the file nests more than 32"},
	"just deep":   {plain + "x-a: " + nested(maxDepth), "f:22: the file nests more than 32"},
	"deep alias":  {"x-a: &a " + nested(20) + "\nx-b: " + strings.Replace(nested(20), "[]", "[*a]", 1), "f:2: the file nests more than 32"},
	"alias bomb":  {aliasBomb("a", "[%s]", 20), "f:7: with its aliases expanded"},
	"merge bomb":  {aliasBomb("{a: b}", "{<<: [%s]}", 10), "f:7: with its aliases expanded"},
	"string bomb": {aliasBomb(strings.Repeat("a", 1<<20), "[%s]", 2), "f:3: with its aliases expanded"},
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return copy(p, strings.Repeat("#", len(p))), nil }

func TestOversizedAndNestedInputIsRefused(t *testing.T) {
	for name, excess := range excesses {
		t.Run(name, func(t *testing.T) { assertOneFault(t, excess.text, excess.want) })
	}
	if _, err := Parse("f", endless{}); !strings.Contains(fmt.Sprint(err), "larger than 4 MiB") {
		t.Errorf("got %v for endless input", err)
	}
	parsed(t, plain+"x-a: "+nested(maxDepth-1))
	parsed(t, plainJSON+strings.Repeat(" ", maxFileBytes-len(plainJSON)))
}

func BenchmarkRefusal(b *testing.B) {
	for name, excess := range excesses {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if _, err := Parse("f", strings.NewReader(excess.text)); err == nil {
					b.Fatal("the file was accepted")
				}
			}
		})
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range spellings {
		f.Add(text)
	}
	for _, mistake := range mistakes {
		f.Add(mistake.text)
	}
	f.Add(egress)
	for _, mistake := range egressMistakes {
		f.Add(mistake.text)
	}
	located := regexp.MustCompile(`^f:[1-9]\d*: [^\x00-\x1f]+$`)
	f.Fuzz(func(t *testing.T, text string) {
		got, err := Parse("f", strings.NewReader(text))
		if err != nil {
			for line := range strings.SplitSeq(err.Error(), "\n") {
				if !located.MatchString(line) {
					t.Errorf("malformed fault: %q", line)
				}
			}
			return
		}
		assertJSONLoadsBack(t, got)
		if _, err := fleet.Compile(got); err != nil {
			t.Error(err)
		}
	})
}
