package cli

import (
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// usageColumns only ever grows, at its end.
var usageColumns = []string{
	"id", "kind", "session", "tenant", "pool", "node", "state", "drill", "vcpus", "memory_mib", "start_time", "end_time",
	"placed_seconds", "core_seconds", "memory_mib_seconds", "held_seconds", "parked_seconds", "bytes_sent", "bytes_received", "destinations", "labels",
}

func writeUsageCSV(w io.Writer, records []*pb.UsageRecord) error {
	out := csv.NewWriter(w)
	_ = out.Write(usageColumns) // Error has the first failure.
	for _, r := range records {
		sent, received := totalBytes(r)
		destinations := map[string]map[string]uint64{}
		for _, used := range r.Destinations {
			destinations[used.Destination] = map[string]uint64{"bytes_sent": used.BytesSent, "bytes_received": used.BytesReceived}
		}
		var row []string
		for _, value := range []any{
			r.Id, r.Kind, r.Session, r.Tenant, r.Pool, r.Node, r.State, r.Drill, r.Vcpus, r.MemoryMib, formatMillis(r.StartTime), formatMillis(r.EndTime),
			fixedPoint(r.PlacedMs, 3), fixedPoint(r.CoreUs, 6), fixedPoint(r.MemoryMibMs, 3), fixedPoint(r.HeldMs, 3), fixedPoint(r.ParkedMs, 3),
			sent, received, jsonObject(destinations), jsonObject(r.Labels),
		} {
			row = append(row, inertCell(fmt.Sprint(value)))
		}
		_ = out.Write(row)
	}
	if out.Flush(); out.Error() != nil {
		return fmt.Errorf("cannot write the output: %w", out.Error())
	}
	return nil
}

func formatMillis(at *timestamppb.Timestamp) string {
	if at == nil {
		return ""
	}
	return at.AsTime().Format("2006-01-02T15:04:05.000Z")
}

// jsonObject is in ASCII, so that inertCell loses nothing of it, whatever encoding its reader assumes.
func jsonObject[V any](values map[string]V) string {
	if len(values) == 0 {
		return "{}"
	}
	encoded, _ := json.Marshal(values) // They are strings and numbers.
	var ascii strings.Builder
	for _, unit := range utf16.Encode([]rune(string(encoded))) {
		if unit > '~' {
			fmt.Fprintf(&ascii, `\u%04x`, unit)
		} else {
			ascii.WriteByte(byte(unit))
		}
	}
	return ascii.String()
}

// inertCell keeps a spreadsheet from taking any part of a cell for a formula. In some languages
// one splits cells at semicolons, so those are written as JSON would escape them.
func inertCell(text string) string {
	text = strings.ReplaceAll(printable(text), ";", `\u003b`)
	if first, _ := utf8.DecodeRuneInString(text); text != "" && first != '{' && (first > unicode.MaxASCII || !unicode.IsLetter(first) && !unicode.IsDigit(first)) {
		return "'" + text
	}
	return text
}
