package fleetfile

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/testing/protocmp"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// The tests name its lines by number.
const plain = `tenants:
  - name: acme
    quota: {sessions: 0, memory: 2GiB}
destinations:
  - name: tickets
    tenant: acme
    url: https://tickets.test
    owner: Zoë
    purpose: Read 🎫
    tools:
      - {name: read, method: GET, path: "/t/{ticket}"}
pools:
  - name: support
    tenant: acme
    sensitivity: internal
    image: builtin:busybox
    vcpus: 2
    memory: 128MiB
    cpu_isolation: cache
    ttl: 30m
    tools: [tickets/read]
`

const plainJSON = `{
	"tenants": [{"name": "acme", "quota": {"sessions": 0, "memory": "2GiB", "cores": null}}],
	"destinations": [{
		"name": "tickets", "tenant": "acme", "url": "https:\/\/tickets.test",
		"owner": "Zo\u00eb", "purpose": "Read \ud83c\udfab", "credential": null, "private_ranges": [],
		"tools": [{"name": "read", "method": "GET", "path": "/t/{ticket}"}]
	}],
	"pools": [{
		"name":"support","tenant":"acme","sensitivity":"internal","image":"builtin:busybox",
		"vcpus": 2, "memory": "128MiB", "disk": "", "cpuIsolation": "cache", "ttl": "1800s", "env": {},
		"tools": ["tickets/read"]
	}]
}`

// edit applies pairs of old and new text to the plain file.
func edit(pairs ...string) string {
	text := plain
	for i := 0; i < len(pairs); i += 2 {
		if !strings.Contains(text, pairs[i]) {
			panic("the plain file lacks " + pairs[i])
		}
		text = strings.Replace(text, pairs[i], pairs[i+1], 1)
	}
	return text
}

