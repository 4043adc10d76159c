//go:build !race

package scan

import (
	"bytes"
	"encoding/base64"
	"iter"
	"unicode/utf8"
)

const (
	// minBase64Width is the narrowest that tools wrap at.
	minBase64Width = 60
	// maxHashBytes is SHA-512's size. Among a lock file's many hashes, some would begin like a program.
	maxHashBytes = 64
)

// base64Blocks yields what is encoded in a text, with the line where it begins. The secret finder
// decodes too, but only text, and only within a line.
func base64Blocks(text []byte) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		for at, counted, line := 0, 0, 1; at < len(text); {
			if width := base64Run(text[at:]); width < minBase64Width {
				at += max(width, 1)
				continue
			}
			encoded, length := joinWrapped(text[at:])
			line, counted = line+bytes.Count(text[counted:at], []byte("\n")), at
			at += length
			// On an error this is what came before it.
			plain, _ := base64.RawStdEncoding.AppendDecode(nil, bytes.TrimRight(encoded, "="))
			isText, isGzip := len(plain) > 0 && utf8.Valid(plain), bytes.HasPrefix(plain, []byte("\x1f\x8b\x08"))
			if (len(plain) > maxHashBytes || isText || isGzip) && !yield(line, plain) {
				return
			}
		}
	}
}

// joinWrapped takes the run that begins the text, and the lines that continue it.
func joinWrapped(text []byte) (encoded []byte, length int) {
	width, marker := base64Run(text), 0
	if text[0] == '+' && width%4 == 1 { // These are lines that a patch adds.
		marker = 1
	}
	encoded, length = append(encoded, text[marker:width]...), width
	for run := width; run == width && width%4 == marker && text[length-1] != '='; {
		next, broken := bytes.CutPrefix(bytes.TrimPrefix(text[length:], []byte("\r")), []byte("\n"))
		next = bytes.TrimLeft(next, " \t")
		if run = base64Run(next); !broken || run <= marker || run > width {
			break
		}
		encoded, length = append(encoded, next[marker:run]...), len(text)-len(next)+run
	}
	return encoded, length
}

// base64Run measures the base64 that begins the text, with its padding.
func base64Run(text []byte) (n int) {
	for n < len(text) && isBase64(text[n]) {
		n++
	}
	for n < len(text) && text[n] == '=' {
		n++
	}
	return n
}

func isBase64(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '+' || c == '/'
}
