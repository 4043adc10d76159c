package fleetfile

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v4"
	"go.yaml.in/yaml/v4/plugin/loaderlimits"
)

// These limits count what aliases expand to, so they bound all the work that follows.
const (
	maxDepth     = 32
	maxNodes     = 1_000_000
	maxTextBytes = 4 * maxFileBytes
)

var (
	errTooDeep  = fmt.Errorf("the file nests more than %d levels deep; check its brackets, indentation and aliases", maxDepth)
	errTooLarge = fmt.Errorf("with its aliases expanded, the file has more than %d keys and values or %d MiB of text; "+
		"use fewer aliases, or split it", maxNodes, maxTextBytes>>20)
)

// parseDocuments returns the root of each document, if all are well-formed and within the limits.
func parseDocuments(text string, found *faults) (documents []*yaml.Node, ok bool) {
	var err error
	if json.Valid([]byte(text)) {
		documents, err = parseJSON(text)
	} else {
		documents, err = parseYAML(text)
	}
	if err != nil {
		line, message := explainSyntax(text, err)
		found.addf(line, "%s", message)
		return nil, false
	}
	var used budget
	for _, document := range documents {
		if line, err := used.spend(document, 1); err != nil {
			found.addf(line, "%v", err)
			return nil, false
		}
	}
	return documents, true
}

func parseYAML(text string) ([]*yaml.Node, error) {
	limits := loaderlimits.New(loaderlimits.DepthFunc(func(depth int, _ *yaml.DepthContext) error {
		if depth > maxDepth {
			return errTooDeep
		}
		return nil
	}))
	loader, err := yaml.NewLoader(strings.NewReader(text), yaml.WithPlugin(limits))
	if err != nil {
		return nil, err
	}
	var documents []*yaml.Node
	for {
		var document yaml.Node
		if err := loader.Load(&document); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, err
		}
		documents = append(documents, document.Content...)
	}
}

// A budget counts what a walk through the documents will meet. It stops alias bombs and cycles.
type budget struct{ nodes, textBytes int }

// spend returns the line at which a limit is passed: that of the outermost alias, if one led there.
func (b *budget) spend(n *yaml.Node, depth int) (line int, err error) {
	if n.Kind == yaml.AliasNode {
		_, err := b.spend(n.Alias, depth)
		return n.Line, err
	}
	b.nodes++
	b.textBytes += len(n.Value)
	switch {
	case depth > maxDepth && n.Kind != yaml.ScalarNode:
		return n.Line, errTooDeep
	case b.nodes > maxNodes || b.textBytes > maxTextBytes:
		return n.Line, errTooLarge
	}
	for _, child := range n.Content {
		if line, err := b.spend(child, depth+1); err != nil {
			return line, err
		}
	}
	return 0, nil
}

var (
	tabIndent    = regexp.MustCompile(`^[ -]*\t`)
	jsonStart    = regexp.MustCompile(`^\s*(\{\s*"|\{?\s*/[/*])`)
	conflictMark = regexp.MustCompile(`(?m)^(<{7} |>{7} )`)
)

// explainSyntax turns a parser's complaint into the likely cause and its fix.
func explainSyntax(text string, err error) (line int, message string) {
	syntax, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return 1, fmt.Sprintf("cannot parse the file: %v; check that it is YAML or JSON", err)
	}
	if mark := conflictMark.FindStringIndex(text); mark != nil {
		return 1 + strings.Count(text[:mark[0]], "\n"), "the file has merge conflict markers; resolve the conflict"
	}
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	line = min(max(syntax.Mark.Line, 1), len(lines))
	cause := syntax.Message
	if start := syntax.ContextMark.Line; start > 0 && start != line {
		cause += fmt.Sprintf(" (%s from line %d)", syntax.ContextMsg, start)
	}
	jsonErr, notJSON := errors.AsType[*json.SyntaxError](json.Unmarshal([]byte(text), new(json.RawMessage)))
	switch {
	case syntax.Message == errTooDeep.Error() || syntax.Message == errTooLarge.Error():
		return line, syntax.Message
	case notJSON && jsonStart.MatchString(text):
		line = 1 + strings.Count(text[:max(jsonErr.Offset-1, 0)], "\n")
		return line, "invalid JSON: " + jsonErr.Error() + "; check commas, brackets and quotes, and remove any comment"
	case strings.HasPrefix(lines[line-1], "```"):
		return line, "this line is a Markdown code fence; remove it"
	case tabIndent.MatchString(lines[line-1]):
		return line, "this line is indented with a tab, which YAML forbids; indent with spaces"
	case strings.ContainsAny(lines[line-1], string(curlyQuotes)):
		return line, cause + `; replace the curly quotes with straight ones (")`
	case strings.HasPrefix(cause, "unknown anchor"):
		return line, cause + `; define it earlier in the same document, or quote a value that starts with "*"`
	}
	return line, "invalid YAML: " + cause + `; check indentation, brackets and quotes here and just above, and quote a value that has ": " or starts with a symbol`
}