func inUTF16(text string, order binary.AppendByteOrder) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func parsed(t testing.TB, text string) *pb.Fleet {
	t.Helper()
	f, err := Parse("f", strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func loaded(t *testing.T, path string) *pb.Fleet {
	t.Helper()
	f, err := Load(path)
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func assertEqual(t testing.TB, want, got any) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

var spellings = map[string]string{
	"BOM":                 byteOrderMark + plain,
	"CRLF":                strings.ReplaceAll(plain, "\n", "\r\n"),
	"CR":                  strings.ReplaceAll(plain, "\n", "\r"),
	"no final newline":    strings.TrimSpace(plain),
	"UTF-16LE":            inUTF16(plain, binary.LittleEndian),
	"UTF-16BE":            inUTF16(plain, binary.BigEndian),
	"UTF-16LE, BOM, CRLF": inUTF16(byteOrderMark+strings.ReplaceAll(plain, "\n", "\r\n"), binary.LittleEndian),
	"UTF-16BE, BOM":       inUTF16(byteOrderMark+plain, binary.BigEndian),
	"documents":           "---\n# none\n---\n" + edit("destinations:", "...\n---\ndestinations:", "pools:", "---\npools: []\n---\npools:") + "---\n",
	"joined files":        byteOrderMark + edit("pools:", byteOrderMark+"---\npools:"),
	"anchors":             edit("name: acme", "name: &t acme", "tenant: acme", "tenant: *t"),
	"merge keys": "x-a: &a {vcpus: 2, ttl: 1h}\nx-b: &b {<<: *a, memory: 128MiB}\nx-c: &c {memory: 1GiB, cpuIsolation: node}\n" +
		edit("    vcpus: 2\n    memory: 128MiB\n", "", "ttl: 30m", "ttl: 30m\n    <<: [*b, *c]"),
	"JSON":                 plainJSON,
	"JSON in UTF-16":       inUTF16(byteOrderMark+plainJSON, binary.LittleEndian),
	"letter case":          edit("internal", "Internal", "GET", "get", "cache", "CACHE", "https://tickets", "HTTPS://Tickets"),
	"128Mi":                edit("128MiB", "128Mi"),
	"128 MiB":              edit("128MiB", "128 MiB", "2GiB", "2048\u00a0mib"),
	"quoted numbers":       edit("vcpus: 2", `vcpus: "2"`, "sessions: 0", "sessions: '0'"),
	"number with a point":  edit("vcpus: 2", "vcpus: 2.0"),
	"durations":            edit("30m", "0h 29m 60s"),
	"defaults written out": plain + "    disk: 1GiB\n    overcommit: 1\n    env:\n",
	"folded text":          edit("Read 🎫", ">\n      Read\n      🎫"),
	"standard tags":        edit("vcpus: 2", "vcpus: !!int 2", "name: acme", "name: !!str acme"),
}

func TestFilesAsPeopleSaveThemGiveTheSameFleet(t *testing.T) {
	want := &pb.Fleet{}
	err := protojson.Unmarshal([]byte(strings.Replace(plainJSON, `"disk": ""`, `"disk": "1GiB", "overcommit": 1, "on_disconnect": "freeze"`, 1)), want)
	if err != nil {
		t.Fatal(err)
	}
	assertEqual(t, want, parsed(t, plain))
	for name, text := range spellings {
		t.Run(name, func(t *testing.T) { assertEqual(t, want, parsed(t, text)) })
	}
}

func TestAPoolMayBeWarmAndPark(t *testing.T) {
	f := parsed(t, edit("cpu_isolation: cache", "warm: 3\n    park_after: 90s"))
	if pool := f.Pools[0]; pool.Warm != 3 || pool.ParkAfter.AsDuration().Seconds() != 90 {
		t.Errorf("got %v", pool)
	}
	assertJSONLoadsBack(t, f)
	assertEqual(t, parsed(t, plain), parsed(t, plain+"    warm: 0\n"))
}

func TestEnvValuesKeepTheirText(t *testing.T) {
	f := parsed(t, plain+`    env:
      NO: NO
      OCTAL: 010
      VERSION: 1.10
      DATE: 2024-01-02
      NULL: null
      EMPTY:
      PADDED: " a "
      CURLY: "“a”"
      LINES: |
        one
        	two
`)
	assertEqual(t, map[string]string{
		"NO": "NO", "OCTAL": "010", "VERSION": "1.10", "DATE": "2024-01-02", "NULL": "null",
		"EMPTY": "", "PADDED": " a ", "CURLY": "“a”", "LINES": "one\n\ttwo\n",
	}, f.Pools[0].Env)

	f = parsed(t, strings.Replace(plainJSON, `"env": {}`, `"env": {"A": 1.10, "B": true, "C": null}`, 1))
	assertEqual(t, map[string]string{"A": "1.10", "B": "true", "C": ""}, f.Pools[0].Env)
}

func assertJSONLoadsBack(t testing.TB, f *pb.Fleet) {
	t.Helper()
	for _, options := range []protojson.MarshalOptions{
		{UseProtoNames: true, EmitUnpopulated: true, Indent: "\t"},
		{EmitDefaultValues: true},
	} {
		data, err := options.Marshal(f)
		if err != nil {
			t.Fatal(err)
		}
		assertEqual(t, f, parsed(t, string(data)))
	}
}

func TestJSONOfANormalisedFleetLoadsBack(t *testing.T) {
	assertJSONLoadsBack(t, loaded(t, testkit.RepoPath(t, "examples", "fleet.yaml")))
	assertJSONLoadsBack(t, parsed(t, plain+`    env: {A: "", B: "\x7f\N\L\uFEFF\e"}`))
	assertJSONLoadsBack(t, &pb.Fleet{})
}

func TestExampleMatchesTheDesign(t *testing.T) {
	design := testkit.RepoPath(t, "..", "shared", "examples", "fleet.yaml")
	if _, err := os.Stat(design); err != nil {
		testkit.Missing(t, "the design's example: %v", err)
	}
	example := loaded(t, testkit.RepoPath(t, "examples", "fleet.yaml"))
	for _, d := range example.Destinations {
		d.Expect = nil // They grant nothing.
	}
	assertEqual(t, loaded(t, design), example)
}

func TestReferenceCoversEveryKeyAndItsExamplesLoad(t *testing.T) {
	page, err := os.ReadFile(testkit.RepoPath(t, "docs", "fleet-file.md"))
	if err != nil {
		t.Fatal(err)
	}
	for _, keys := range [][]string{
		keysOf((&pb.Fleet{}).ProtoReflect()), keysOf((&pb.Tenant{}).ProtoReflect()), keysOf((&pb.Quota{}).ProtoReflect()),
		keysOf((&pb.Destination{}).ProtoReflect()), keysOf((&pb.Credential{}).ProtoReflect()),
		keysOf((&pb.Tool{}).ProtoReflect()), keysOf((&pb.Pool{}).ProtoReflect()),
	} {
		for _, key := range keys {
			if !regexp.MustCompile("(?m)^\\| `(\\w+\\.)?" + key + "[`.]").Match(page) {
				t.Errorf("no table has the key %s", key)
			}
		}
	}
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(page, -1)
	if len(examples) == 0 {
		t.Error("the page has no example")
	}
	for _, example := range examples {
		parsed(t, string(example[1]))
	}
}

func TestLoadResolvesLayoutsAgainstTheFile(t *testing.T) {
	root := t.TempDir()
	t.Chdir(root)
	if err := os.Mkdir("conf", 0o700); err != nil {
		t.Fatal(err)
	}
	digest := "@sha256:" + strings.Repeat("a", 64)
	for image, want := range map[string]string{
		"oci:./img:v1" + digest: "oci:" + root + "/conf/img:v1" + digest,
		"oci:../img":            "oci:" + root + "/img",
		"oci:/srv/img":          "oci:/srv/img",
		"registry.test/a:v1":    "registry.test/a:v1",
	} {
		path := filepath.Join("conf", "fleet.yaml")
		if err := os.WriteFile(path, []byte(edit("builtin:busybox", image)), 0o600); err != nil {
			t.Fatal(err)
		}
		assertEqual(t, want, loaded(t, path).Pools[0].Image)
	}
	if _, err := Load("absent.yaml"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v for a missing file", err)
	}
}
