package cli

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

func formatOptional[T any](value *T, absent string) string {
	if value == nil {
		return absent
	}
	return fmt.Sprint(*value)
}

func formatTime(at *timestamppb.Timestamp) string {
	if at == nil {
		return ""
	}
	return at.AsTime().Format(time.RFC3339)
}

func formatAge(since *timestamppb.Timestamp) string {
	if since == nil {
		return ""
	}
	switch age := max(time.Since(since.AsTime()), 0); {
	case age < 2*time.Minute:
		return fmt.Sprintf("%ds", age/time.Second)
	case age < 2*time.Hour:
		return fmt.Sprintf("%dm", age/time.Minute)
	case age < 48*time.Hour:
		return fmt.Sprintf("%dh", age/time.Hour)
	default:
		return fmt.Sprintf("%dd", age/(24*time.Hour))
	}
}

func formatMiB(mib uint32) string { return fleet.FormatSize(int(mib)) }

func formatPairs(values map[string]string) string {
	var words []string
	for _, key := range slices.Sorted(maps.Keys(values)) {
		words = append(words, key+"="+values[key])
	}
	return formatWords(words)
}

// formatWords quotes the words whose ends would otherwise be unclear.
func formatWords(words []string) string {
	words = slices.Clone(words)
	for i, word := range words {
		if word == "" || word != printable(word) || strings.ContainsAny(word, ` "`) {
			words[i] = strconv.Quote(word)
		}
	}
	return strings.Join(words, " ")
}

func plural[N int | uint32 | uint64](n N, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return fmt.Sprintf("%d %ss", n, thing)
}
