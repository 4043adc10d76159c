package fleet

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

// MaxProblems is how many faults one error lists. A last entry says when there were more.
const MaxProblems = 50

// Path leads from a Fleet message to a value, through field names, list indexes and map keys:
// {"pools", "2", "memory"}. Indexes are those of the input, before it was sorted.
type Path []string

// Problem is one fault in a fleet.
type Problem struct {
	// Path is where the fault is, or where a missing value belongs. It is empty for the whole fleet.
	Path Path
	// First is where a duplicate was first declared, and nil for other faults.
	First Path
	// Subject names the object and field for someone who has no file: "pool acme/support: memory".
	Subject string
	// Message is the cause and, after a semicolon, the fix.
	Message string
}

func (p Problem) Error() string {
	if p.Subject == "" {
		return p.Message
	}
	return p.Subject + ": " + p.Message
}

// Problems is the error for an invalid fleet. It prints one fault on each line.
type Problems []Problem

func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.Error()
	}
	return strings.Join(lines, "\n")
}

// A site is a place in a fleet at which problems can be reported.
type site struct {
	problems *Problems
	path     Path
	subject  string
}

func newSite() site { return site{problems: new(Problems)} }

func (s site) step(step string) site {
	s.path = append(slices.Clip(s.path), step)
	return s
}

func (s site) about(subject string) site {
	if s.subject != "" {
		subject = s.subject + ": " + subject
	}
	s.subject = subject
	return s
}

func (s site) field(name string) site { return s.step(name).about(name) }

func (s site) index(i int) site { return s.step(strconv.Itoa(i)) }

// object is the i-th of the tenants, destinations, pools or tools. It is called by its name if
// that is fit to print, and else by its position.
func (s site) object(kind string, i int, tenant, name string) site {
	label := name
	switch {
	case !namePattern.MatchString(name):
		label = "#" + strconv.Itoa(i+1)
	case namePattern.MatchString(tenant):
		label = tenant + "/" + name
	}
	return s.step(kind + "s").index(i).about(kind + " " + label)
}

func (s site) full() bool { return len(*s.problems) > MaxProblems }

func (s site) add(p Problem) {
	if s.full() {
		return
	}
	p.Path, p.Subject = s.path, s.subject
	if len(*s.problems) == MaxProblems {
		p = Problem{Message: "there are more problems; fix these and try again"}
	}
	*s.problems = append(*s.problems, p)
}

func (s site) failf(format string, args ...any) {
	s.add(Problem{Message: fmt.Sprintf(format, args...)})
}

// check reports err, if there is one, and returns whether all is well.
func (s site) check(err error) bool {
	if err != nil {
		s.add(Problem{Message: err.Error()})
	}
	return err == nil
}

// require reports a missing value, and returns whether there is one.
func (s site) require(value, fix string) bool {
	if value == "" {
		s.failf("is missing; %s", fix)
	}
	return value != ""
}

// atMost reports a list that is too long, and returns whether it is within its limit.
func (s site) atMost(n, limit int) bool {
	if n > limit {
		s.failf("has %d entries; keep at most %d", n, limit)
	}
	return n <= limit
}

// unknown reports a word that is not among the known ones, and offers the nearest before the fix.
func (s site) unknown(cause, word string, known []string, fix string) {
	if s.full() {
		return
	}
	if nearest, ok := spell.Nearest(word, known); ok {
		fix = fmt.Sprintf("did you mean %q? If not, %s", nearest, fix)
	}
	s.failf("%s; %s", cause, fix)
}

func (s site) err() error {
	if len(*s.problems) == 0 {
		return nil
	}
	return *s.problems
}

// declared remembers where each name of one list first appeared.
type declared map[string]Path

func (d declared) once(at site, name, message string) {
	if first, ok := d[name]; ok {
		at.add(Problem{First: first, Message: message})
	} else if name != "" {
		d[name] = at.path
	}
}
