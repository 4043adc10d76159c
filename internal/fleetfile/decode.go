package fleetfile

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

// extensionPrefix marks top-level keys that are ignored, which gives anchors a place to live.
const extensionPrefix = "x-"

// A document may state its version at the top level. One that states none has version 1.
const (
	versionKey    = "version"
	formatVersion = 1
)

// standardTags say nothing that we do not take from the schema anyway.
var standardTags = []string{"!!str", "!!int", "!!float", "!!bool", nullTag, "!!map", "!!seq"}

// restrictions are the keys, besides those of a quota, whose absence allows more.
var restrictions = []protoreflect.Name{
	"expires", "users", "max_request_bytes", "max_response_bytes",
	"dns_tunnel", "address_probe", "denial_burst", "outbound_volume", "canary", "pause_pool_after",
}

func mustHaveValue(field protoreflect.FieldDescriptor) bool {
	return field.HasOptionalKeyword() || slices.Contains(restrictions, field.Name())
}

// A decoder fills messages from YAML nodes. It knows the schema only by reflection.
type decoder struct {
	found *faults
	root  *position
}

// decodeFleet joins the documents' lists, in order.
func decodeFleet(documents []*yaml.Node, found *faults) (*pb.Fleet, *position) {
	d := &decoder{found: found, root: &position{line: 1}}
	f := &pb.Fleet{}
	for _, document := range documents {
		switch {
		case isNull(document):
		case document.Kind == yaml.MappingNode:
			d.message(document, f.ProtoReflect(), d.root)
		default:
			found.addf(document.Line, "expected a fleet, but found %s; use the keys %s", describe(document), strings.Join(keysOf(f.ProtoReflect()), ", "))
		}
	}
	// Applied with --prune, a file that was cut short must not delete the fleet.
	if !found.any() && proto.Size(f) == 0 && d.root.children["tenants"] == nil {
		found.addf(1, `the file declares nothing; add a tenant, or write "tenants: []" if you mean an empty fleet`)
	}
	return f, d.root
}

func keysOf(m protoreflect.Message) []string {
	fields := m.Descriptor().Fields()
	keys := make([]string, fields.Len())
	for i := range keys {
		keys[i] = string(fields.Get(i).Name())
	}
	return keys
}

func (d *decoder) message(n *yaml.Node, m protoreflect.Message, at *position) {
	fields := m.Descriptor().Fields()
	entries := d.entries(n, func(key string) string {
		if field := fields.ByJSONName(key); field != nil {
			return string(field.Name())
		}
		return key
	})
	if at == d.root && !d.knowsVersion(entries) {
		return
	}
	for _, e := range entries {
		if at == d.root && (e.key == versionKey || strings.HasPrefix(e.key, extensionPrefix)) {
			continue
		}
		field := fields.ByName(protoreflect.Name(e.key))
		if field == nil {
			field = d.unknownKey(e, m, entries)
		}
		switch {
		case field == nil:
		case isBlank(e.value) && mustHaveValue(field):
			// A template's unset variable must not lift a limit.
			d.found.addf(e.line, "%s: has no value; write one, or remove the key", field.Name())
		case !isNull(e.value):
			d.field(e.value, m, field, at.child(string(field.Name()), e.line))
		}
	}
}

// knowsVersion reports a version that this release does not read. Faults in the other keys would only mislead.
func (d *decoder) knowsVersion(entries []entry) bool {
	for _, e := range entries {
		if e.key != versionKey || isNull(e.value) {
			continue
		}
		switch version, err := strconv.Atoi(e.value.Value); {
		case err != nil || version < 1:
			d.found.addf(e.line, "%s: is not a version of the format; write %d, or remove the key", versionKey, formatVersion)
			return false
		case version > formatVersion:
			d.found.addf(e.line, "the file has version %d and this release reads %d; upgrade Bulkhead", version, formatVersion)
			return false
		}
	}
	return true
}

