package vm

import (
	"fmt"
	"regexp"
	"strings"
	"unicode"
)

// maxConsoleBytes is how much of the console an error quotes.
const maxConsoleBytes = 2048

// stackTraceLine matches the registers and frames that would push a kernel panic's cause out of view.
var stackTraceLine = regexp.MustCompile(`\+0x[0-9a-f]+/0x[0-9a-f]+|: [0-9a-f]{16}|Code: [0-9a-f]{2} |</?TASK>`)

// WithConsole adds the end of the console to an error. The guest chose those bytes and a terminal
// will show them, so only printable ASCII is kept, and it is set apart from our own words.
func WithConsole(err error, console []byte) error {
	var quote strings.Builder
	for line := range strings.Lines(string(console)) {
		line = strings.Map(printable, strings.TrimSpace(line))
		if line != "" && !stackTraceLine.MatchString(line) {
			quote.WriteString(quotePrefix + line)
		}
	}
	text := quote.String()
	if text == "" {
		return err
	}
	if len(text) > maxConsoleBytes {
		text = quotePrefix + "..." + text[len(text)-maxConsoleBytes:]
	}
	return fmt.Errorf("%w; the console ends with:%s", err, text)
}

const quotePrefix = "\n  | "

func printable(r rune) rune {
	switch {
	case r == '\t':
		return ' '
	case r > unicode.MaxASCII || !unicode.IsPrint(r):
		return '?'
	}
	return r
}
