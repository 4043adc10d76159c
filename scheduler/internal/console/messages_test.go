package console

import (
	"os"
	"regexp"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	_ "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// tsc holds the console to messages.d.ts, and this holds that file to the public schema.
func TestTheConsolesTypesAreTheSchemas(t *testing.T) {
	declared, err := os.ReadFile("messages.d.ts")
	if err != nil {
		t.Fatal(err)
	}
	find := func(pattern string, in []byte) [][][]byte {
		matches := regexp.MustCompile(pattern).FindAllSubmatch(in, -1)
		if len(matches) == 0 {
			t.Errorf("nothing matches %s in %.40q", pattern, in)
		}
		return matches
	}
	named := func(name string) protoreflect.Descriptor {
		descriptor, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName("bulkhead.v1." + name))
		if err != nil {
			t.Fatalf("the public API has no %s", name)
		}
		return descriptor
	}

	for _, message := range find(`(?s)\n  interface (\w+) \{(.*?)\}`, declared) {
		for _, field := range find(`(\w+)(\??):`, message[2]) {
			schema := named(string(message[1]) + "." + string(field[1])).(protoreflect.FieldDescriptor)
			// What has no presence is always sent. The other way round, the servers may promise more than the schema.
			if optional := len(field[2]) > 0; optional && !schema.HasPresence() {
				t.Errorf("%s is never absent", schema.FullName())
			}
		}
	}
	for _, call := range find(`"(\w+)/(\w+)": pb\.(\w+);`, declared) {
		method := named(string(call[1]) + "." + string(call[2])).(protoreflect.MethodDescriptor)
		if got := string(method.Output().Name()); got != string(call[3]) {
			t.Errorf("%s returns %s, not %s", method.FullName(), got, call[3])
		}
	}
}
