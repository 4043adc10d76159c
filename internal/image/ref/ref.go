// Package ref parses image references. It knows their syntax only, and does no I/O.
//
// A reference has one of three forms:
//
//	builtin:busybox
//	[REGISTRY/]REPOSITORY[:TAG][@sha256:HEX]
//	oci:PATH[:TAG][@sha256:HEX]
package ref

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Busybox is the only built-in image.
const Busybox = builtinPrefix + "busybox"

const (
	builtinPrefix = "builtin:"
	layoutPrefix  = "oci:"

	maxReferenceBytes  = 4096
	maxRepositoryBytes = 255
)

var (
	digestPattern    = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)
	tagPattern       = regexp.MustCompile(`^\w[\w.-]{0,127}$`)
	registryPattern  = regexp.MustCompile(`^([[:alnum:]]([[:alnum:].-]*[[:alnum:]])?|\[[[:xdigit:]:]+\])(:\d{1,5})?$`)
	componentPattern = regexp.MustCompile(`^[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*$`)
)

// Ref is a well-formed image reference.
type Ref struct {
	// Exactly one of these three is set.
	builtin    bool
	layout     string
	repository string

	tag    string
	digest string
}

// Parse checks the syntax of a reference. It neither expands short names nor adds a default tag.
func Parse(s string) (Ref, error) {
	if len(s) > maxReferenceBytes {
		return Ref{}, fmt.Errorf("cannot parse image reference: it is longer than %d bytes", maxReferenceBytes)
	}
	r, err := parse(s)
	if err != nil {
		return Ref{}, fmt.Errorf("cannot parse image reference %q: %w", s, err)
	}
	return r, nil
}

func parse(s string) (Ref, error) {
	switch {
	case s == Busybox:
		return Ref{builtin: true}, nil
	case s == "":
		return Ref{}, errors.New("it is empty; write " + Busybox + ", REGISTRY/REPOSITORY[:TAG] or oci:PATH[:TAG]")
	case strings.HasPrefix(s, builtinPrefix):
		return Ref{}, errors.New("the only built-in image is " + Busybox)
	case strings.Contains(s, "://"):
		return Ref{}, errors.New("it is not a URL; write REGISTRY/REPOSITORY[:TAG] or oci:PATH[:TAG]")
	case strings.ContainsAny(s[:1], "/.~"):
		return Ref{}, errors.New("a local image layout is written oci:PATH")
	case !utf8.ValidString(s) || strings.ContainsFunc(s, unicode.IsControl):
		return Ref{}, errors.New("it has a control character or is not UTF-8")
	}

	name, isLayout := strings.CutPrefix(s, layoutPrefix)
	name, digest, hasDigest := cutLastElement(name, "@")
	if hasDigest && !digestPattern.MatchString(digest) {
		return Ref{}, errors.New(`a digest is "sha256:" and 64 lower-case hex digits`)
	}
	name, tag, hasTag := cutLastElement(name, ":")
	if hasTag && !tagPattern.MatchString(tag) {
		return Ref{}, errors.New(`a tag is 1 to 128 letters, digits, "_", "." or "-", and starts with neither of the last two`)
	}

	if !isLayout {
		return Ref{repository: name, tag: tag, digest: digest}, checkRepository(name)
	}
	if name == "" {
		return Ref{}, errors.New("the layout's path is missing; write oci:PATH")
	}
	return Ref{layout: name, tag: tag, digest: digest}, nil
}

// cutLastElement cuts at the first separator after the last slash, so that neither a registry's
// port nor a parent directory's name is taken for a tag or a digest.
func cutLastElement(s, separator string) (before, after string, found bool) {
	start := strings.LastIndex(s, "/") + 1
	before, after, found = strings.Cut(s[start:], separator)
	return s[:start] + before, after, found
}

func checkRepository(name string) error {
	if host, rest, ok := strings.Cut(name, "/"); ok && strings.ContainsAny(host, ".:") {
		if !registryPattern.MatchString(host) {
			return fmt.Errorf("registry %q is not HOST or HOST:PORT", host)
		}
		name = rest
	}
	if len(name) > maxRepositoryBytes {
		return fmt.Errorf("the repository's name is longer than %d bytes", maxRepositoryBytes)
	}
	for component := range strings.SplitSeq(name, "/") {
		if !componentPattern.MatchString(component) {
			return fmt.Errorf(`repository %q must be lower-case letters and digits, separated by "/", ".", "_" or "-"`, name)
		}
	}
	return nil
}

// String returns the reference in a form that parses to the same Ref.
func (r Ref) String() string {
	if r.builtin {
		return Busybox
	}
	s := r.repository
	if r.layout != "" {
		s = layoutPrefix + r.layout
	}
	if r.tag != "" {
		s += ":" + r.tag
	}
	if r.digest != "" {
		s += "@" + r.digest
	}
	return s
}

// Pinned reports whether the reference needs no resolving: it has a digest, or is built in.
func (r Ref) Pinned() bool { return r.builtin || r.digest != "" }

// Builtin reports whether the reference is [Busybox].
func (r Ref) Builtin() bool { return r.builtin }

// LayoutPath returns the directory of an "oci:" reference, and "" for any other.
func (r Ref) LayoutPath() string { return r.layout }

// Repository returns "[REGISTRY/]REPOSITORY" as written, and "" unless the image is in a registry.
func (r Ref) Repository() string { return r.repository }

// Tag returns the tag, if any. Beside a digest it is only a label for people.
func (r Ref) Tag() string { return r.tag }

// Digest returns "sha256:HEX", or "" if the reference has no digest.
func (r Ref) Digest() string { return r.digest }

// WithLayoutPath moves an "oci:" reference to another directory, and leaves any other as it is.
func (r Ref) WithLayoutPath(path string) Ref {
	if r.layout == "" || path == "" {
		return r
	}
	if strings.ContainsAny(path[strings.LastIndex(path, "/")+1:], ":@") {
		path += "/" // or the end of the directory's name would read as a tag or a digest
	}
	r.layout = path
	return r
}

// WithDigest pins the reference to "sha256:HEX" and keeps its tag. It leaves [Busybox] as it is.
func (r Ref) WithDigest(digest string) Ref {
	if !r.builtin {
		r.digest = digest
	}
	return r
}
