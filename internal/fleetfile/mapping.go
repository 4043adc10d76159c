package fleetfile

import (
	"go.yaml.in/yaml/v4"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const (
	nullTag  = "!!null"
	mergeTag = "!!merge"
)

type entry struct {
	key   string
	line  int
	value *yaml.Node
}

func resolveAlias(n *yaml.Node) *yaml.Node {
	for n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	return n
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == nullTag }

// isBlank tells a value that was left out from a null that was written.
func isBlank(n *yaml.Node) bool { return isNull(n) && n.Value == "" && n.Style == 0 }

// entries lists a mapping's own keys, then those that "<<" merges in and it does not override.
// Keys are the same if canonical spells them the same.
func (d *decoder) entries(mapping *yaml.Node, canonical func(key string) string) []entry {
	var all, merged []entry
	lines := map[string]int{}
	for i := 0; i+1 < len(mapping.Content); i += 2 {
		key, line := resolveAlias(mapping.Content[i]), mapping.Content[i].Line
		value := resolveAlias(mapping.Content[i+1])
		if key.Kind != yaml.ScalarNode {
			d.found.addf(line, "a key is %s, as in an unfilled {{ template }}; write a plain word", describe(key))
			continue
		}
		name := canonical(key.Value)
		if first, repeated := lines[name]; repeated {
			d.found.addf(line, "key %s appears twice, first on line %d; %s", spell.Quote(name), first, duplicateFix(key, value))
			continue
		}
		lines[name] = line
		if key.Tag == mergeTag {
			merged = d.mergedEntries(value, line, canonical)
		} else {
			all = append(all, entry{name, line, value})
		}
	}
	for _, e := range merged {
		if _, overridden := lines[e.key]; !overridden {
			lines[e.key] = e.line
			all = append(all, e)
		}
	}
	return all
}

func duplicateFix(key, value *yaml.Node) string {
	switch {
	case key.Tag == mergeTag:
		return "merge several anchors with <<: [*first, *second]"
	case value.Kind == yaml.SequenceNode:
		return "join the two lists"
	}
	return `remove one, or add the "- " that starts a new object`
}

func (d *decoder) mergedEntries(value *yaml.Node, line int, canonical func(string) string) []entry {
	sources := []*yaml.Node{value}
	if value.Kind == yaml.SequenceNode {
		sources = value.Content
	}
	var merged []entry
	for _, source := range sources {
		if source = resolveAlias(source); source.Kind == yaml.MappingNode {
			merged = append(merged, d.entries(source, canonical)...)
		} else {
			d.found.addf(line, "cannot merge %s; write <<: *anchor, for an anchor on keys and values", describe(source))
		}
	}
	return merged
}

func describe(n *yaml.Node) string {
	switch {
	case n.Kind == yaml.MappingNode:
		return "a mapping"
	case n.Kind == yaml.SequenceNode:
		return "a list"
	case isNull(n):
		return "nothing"
	}
	return spell.Quote(n.Value)
}
