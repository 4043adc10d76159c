package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"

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
		p := &page{colour: a.coloured(a.stdout)}
		render(p)
		p.endTable()
		text = p.text
	}
	if isTerminal(a.stdout) {
		a.writeStderr("") // It may be the one that shows progress.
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
	a.writeStderr("bulkhead: " + printable(fmt.Sprintf(format, args...)) + lineEnd)
}
