package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// print writes a command's one result: value as JSON under --json, otherwise whatever render writes.
func (a *app) print(value any, render func(*page)) error {
	return a.emit(value, "  ", render)
}

// printItem is print for one of a series of results, whose JSON takes one line each.
func (a *app) printItem(value any, render func(*page)) error {
	return a.emit(value, "", render)
}

func (a *app) emit(value any, indent string, render func(*page)) error {
	var text bytes.Buffer
	if a.json {
		if message, ok := value.(proto.Message); ok {
			value = messageJSON{message}
		}
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		encoder.SetIndent("", indent)
		if err := encoder.Encode(value); err != nil {
			return fmt.Errorf("cannot encode the result: %w", err)
		}
		text = *bytes.NewBufferString(escapeControls(text.String()))
	} else {
		p := &page{tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)}
		render(p)
		_ = p.columns.Flush() // A buffer takes every write.
	}
	if _, err := a.stdout.Write(text.Bytes()); err != nil {
		return fmt.Errorf("cannot write the output: %w", err)
	}
	return nil
}

// escapeControls spells out the controls that JSON may leave raw and a terminal would obey. They can only be inside strings.
func escapeControls(encoded string) string {
	var escaped strings.Builder
	for _, r := range encoded {
		if r > '~' && drivesTerminal(r) {
			fmt.Fprintf(&escaped, `\u%04x`, r)
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}

// messageJSON passes a message through encoding/json, which undoes the random spacing of protojson.
type messageJSON struct{ message proto.Message }

func (m messageJSON) MarshalJSON() ([]byte, error) { return transport.JSON.Marshal(m.message) }

// listJSON is the JSON of one repeated field of a message, without the message's other fields.
func listJSON[M proto.Message](field string, messages []M) any {
	list := make([]messageJSON, len(messages))
	for i, message := range messages {
		list[i] = messageJSON{message}
	}
	return map[string]any{field: list}
}

// notef tells the user something on stderr.
func (a *app) notef(format string, args ...any) {
	lineEnd := "\n"
	if a.terminal.isRaw() {
		lineEnd = "\r\n"
	}
	fmt.Fprint(a.stderr, "bulkhead: "+printable(fmt.Sprintf(format, args...))+lineEnd)
}

// page is text for a person. Everything written to it is made printable, because much of it
// was chosen by a guest or by another user.
type page struct{ columns *tabwriter.Writer }

func (p *page) linef(format string, args ...any) {
	fmt.Fprintln(p.columns, printable(fmt.Sprintf(format, args...)))
}

// lines writes text that keeps its line breaks, such as PEM.
func (p *page) lines(text string) {
	for line := range strings.Lines(text) {
		p.linef("%s", strings.TrimRight(line, "\r\n"))
	}
}

func (p *page) gap() { p.linef("") }

// row writes one row of a table. Adjacent rows are aligned, and an empty cell shows as "-".
func (p *page) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = cellText(cell)
	}
	fmt.Fprintln(p.columns, strings.Join(texts, "\t"))
}

// field writes "Name: value", unless the value is empty.
func (p *page) field(name string, value any) {
	if fmt.Sprint(value) != "" {
		p.row(name+":", value)
	}
}

// growingTable aligns rows that are printed batch by batch. Its columns only ever widen.
type growingTable struct{ widths []int }

func (t *growingTable) write(p *page, rows [][]any) {
	for _, row := range rows {
		for i, cell := range row {
			if i == len(t.widths) {
				t.widths = append(t.widths, 0)
			}
			t.widths[i] = max(t.widths[i], utf8.RuneCountInString(cellText(cell)))
		}
	}
	for _, row := range rows {
		padded := slices.Clone(row)
		for i, cell := range row[:len(row)-1] {
			padded[i] = fmt.Sprintf("%-*s", t.widths[i], cellText(cell))
		}
		p.row(padded...)
	}
}

func cellText(cell any) string { return cmp.Or(printable(fmt.Sprint(cell)), "-") }

// printable removes whatever could move the cursor, reorder a line or forge another.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			return ' '
		case drivesTerminal(r):
			return -1
		default:
			return r
		}
	}, text)
}

func drivesTerminal(r rune) bool { return unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) }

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