// unknownKey reports e and returns the field that it probably means, if any. Reading it as that
// field keeps one typo from also showing as a missing key and as dangling references.
func (d *decoder) unknownKey(e entry, m protoreflect.Message, siblings []entry) protoreflect.FieldDescriptor {
	if d.found.truncated {
		return nil
	}
	keys := keysOf(m)
	kind := "a " + strings.ToLower(string(m.Descriptor().Name()))
	if _, ok := m.Interface().(*pb.Example); ok {
		kind = "an example"
	} else if strings.HasSuffix(kind, "tripwire") {
		kind = "a tripwire"
	} else if kind == "a tripwires" {
		kind = "a pool's tripwires"
	}
	cause := fmt.Sprintf("unknown key %s in %s", spell.Quote(e.key), kind)
	nearest, ok := spell.Nearest(e.key, keys)
	switch before, _, glued := strings.Cut(e.key, ":"); {
	case inCurlyQuotes(e.key):
		d.found.addf(e.line, `%s; replace the curly quotes with straight ones (")`, cause)
	case glued && slices.Contains(keys, before):
		d.found.addf(e.line, "%s; put a space after the colon", cause)
		return nil
	case ok:
		d.found.addf(e.line, "%s; did you mean %q?", cause, nearest)
	default:
		d.found.addf(e.line, "%s; check its indentation, or use one of %s", cause, strings.Join(keys, ", "))
	}
	if !ok || slices.ContainsFunc(siblings, func(e entry) bool { return e.key == nearest }) {
		return nil
	}
	return m.Descriptor().Fields().ByName(protoreflect.Name(nearest))
}

func (d *decoder) field(n *yaml.Node, m protoreflect.Message, field protoreflect.FieldDescriptor, at *position) {
	switch {
	case field.IsList():
		if d.expect(n, yaml.SequenceNode, field, at) {
			d.list(n, m.Mutable(field).List(), field, at)
		}
	case field.IsMap():
		if d.expect(n, yaml.MappingNode, field, at) {
			d.textMap(n, m.Mutable(field).Map(), field, at)
		}
	default:
		if value, ok := d.value(n, m.NewField(field), field, at); ok {
			m.Set(field, value)
		}
	}
}

func (d *decoder) list(n *yaml.Node, list protoreflect.List, field protoreflect.FieldDescriptor, at *position) {
	for _, item := range n.Content {
		// An unreadable item stays as a blank, so that indexes and positions agree.
		value, _ := d.value(resolveAlias(item), list.NewElement(), field, at.child(strconv.Itoa(list.Len()), item.Line))
		list.Append(value)
	}
}

// textMap takes values exactly as written: NO, 010 and 1.10 are not false, 8 and 1.1.
func (d *decoder) textMap(n *yaml.Node, m protoreflect.Map, field protoreflect.FieldDescriptor, at *position) {
	for _, e := range d.entries(n, func(key string) string { return key }) {
		if value, ok := d.value(e.value, m.NewValue(), field, at.child(e.key, e.line)); ok {
			m.Set(protoreflect.ValueOfString(e.key).MapKey(), value)
		}
	}
}

// value reads a field's value, or one element of it. It returns blank if it cannot.
func (d *decoder) value(n *yaml.Node, blank protoreflect.Value, field protoreflect.FieldDescriptor, at *position) (protoreflect.Value, bool) {
	if m, ok := blank.Interface().(protoreflect.Message); ok && !isWrittenAsScalar(m) {
		if !d.expect(n, yaml.MappingNode, field, at) {
			return blank, false
		}
		d.message(n, m, at)
		return blank, true
	}
	if !d.expect(n, yaml.ScalarNode, field, at) {
		return blank, false
	}
	value, err := parseScalar(n, blank, field)
	if err != nil {
		d.refuse(field, at, err.Error())
		return blank, false
	}
	return value, true
}

func (d *decoder) expect(n *yaml.Node, kind yaml.Kind, field protoreflect.FieldDescriptor, at *position) bool {
	switch {
	case n.Style&yaml.TaggedStyle != 0 && !slices.Contains(standardTags, n.Tag):
		d.refuse(field, at, fmt.Sprintf(`the YAML tag %s is not supported; remove it, or quote a value that starts with "!"`, spell.Quote(n.Tag)))
	case n.Kind == kind:
		return true
	case kind == yaml.SequenceNode:
		d.refuse(field, at, fmt.Sprintf(`expected a list, but found %s; start each item with "- ", or write [a, b]`, describe(n)))
	case kind == yaml.MappingNode:
		d.refuse(field, at, fmt.Sprintf(`expected keys and values, but found %s; write "key: value", with a space after the colon`, describe(n)))
	default:
		d.refuse(field, at, fmt.Sprintf("expected one value, but found %s; write one, in quotes if it has brackets or a colon", describe(n)))
	}
	return false
}

func (d *decoder) refuse(field protoreflect.FieldDescriptor, at *position, message string) {
	at.unreadable = true
	d.found.addf(at.line, "%s: %s", field.Name(), message)
}
