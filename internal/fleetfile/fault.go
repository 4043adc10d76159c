package fleetfile

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

type fault struct {
	line    int
	message string
}

// faults is the error for a bad file.
type faults struct {
	file      string
	list      []fault
	truncated bool
}

func (f *faults) any() bool { return len(f.list) > 0 || f.truncated }

// addf ignores a repeat, as a fault under an anchor is met once for each alias.
func (f *faults) addf(line int, format string, args ...any) {
	if f.truncated && len(f.list) == fleet.MaxProblems {
		return
	}
	switch next := (fault{line, fmt.Sprintf(format, args...)}); {
	case slices.Contains(f.list, next):
	case len(f.list) == fleet.MaxProblems:
		f.truncated = true
	default:
		f.list = append(f.list, next)
	}
}

func (f *faults) Error() string {
	sorted := slices.SortedStableFunc(slices.Values(f.list), func(a, b fault) int { return cmp.Compare(a.line, b.line) })
	var lines []string
	last := 1
	for _, fault := range sorted {
		lines = append(lines, fmt.Sprintf("%s:%d: %s", f.file, fault.line, fault.message))
		last = fault.line
	}
	if f.truncated {
		lines = append(lines, fmt.Sprintf("%s:%d: there are more problems; fix these and try again", f.file, last))
	}
	return strings.Join(lines, "\n")
}

// A position is the line of a value. Positions form a tree in the shape of the Fleet message.
type position struct {
	line int
	// unreadable marks a value that is in the file but did not reach the message.
	unreadable bool
	children   map[string]*position
}

// child returns the position one step down, which is at line unless it is already known.
func (p *position) child(step string, line int) *position {
	if p.children == nil {
		p.children = map[string]*position{}
	}
	if p.children[step] == nil {
		p.children[step] = &position{line: line}
	}
	return p.children[step]
}

// find follows path as far as it goes, so a missing key is found at the object that lacks it.
func (p *position) find(path fleet.Path) *position {
	for _, step := range path {
		if p.children[step] == nil {
			break
		}
		p = p.children[step]
	}
	return p
}
