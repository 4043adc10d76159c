package fleetfile

import (
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode"

	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// TestGeneratedSchema builds the schema from what the parser goes by: the Fleet message, the
// patterns of its scalars, and the rules of package fleet.
func TestGeneratedSchema(t *testing.T) {
	b := schemaBuilder{t: t, comments: fieldComments(t)}
	root := b.message((&pb.Fleet{}).ProtoReflect().Descriptor(), "#")
	root["$schema"] = "http://json-schema.org/draft-07/schema#"
	root["title"] = "Bulkhead fleet file"
	root["description"] = "Tenants, the destinations that they may be granted, and their pools. `bulkhead validate` checks more than this schema can."
	root["type"] = []string{"object", "null"}
	root["properties"].(object)[versionKey] = object{"description": "Of the file's format: 1 if absent.", "enum": []any{formatVersion, "1", nil}}
	root["properties"].(object)[versionKey] = object{
		"description": "The version of the file's format.", "type": []string{"integer", "string", "null"},
		"minimum": 1, "maximum": formatVersion, "pattern": `^\d+$`, "default": 1,
	}
	root["patternProperties"] = object{"^" + extensionPrefix: object{"description": "Ignored, and so a home for anchors."}}
	text, err := json.MarshalIndent(root, "", "  ")
	if err != nil {
		t.Fatal(err)
	}
	testkit.Generated(t, "fleet.schema.json", string(text)+"\n")
}

type object = map[string]any

// anyScalar is what may stand for text, which is taken as it is written.
var anyScalar = []string{"string", "number", "boolean"}

type schemaBuilder struct {
	t        *testing.T
	comments map[string]string
}

// message describes the mapping whose schema is at this JSON pointer.
func (b schemaBuilder) message(m protoreflect.MessageDescriptor, pointer string) object {
	properties, aliases := object{}, object{}
	var required []string
	for i := range m.Fields().Len() {
		field := m.Fields().Get(i)
		name := string(field.Name())
		properties[name] = b.field(field, pointer+"/properties/"+name)
		// As a pattern, the key in camel case is accepted but not suggested.
		if field.JSONName() != name {
			aliases["^"+field.JSONName()+"$"] = object{"$ref": pointer + "/properties/" + name}
		}
		if fleet.ShapeOf(field).Required {
			required = append(required, name)
		}
	}
	schema := object{"type": []string{"object"}, "properties": properties, "additionalProperties": false}
	if len(aliases) > 0 {
		schema["patternProperties"] = aliases
	}
	if len(required) > 0 {
		schema["required"] = required
	}
	return schema
}

func (b schemaBuilder) field(field protoreflect.FieldDescriptor, pointer string) (schema object) {
	shape := fleet.ShapeOf(field)
	switch {
	case field.IsMap():
		schema = object{"type": []string{"object"}, "additionalProperties": object{"type": slices.Concat(anyScalar, []string{"null"})}}
	case field.IsList():
		schema = object{"type": []string{"array"}, "items": b.value(field, shape, pointer+"/items")}
		if shape.Max > 0 {
			schema["maxItems"] = shape.Max
		}
	default:
		schema = b.value(field, shape, pointer)
	}
	// A schema cannot tell a null from a blank key, which must not lift a limit.
	if !shape.Required && !mustHaveValue(field) {
		schema["type"] = slices.Concat(schema["type"].([]string), []string{"null"})
	}
	if shape.Default != nil {
		schema["default"] = shape.Default
	}
	name := string(field.Parent().Name() + "." + field.Name())
	if schema["description"] = b.comments[name]; b.comments[name] == "" {
		b.t.Errorf("%s needs a comment in its .proto file, for editors to show", name)
	}
	return schema
}

// value describes a field's value, or one item of it.
func (b schemaBuilder) value(field protoreflect.FieldDescriptor, shape fleet.Shape, pointer string) object {
	switch field.Kind() {
	case protoreflect.StringKind:
		return textSchema(shape, !shape.Required && !field.IsList() && !field.HasPresence())
	case protoreflect.BoolKind:
		return object{"type": []string{"boolean", "string"}, "pattern": anyCase("true", "false")}
	case protoreflect.Uint32Kind:
		schema := object{"type": []string{"integer", "string"}, "pattern": wholeNumber.String(), "minimum": 1}
		if mayBeZero(field) {
			schema["minimum"] = 0
		}
		if shape.Max > 0 {
			schema["maximum"] = shape.Max
		}
		return schema
	case protoreflect.Uint64Kind:
		// Few validators know Unicode's classes.
		return object{"type": []string{"integer", "string"}, "pattern": strings.ReplaceAll(byteCount.String(), `\p{Zs}`, `\s`), "minimum": 0}
	}
	switch field.Message().FullName() {
	case "google.protobuf.Duration":
		return object{"type": []string{"string"}, "pattern": duration.String()}
	case "google.protobuf.Timestamp":
		return object{"type": []string{"string"}, "pattern": `^\d{4}-\d\d-\d\d(T[\d:.]+(Z|[+-]\d\d:\d\d))?$`}
	}
	return b.message(field.Message(), pointer)
}

func textSchema(shape fleet.Shape, mayBeEmpty bool) object {
	schema, pattern := object{"type": anyScalar}, shape.Pattern
	if shape.Words != nil {
		// Editors suggest examples as they do an enum, which would refuse other letter cases.
		schema["examples"], pattern = shape.Words, anyCase(shape.Words...)
		schema["patternErrorMessage"] = "Write one of " + strings.Join(shape.Words, ", ") + "."
	}
	if pattern == "" {
		return schema
	}
	// A pattern says nothing about a number, so one is let in only where it would match.
	if !regexp.MustCompile(pattern).MatchString("1") {
		schema["type"] = []string{"string"}
	}
	if schema["pattern"] = pattern; mayBeEmpty {
		schema["pattern"] = "^$|" + pattern
	}
	return schema
}

// anyCase spells out what JavaScript's patterns have no flag for.
func anyCase(words ...string) string {
	var pattern strings.Builder
	for _, r := range strings.Join(words, "|") {
		if unicode.IsLetter(r) {
			pattern.WriteString(string([]rune{'[', unicode.ToLower(r), unicode.ToUpper(r), ']'}))
		} else {
			pattern.WriteRune(r)
		}
	}
	return "^(" + pattern.String() + ")$"
}

// fieldComments returns the comments of the .proto files by "Message.field". The generated code has them, and descriptors do not.
func fieldComments(t *testing.T) map[string]string {
	paths, _ := filepath.Glob(testkit.RepoPath(t, "api", "bulkhead", "v1", "*.pb.go"))
	comments := map[string]string{}
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments|parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		var message string
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.TypeSpec:
				message = node.Name.Name
			case *ast.Field:
				if node.Tag != nil {
					name, _, _ := strings.Cut(reflect.StructTag(strings.Trim(node.Tag.Value, "`")).Get("json"), ",")
					comments[message+"."+name] = strings.Join(strings.Fields(node.Doc.Text()), " ")
				}
			}
		}
	}
	return comments
}
