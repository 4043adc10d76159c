package fleet

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// Diff lists what turns one normalised fleet into another: tenants, then destinations, then pools,
// each by name. A create lists the fields that are set, an update those that differ, a delete none.
// Nested fields have dotted names: "quota.memory", "tools.download.path", "env.LANG".
func Diff(old, updated *pb.Fleet) []*pb.Change {
	return slices.Concat(
		diffKind("tenant", old.GetTenants(), updated.GetTenants(), (*pb.Tenant).GetName),
		diffKind("destination", old.GetDestinations(), updated.GetDestinations(), fullName),
		diffKind("pool", old.GetPools(), updated.GetPools(), fullName),
	)
}

func diffKind[T proto.Message](kind string, old, updated []T, nameOf func(T) string) []*pb.Change {
	var changes []*pb.Change
	before, after := byName(old, nameOf), byName(updated, nameOf)
	for _, name := range sortedKeys(before, after) {
		was, existed := before[name]
		is, exists := after[name]
		switch {
		case !exists:
			changes = append(changes, &pb.Change{Action: "delete", Kind: kind, Name: name})
		case !existed:
			changes = append(changes, &pb.Change{Action: "create", Kind: kind, Name: name, Fields: diffFields(was, is)})
		case !proto.Equal(was, is):
			changes = append(changes, &pb.Change{Action: "update", Kind: kind, Name: name, Fields: diffFields(was, is)})
		}
	}
	return changes
}

func diffFields(old, updated proto.Message) []*pb.FieldChange {
	before, after := flatFields{}, flatFields{}
	before.add("", old.ProtoReflect())
	after.add("", updated.ProtoReflect())
	var changes []*pb.FieldChange
	for _, field := range sortedKeys(before, after) {
		if before[field] != after[field] {
			changes = append(changes, &pb.FieldChange{Field: field, Old: before[field], New: after[field]})
		}
	}
	return changes
}

func sortedKeys[M ~map[string]V, V any](a, b M) []string {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	return slices.Compact(keys)
}

// flatFields holds the text of each field that is set, by dotted name. It is filled by
// reflection so that no field added to the schema can change unseen.
type flatFields map[string]string

func (f flatFields) add(prefix string, m protoreflect.Message) {
	for field, value := range m.Range {
		name := prefix + string(field.Name())
		switch {
		case field.Name() == "name" || field.Name() == "tenant": // They identify the object.
		case field.IsMap():
			for key, entry := range value.Map().Range {
				// Quoted, so that an empty value differs from none and cannot drive a terminal.
				f[name+"."+key.String()] = strconv.Quote(entry.String())
			}
		case field.IsList():
			f.addList(name, field, value.List())
		case name == "ca":
			f[name] = describeCA(value.String())
		case field.Message() == nil:
			f[name] = value.String()
		default:
			switch m := value.Message().Interface().(type) {
			case *durationpb.Duration:
				f[name] = formatDuration(m.AsDuration())
			case *timestamppb.Timestamp:
				f[name] = m.AsTime().Format(time.RFC3339Nano)
			default:
				f.add(name+".", value.Message())
			}
		}
	}
}

func (f flatFields) addList(name string, field protoreflect.FieldDescriptor, list protoreflect.List) {
	var words []string
	for i := range list.Len() {
		if field.Message() == nil {
			word := list.Get(i).String()
			if strings.ContainsAny(word, `,"`) {
				word = strconv.Quote(word)
			}
			words = append(words, word)
			continue
		}
		item, key := list.Get(i).Message(), strconv.Itoa(i)
		if named, ok := item.Interface().(interface{ GetName() string }); ok {
			key = named.GetName()
		}
		before := len(f)
		if f.add(name+"."+key+".", item); len(f) == before {
			f[name+"."+key] = "declared" // An uninspected destination's tool may have only a name.
		}
	}
	f[name] = strings.Join(words, ", ")
}
