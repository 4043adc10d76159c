package fleetfile

import (
	"bytes"
	"encoding/binary"
	"regexp"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

const byteOrderMark = "\uFEFF"

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// decodeText returns the file as UTF-8 with plain line ends and no byte order marks.
func decodeText(data []byte, found *faults) (text string, ok bool) {
	text = string(data)
	if order := utf16Order(data); order != nil {
		text = fromUTF16(data, order)
	}
	// Files that were joined with cat have a mark at the start of each part.
	text = strings.ReplaceAll(lineEnds.Replace(text), "\n"+byteOrderMark, "\n")
	text = strings.TrimLeft(text, byteOrderMark)

	line := 1
	for i, r := range text {
		switch {
		case r == '\n':
			line++
		case r == utf8.RuneError && !strings.HasPrefix(text[i:], string(utf8.RuneError)):
			// Latin-1 cannot be told from other code pages, and a wrong guess would alter env values.
			found.addf(line, "this is neither UTF-8 nor whole UTF-16, perhaps Latin-1 or Windows-1252; save the file as UTF-8")
			return "", false
		case r < ' ' && r != '\t':
			found.addf(line, "the file has the control character %U; remove it, and save the file as UTF-8 text", r)
			return "", false
		}
	}
	return text, true
}

// utf16Order recognises UTF-16 by its mark, or else by the zero half of a first ASCII character.
func utf16Order(data []byte) binary.ByteOrder {
	switch {
	case len(data) < 2 || (data[0] == 0 && data[1] == 0):
		return nil
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}) || data[1] == 0:
		return binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}) || data[0] == 0:
		return binary.BigEndian
	}
	return nil
}

// fromUTF16 ends the text with an invalid byte at the first damage, where library decoders
// would put a replacement character and carry on.
func fromUTF16(data []byte, order binary.ByteOrder) string {
	const damage = "\xff"
	var text strings.Builder
	for len(data) >= 2 {
		r := rune(order.Uint16(data))
		data = data[2:]
		if utf16.IsSurrogate(r) {
			if len(data) < 2 {
				return text.String() + damage
			}
			if r = utf16.DecodeRune(r, rune(order.Uint16(data))); r == utf8.RuneError {
				return text.String() + damage
			}
			data = data[2:]
		}
		text.WriteRune(r)
	}
	if len(data) > 0 {
		return text.String() + damage
	}
	return text.String()
}

// oddSpace matches a character that looks like a space, or like nothing, where YAML needs a real
// space: in the indentation, after a dash, or after the first key's colon.
var oddSpace = regexp.MustCompile(`^[ -]*(?:"?[\w-]+"?: *)?([\x{A0}\x{2000}-\x{200B}\x{202F}\x{205F}\x{2060}\x{3000}\x{FEFF}])`)

// blameOddSpaces replaces the faults of a file that was pasted from a web page or a chat.
// They would be baffling, as the text looks right.
func blameOddSpaces(text string, found *faults) {
	if !strings.ContainsFunc(text, func(r rune) bool { return r >= utf8.RuneSelf }) {
		return
	}
	blamed := faults{file: found.file}
	line := 0
	for content := range strings.Lines(text) {
		line++
		if match := oddSpace.FindStringSubmatch(content); match != nil {
			blamed.addf(line, "this line has a non-breaking or invisible space (%U); retype it as a plain space", []rune(match[1])[0])
		}
	}
	if blamed.any() {
		*found = blamed
	}
}

var curlyQuotes = []rune("“”„‘’‚«»")

// inCurlyQuotes reports whether a word processor has replaced the quotes around s.
func inCurlyQuotes(s string) bool {
	first, size := utf8.DecodeRuneInString(s)
	last, _ := utf8.DecodeLastRuneInString(s[size:])
	return slices.Contains(curlyQuotes, first) && slices.Contains(curlyQuotes, last)
}
