package fleetfile

import (
	"encoding/json"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v4"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

var compiledSchema = sync.OnceValues(func() (*jsonschema.Schema, error) {
	document, err := jsonschema.UnmarshalJSON(strings.NewReader(Schema))
	compiler := jsonschema.NewCompiler()
	if err := errors.Join(err, compiler.AddResource("fleet.json", document)); err != nil {
		return nil, err
	}
	return compiler.Compile("fleet.json")
})

// againstSchema checks each document of a file, as an editor does.
func againstSchema(t *testing.T, text string) error {
	t.Helper()
	schema, err := compiledSchema()
	if err != nil {
		t.Fatal(err)
	}
	for documents := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document any
		if err := documents.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			t.Fatal(err)
		}
		value, err := jsonschema.UnmarshalJSON(strings.NewReader(asJSON(t, document)))
		if err != nil {
			t.Fatal(err)
		}
		if err := schema.Validate(value); err != nil {
			return err
		}
	}
}

func asJSON(t *testing.T, value any) string {
	t.Helper()
	text, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// goodFiles are the examples, those in the manual, and those of the other tests.
func goodFiles(t *testing.T) map[string]string {
	files := map[string]string{
		"egress": egress, "wired": wired, "no pause of the pool": strings.Replace(wired, "      pause_pool_after: 3\n", "", 1),
		"artifacts": plain + "    artifacts: {paths: [/out], keep: 1h}\n", "camel case": edit("cpu_isolation", "cpuIsolation"),
		"version": "version: 1\n" + plain,
	}
	for _, name := range []string{"documents", "anchors", "merge keys", "letter case", "128Mi", "quoted numbers", "number with a point", "durations", "defaults written out"} {
		files[name] = spellings[name]
	}
	paths, _ := filepath.Glob(testkit.RepoPath(t, "examples", "*", "fleet.yaml"))
	for _, path := range append(paths, testkit.RepoPath(t, "examples", "fleet.yaml"), testkit.RepoPath(t, "docs", "fleet-file.md")) {
		content, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if filepath.Ext(path) == ".yaml" {
			files[path] = string(content)
		}
		for i, example := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(content, -1) {
			files[path+"#"+strconv.Itoa(i)] = string(example[1])
		}
	}
	return files
}

func TestSchemaAcceptsWhatTheParserDoes(t *testing.T) {
	for name, text := range goodFiles(t) {
		normalised, err := transport.JSON.Marshal(parsed(t, text))
		if err != nil {
			t.Fatal(err)
		}
		if _, err := Parse("f", strings.NewReader(string(normalised))); err != nil {
			t.Errorf("%s, normalised, does not load back: %v", name, err)
		}
		if err := errors.Join(againstSchema(t, text), againstSchema(t, string(normalised))); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestSchemaRefusesMistakesWhereTheyAre(t *testing.T) {
	for _, test := range []struct{ text, at string }{
		{mistakes["unknown key"].text, "/pools/0"},
		{mistakes["unknown section"].text, ""},
		{mistakes["nested x- key"].text, "/pools/0"},
		{mistakes["missing key"].text, "/pools/0"},
		{mistakes["bare size"].text, "/pools/0/memory"},
		{mistakes["decimal size"].text, "/pools/0/memory"},
		{mistakes["bare duration"].text, "/pools/0/ttl"},
		{mistakes["days"].text, "/pools/0/ttl"},
		{mistakes["fraction"].text, "/pools/0/vcpus"},
		{mistakes["zero"].text, "/pools/0/vcpus"},
		{mistakes["overflow"].text, "/pools/0/vcpus"},
		{mistakes["negative"].text, "/tenants/0/quota/sessions"},
		{mistakes["blank quota"].text, "/tenants/0/quota/sessions"},
		{mistakes["value for a list"].text, "/pools/0/tools"},
		{mistakes["list for env"].text, "/pools/0/env"},
		{"version: 2\n" + plain, "/version"},
		{edit("internal", "secret"), "/pools/0/sensitivity"},
		{edit("cpu_isolation: cache", "cpuIsolation: socket"), "/pools/0/cpuIsolation"},
		{edit("name: support", "name: My_Pool"), "/pools/0/name"},
		{edit("tickets/read", "tickets"), "/pools/0/tools/0"},
		{edit("GET", "FETCH"), "/destinations/0/tools/0/method"},
		{plain + "    workload_api: maybe\n", "/pools/0/workload_api"},
		{strings.Replace(egress, "2030-01-31", "soon", 1), "/destinations/0/expires"},
		{strings.Replace(wired, "action: Pause", "bytes: 10", 1), "/pools/0/tripwires/dns_tunnel"},
		{strings.Replace(wired, "64MiB", "64MB", 1), "/pools/0/tripwires/outbound_volume/bytes"},
	} {
		if _, err := Parse("f", strings.NewReader(test.text)); err == nil {
			t.Errorf("the parser accepts:\n%s", test.text)
		}
		if err := againstSchema(t, test.text); err == nil || !strings.Contains(err.Error(), "at '"+test.at+"'") {
			t.Errorf("got %v, want a fault at %q in:\n%s", err, test.at, test.text)
		}
	}
}

// TestSchemaRequiresOnlyWhatTheParserDoes takes each key out in turn.
func TestSchemaRequiresOnlyWhatTheParserDoes(t *testing.T) {
	files, required := goodFiles(t), 0
	for _, name := range []string{"egress", "wired", "artifacts"} {
		var document any
		if err := yaml.Unmarshal([]byte(files[name]), &document); err != nil {
			t.Fatal(err)
		}
		withoutEachKey(document, func(key string) {
			text := asJSON(t, document)
			if againstSchema(t, text) == nil {
				return
			}
			required++
			if _, err := Parse("f", strings.NewReader(text)); err == nil {
				t.Errorf("%s: only the schema requires %s", name, key)
			}
		})
	}
	if required == 0 {
		t.Error("the schema requires nothing")
	}
}

func withoutEachKey(value any, visit func(key string)) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			withoutEachKey(item, visit)
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			kept := value[key]
			delete(value, key)
			visit(key)
			value[key] = kept
			withoutEachKey(kept, visit)
		}
	}
}
