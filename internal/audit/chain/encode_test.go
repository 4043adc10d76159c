package chain

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"
	"pgregory.net/rapid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// anyEvent goes by the schema, so that a new field which appendEvent leaves out is found.
func anyEvent(t *rapid.T) *pb.AuditEvent {
	text := rapid.OneOf(rapid.String(), rapid.StringMatching(`[\x00-\x7f]*`))
	at := time.Unix(rapid.Int64Range(-1<<32, 1<<36).Draw(t, "seconds"), rapid.Int64Range(0, 1e9-1).Draw(t, "nanos"))
	precision := rapid.SampledFrom([]time.Duration{1, 100, time.Microsecond, time.Millisecond, time.Second}).Draw(t, "precision")
	event := &pb.AuditEvent{Time: timestamppb.New(at.Truncate(precision)), Details: rapid.MapOf(text, text).Draw(t, "details")}
	message := event.ProtoReflect()
	for i := range message.Descriptor().Fields().Len() {
		switch field := message.Descriptor().Fields().Get(i); {
		case field.Name() == "time" || field.Name() == "details":
		case field.Kind() == protoreflect.StringKind:
			message.Set(field, protoreflect.ValueOf(text.Draw(t, field.TextName())))
		case field.Kind() == protoreflect.Uint64Kind:
			message.Set(field, protoreflect.ValueOf(rapid.Uint64().Draw(t, field.TextName())))
		default:
			t.Fatalf("teach this test and appendEvent the field %s", field.Name())
		}
	}
	return event
}

func TestAnEventIsWrittenAsProtojsonWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		event := anyEvent(t)
		spaced, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(event)
		var compact bytes.Buffer
		if err != nil || json.Compact(&compact, spaced) != nil {
			t.Fatal("protojson cannot write it:", err)
		}
		var want strings.Builder
		for _, unit := range utf16.Encode([]rune(compact.String())) {
			if unit <= '~' {
				want.WriteByte(byte(unit))
			} else {
				fmt.Fprintf(&want, `\u%04x`, unit)
			}
		}
		if got, err := appendEvent(nil, event); err != nil || string(got) != want.String() {
			t.Errorf("got  %s (%v)\nwant %s", got, err, &want)
		}
	})
}
