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

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

var (
	wholeNumber = regexp.MustCompile(`^(\d+)(\.0)?$`)
	anyNumber   = regexp.MustCompile(`^\d{1,20}(\.\d{1,20})?$`)
	// A capital M could mean months.
	duration = regexp.MustCompile(`^(\d+(\.\d+)?\s*(ms|[hHmsS])\s*)+$`)
	days     = regexp.MustCompile(`^(\d{1,4})\s*(?i:d|days?)$`)
)

func isDuration(m protoreflect.Message) bool {
	_, ok := m.Interface().(*durationpb.Duration)
	return ok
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
		if err == nil && count == 0 && !field.HasPresence() {
			// The message cannot tell 0 from unset, so it would silently become the default.
			err = errors.New("0 is out of range; write at least 1, or remove the key to get the default")
		}
		return protoreflect.ValueOfUint32(count), err
	case bool:
		yes := strings.EqualFold(text, "true")
		if !yes && !strings.EqualFold(text, "false") {
			return blank, fmt.Errorf("%s is neither true nor false; write one of those", spell.Quote(text))
		}
		return protoreflect.ValueOfBool(yes), nil
	case protoreflect.Message:
		d, err := parseDuration(text)
		return protoreflect.ValueOfMessage(durationpb.New(d).ProtoReflect()), err
	}
	return blank, fmt.Errorf("a fleet file cannot set a field of type %s; remove the key", field.Kind())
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
