package chain

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
)

// Split parses a piece of a chain, which must be nothing but the producer's consecutive, intact records.
func Split(producer string, lines []byte) ([]Record, error) { return SplitInto(nil, producer, lines) }

// SplitInto is Split with a buffer, which it overwrites.
func SplitInto(buffer []Record, producer string, lines []byte) ([]Record, error) {
	// The second bound is for a piece that is all newlines.
	records := slices.Grow(buffer[:0], min(bytes.Count(lines, []byte{'\n'}), len(lines)/(2*hashDigits)))
	if err := Walk(producer, lines, func(r Record) { records = append(records, r) }); err != nil {
		return nil, err
	}
	return records, nil
}

// Walk is Split for a caller that need not keep the records. It stops at the first fault.
func Walk(producer string, lines []byte, visit func(Record)) error {
	var last Record
	count := 0
	for line := range bytes.Lines(lines) {
		r, err := parseAfter(last, line)
		switch {
		case err != nil:
		case len(line) > maxLineBytes || !printableASCII(line[:len(line)-1]):
			err = errors.New("it is not a short line of printable ASCII")
		case r.Producer != producer:
			err = errors.New("it is of another chain")
		case !r.Intact():
			err = errors.New("it does not match its hash")
		case r.Time().IsZero():
			err = errors.New("its event does not begin with a time")
		case count > 0 && !r.Follows(last.Head):
			err = errors.New("it does not follow the line before")
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", count+1, err)
		}
		visit(r)
		last, count = r, count+1
	}
	if count == 0 {
		return errors.New("there is no record")
	}
	return nil
}

func printableASCII(text []byte) bool {
	for _, b := range text {
		if b-' ' > '~'-' ' {
			return false
		}
	}
	return true
}
