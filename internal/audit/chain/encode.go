package chain

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// Encode adds an event to those that wait for Link, each of which is a line. The event must have a time.
func Encode(events []byte, event *pb.AuditEvent) ([]byte, error) {
	grown, err := appendEvent(events, event)
	if err != nil {
		return events, err
	}
	if len(grown)-len(events) > maxLineBytes-LinkBytes {
		return events, errors.New("the event is too large")
	}
	return append(grown, '\n'), nil
}

// appendEvent writes what protojson would, in ASCII and with no spaces. A gateway does this for every
// request, and protojson takes ten times as long. A test holds the two together, field by field.
func appendEvent(line []byte, e *pb.AuditEvent) ([]byte, error) {
	if !e.GetTime().IsValid() {
		return line, errors.New("the event has no time")
	}
	line = append(appendTime(append(line, beforeTime...), e.GetTime().AsTime()), '"')
	for _, field := range [...]struct{ key, text string }{
		{`,"kind":`, e.Kind}, {`,"action":`, e.Action}, {`,"outcome":`, e.Outcome}, {`,"session":`, e.Session}, {`,"pool":`, e.Pool},
		{`,"tenant":`, e.Tenant}, {`,"node":`, e.Node}, {`,"who":`, e.Who}, {`,"role":`, e.Role}, {`,"traceparent":`, e.Traceparent},
		{`,"subject":`, e.Subject}, {`,"rule":`, e.Rule}, {`,"reason":`, e.Reason},
	} {
		if field.text != "" {
			line = appendText(append(line, field.key...), field.text)
		}
	}
	if len(e.Details) > 0 {
		line = appendDetails(append(line, `,"details":`...), e.Details)
	}
	if e.Count != 0 {
		line = append(strconv.AppendUint(append(line, `,"count":"`...), e.Count, 10), '"')
	}
	return append(line, '}'), nil
}

// appendTime writes fractions of a second in whole groups of three digits.
func appendTime(line []byte, at time.Time) []byte {
	layout := "2006-01-02T15:04:05.000000000Z"
	switch nanos := at.Nanosecond(); {
	case nanos == 0:
		layout = "2006-01-02T15:04:05Z"
	case nanos%1e6 == 0:
		layout = "2006-01-02T15:04:05.000Z"
	case nanos%1e3 == 0:
		layout = "2006-01-02T15:04:05.000000Z"
	}
	return at.AppendFormat(line, layout)
}

func appendDetails(line []byte, details map[string]string) []byte {
	keys := make([]string, 0, 16)
	for key := range details {
		keys = append(keys, key)
	}
	slices.Sort(keys)
	before := byte('{')
	for _, key := range keys {
		line = appendText(append(appendText(append(line, before), key), ':'), details[key])
		before = ','
	}
	return append(line, '}')
}

func standsForItself(r rune) bool { return ' ' <= r && r <= '~' && r != '"' && r != '\\' }

// appendText escapes all but printable ASCII, so that what makes a line safe to print never changes with a release.
func appendText(line []byte, text string) []byte {
	const special, letters = "\"\\\b\f\n\r\t", `"\bfnrt`
	plain := 0
	for plain < len(text) && standsForItself(rune(text[plain])) {
		plain++
	}
	line = append(append(line, '"'), text[:plain]...)
	for _, r := range text[plain:] {
		if standsForItself(r) {
			line = append(line, byte(r))
		} else if at := strings.IndexRune(special, r); at >= 0 {
			line = append(line, '\\', letters[at])
		} else {
			for _, unit := range utf16.AppendRune(nil, r) {
				line = fmt.Appendf(line, `\u%04x`, unit)
			}
		}
	}
	return append(line, '"')
}
