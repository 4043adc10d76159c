package fleetfile

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

var (
	wholeNumber = regexp.MustCompile(`^(\d+)(\.0)?$`)
	anyNumber   = regexp.MustCompile(`^\d{1,20}(\.\d{1,20})?$`)
	// A capital M could mean months.
	duration  = regexp.MustCompile(`^(\d+(\.\d+)?\s*(ms|[hHmsS])\s*)+$`)
	days      = regexp.MustCompile(`^(\d{1,4})\s*(?i:d|days?)$`)
	byteCount = regexp.MustCompile(`^(0|[1-9]\d{0,17})\p{Zs}*(?:([KMGTkmgt])[Ii][Bb]?|[Bb])?$`)
)

func isWrittenAsScalar(m protoreflect.Message) bool {
	switch m.Interface().(type) {
	case *durationpb.Duration, *timestamppb.Timestamp:
		return true
	}
	return false
}

// parseScalar reads n's text as the type of blank. What YAML makes of the text is ignored,
// as its versions disagree: 010 is eight or ten, and NO is false or a word.
func parseScalar(n *yaml.Node, blank protoreflect.Value, field protoreflect.FieldDescriptor) (protoreflect.Value, error) {
	if unquoted := n.Style == 0; unquoted && inCurlyQuotes(n.Value) {
		return blank, errors.New(`the value is in curly quotes; replace them with straight ones ("), or add straight ones to keep them`)
	} else if unquoted && field.IsMap() && strings.TrimSpace(n.Value) != n.Value {
		return blank, errors.New("the value starts or ends with a non-breaking space; remove it, or quote the value to keep it")
	}
	text := strings.TrimSpace(n.Value)
	switch blank.Interface().(type) {
	case string:
		return protoreflect.ValueOfString(n.Value), nil
	case uint32:
		count, err := parseCount(text)
		if err == nil && count == 0 && !mayBeZero(field) {
			err = errors.New("0 is out of range; write at least 1, or remove the key to get the default")
		}
		return protoreflect.ValueOfUint32(count), err
	case uint64:
		count, err := parseBytes(text)
		return protoreflect.ValueOfUint64(count), err
	case bool:
		yes := strings.EqualFold(text, "true")
		if !yes && !strings.EqualFold(text, "false") {
			return blank, fmt.Errorf("%s is neither true nor false; write one of those", spell.Quote(text))
		}
		return protoreflect.ValueOfBool(yes), nil
	case protoreflect.Message:
		if _, ok := blank.Message().Interface().(*timestamppb.Timestamp); ok {
			t, err := parseTime(text)
			return protoreflect.ValueOfMessage(timestamppb.New(t).ProtoReflect()), err
		}
		d, err := parseDuration(text)
		return protoreflect.ValueOfMessage(durationpb.New(d).ProtoReflect()), err
	}
	return blank, fmt.Errorf("a fleet file cannot set a field of type %s; remove the key", field.Kind())
}

// mayBeZero is false where the message cannot tell 0 from unset, and it would silently become another default.
func mayBeZero(field protoreflect.FieldDescriptor) bool {
	return field.HasPresence() || field.Name() == "warm" || field.Name() == "pause_pool_after"
}

func parseCount(text string) (uint32, error) {
	match := wholeNumber.FindStringSubmatch(text)
	if match == nil {
		return 0, fmt.Errorf("%s is not a whole number; write one in plain digits, such as 2", spell.Quote(text))
	}
	n, err := strconv.ParseUint(match[1], 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%s is too large; write at most %d", spell.Quote(text), uint32(math.MaxUint32))
	}
	if len(match[1]) > 1 && match[1][0] == '0' {
		return 0, fmt.Errorf("%s is ambiguous, as a leading zero may mean octal; write %d if you mean that", spell.Quote(text), n)
	}
	return uint32(n), nil
}

func parseBytes(text string) (uint64, error) {
	match := byteCount.FindStringSubmatch(text)
	if match == nil {
		return 0, fmt.Errorf("%s is not a number of bytes; write it like 4096, 64KiB or 10MiB", spell.Quote(text))
	}
	n, _ := strconv.ParseUint(match[1], 10, 64) // The pattern admits only so many digits.
	shift := 10 * strings.Index(" KMGT", strings.ToUpper(match[2]))
	if n > math.MaxInt64>>shift {
		return 0, fmt.Errorf("%s is too large; remove the key to have no limit", spell.Quote(text))
	}
	return n << shift, nil
}

// parseTime takes a bare date as the start of that day in UTC, the earlier of its two meanings.
func parseTime(text string) (time.Time, error) {
	for _, layout := range []string{time.DateOnly, time.RFC3339} {
		if t, err := time.Parse(layout, text); err == nil {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("%s is not a date, or a time with its zone; write it like 2030-01-31 or 2030-01-31T18:00:00Z", spell.Quote(text))
}

func parseDuration(text string) (time.Duration, error) {
	if anyNumber.MatchString(text) {
		return 0, fmt.Errorf("%q has no unit; write %[1]ss, %[1]sm or %[1]sh", text)
	}
	if match := days.FindStringSubmatch(text); match != nil {
		n, _ := strconv.Atoi(match[1]) // The pattern admits only a few digits.
		return 0, fmt.Errorf("%q counts days; write %dh", text, n*24)
	}
	d, err := time.ParseDuration(strings.ToLower(strings.Join(strings.Fields(text), "")))
	if err != nil || !duration.MatchString(text) {
		return 0, fmt.Errorf("%s is not a duration; write it like 90s, 30m or 1h30m", spell.Quote(text))
	}
	return d, nil
}
