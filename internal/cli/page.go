package cli

import (
	"bytes"
	"cmp"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// page is text for a person. Everything written to it is made printable, because much of it
// was chosen by a guest or by another user.
type page struct {
	text   bytes.Buffer
	colour bool
	// rows wait for the end of their table, which decides the widths.
	rows [][]any
}

func (p *page) linef(format string, args ...any) { p.tintedf(plain, format, args...) }

func (p *page) tintedf(t tint, format string, args ...any) {
	p.endTable()
	p.text.WriteString(p.paint(t, printable(fmt.Sprintf(format, args...))) + "\n")
}

// lines writes text that keeps its line breaks, such as PEM.
func (p *page) lines(text string) {
	for line := range strings.Lines(text) {
		p.linef("%s", strings.TrimRight(line, "\r\n"))
	}
}

func (p *page) gap() { p.linef("") }

// row writes one row of a table. Adjacent rows are aligned, and an empty cell shows as "-".
func (p *page) row(cells ...any) { p.rows = append(p.rows, cells) }

// field writes "Name: value", unless the value is empty.
func (p *page) field(name string, value any) {
	if fmt.Sprint(value) != "" {
		p.row(name+":", value)
	}
}

func (p *page) endTable() {
	new(growingTable).write(p, p.rows)
	p.rows = nil
}

// growingTable aligns rows that are printed batch by batch. Its columns only ever widen.
type growingTable struct{ widths []int }

func (t *growingTable) write(p *page, rows [][]any) {
	const gutter = 2
	for _, row := range rows {
		for i, cell := range row[:len(row)-1] {
			if i == len(t.widths) {
				t.widths = append(t.widths, 0)
			}
			t.widths[i] = max(t.widths[i], utf8.RuneCountInString(cellText(cell)))
		}
	}
	for _, row := range rows {
		for i, cell := range row {
			text := cellText(cell)
			shade, _ := cell.(tinted)
			p.text.WriteString(p.paint(shade.tint, text))
			if i < len(row)-1 {
				p.text.WriteString(strings.Repeat(" ", t.widths[i]-utf8.RuneCountInString(text)+gutter))
			}
		}
		p.text.WriteByte('\n')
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
