package fleetfile

import (
	"encoding/json"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v4"
)

// A jsonReader builds YAML nodes from valid JSON. The YAML parser would refuse some of it,
// such as the escaped surrogate pairs that Python writes.
type jsonReader struct {
	tokens *json.Decoder
	text   string
	offset int64
	line   int
	nodes  int
}

func parseJSON(text string) ([]*yaml.Node, error) {
	r := &jsonReader{tokens: json.NewDecoder(strings.NewReader(text)), text: text, line: 1}
	r.tokens.UseNumber()
	root, err := r.value(1)
	if err != nil {
		return nil, &yaml.LoadError{Message: err.Error(), Mark: yaml.Mark{Line: r.line}}
	}
	return []*yaml.Node{root}, nil
}

func (r *jsonReader) next() (json.Token, error) {
	token, err := r.tokens.Token()
	end := r.tokens.InputOffset()
	r.line += strings.Count(r.text[r.offset:end], "\n")
	r.offset = end
	return token, err
}

func (r *jsonReader) value(depth int) (*yaml.Node, error) {
	token, err := r.next()
	if err != nil {
		return nil, err
	}
	if r.nodes++; r.nodes > maxNodes {
		return nil, errTooLarge
	}
	n := &yaml.Node{Kind: yaml.ScalarNode, Line: r.line}
	switch token := token.(type) {
	case json.Delim:
		return n, r.collection(n, token, depth)
	case string:
		n.Value, n.Style = token, yaml.DoubleQuotedStyle
	case nil:
		n.Tag, n.Style = nullTag, yaml.TaggedStyle // No text, or it would become the env value "null".
	default:
		n.Value = fmt.Sprint(token)
	}
	return n, nil
}

func (r *jsonReader) collection(n *yaml.Node, opening json.Delim, depth int) error {
	if depth > maxDepth {
		return errTooDeep
	}
	n.Kind = yaml.SequenceNode
	if opening == '{' {
		n.Kind = yaml.MappingNode
	}
	for r.tokens.More() {
		child, err := r.value(depth + 1)
		if err != nil {
			return err
		}
		n.Content = append(n.Content, child)
	}
	_, err := r.next()
	return err
}
