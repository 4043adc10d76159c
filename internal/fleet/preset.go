package fleet

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

var (
	presetNames    = slices.Sorted(maps.Keys(presets))
	repositoryName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,38}/[A-Za-z0-9._-]{1,100}$`)
)

// expandPreset fills d in from its preset, and then forgets the preset. What is stored thus shows all
// that is granted, and does not change with a release. It reports whether d is now whole.
func expandPreset(at site, d *pb.Destination) bool {
	if d.Preset == "" {
		if d.Repository != "" || d.PathPrefix != "" {
			at.field("preset").failf("is missing; name one, or remove repository and path_prefix")
		}
		return true
	}
	name := normalizeWord(at.field("preset"), d.Preset, presetNames)
	preset, known := presets[name]
	if !known {
		return false
	}
	repository, repositoryOK := normalizeRepository(at.field("repository"), d.Repository, name)
	prefix, prefixOK := normalizePrefix(at.field("path_prefix"), d.PathPrefix)
	if !repositoryOK || !prefixOK {
		return false
	}
	ready := preset(repository)
	for i, own := range d.Tools {
		if slices.Contains(toolNames(ready), own.Name) {
			at.object("tool", i, "", own.Name).failf("is also a tool of preset %s; rename it, and grant the one that you mean", name)
			return false
		}
	}

	d.Url, d.Purpose = cmp.Or(d.Url, ready.Url), cmp.Or(d.Purpose, ready.Purpose)
	if c, usual := d.Credential, ready.Credential; c != nil && c.As == "" {
		c.As, c.Header, c.Username = usual.As, cmp.Or(c.Header, usual.Header), cmp.Or(c.Username, usual.Username)
	}
	// The file's own entries stay first, where their problems have their lines.
	for _, example := range ready.Expect {
		if example.Deny == "" || len(d.Tools) == 0 { // A tool of the file's own may allow more.
			example.Allow = strings.Replace(example.Allow, " ", " "+prefix, 1)
			example.Deny = strings.Replace(example.Deny, " ", " "+prefix, 1)
			d.Expect = append(d.Expect, example)
		}
	}
	for _, tool := range ready.Tools {
		tool.Path = prefix + tool.Path
		d.Tools = append(d.Tools, tool)
	}
	d.Preset, d.Repository, d.PathPrefix = "", "", ""
	if d.Wildcard || d.Uninspected {
		at.field("preset").failf("%s is for one HTTP host; remove wildcard and uninspected", name)
		return false
	}
	return true
}

func normalizeRepository(at site, repository, preset string) (string, bool) {
	repository = strings.TrimSuffix(repository, ".git")
	switch {
	case !strings.HasPrefix(preset, "github-"):
		if repository == "" {
			return "", true
		}
		at.failf("does not apply to preset %s; remove it", preset)
	case !at.require(repository, "write it as OWNER/NAME"):
	case !repositoryName.MatchString(repository) || policy.ValidatePath("/"+repository) != nil:
		at.failf("is not a repository's name; write only OWNER/NAME, and put another host in url")
	default:
		return repository, true
	}
	return "", false
}

func normalizePrefix(at site, prefix string) (string, bool) {
	if prefix = strings.TrimSuffix(prefix, "/"); prefix == "" {
		return "", true
	}
	if len(prefix) > maxTextBytes/2 || strings.ContainsAny(prefix, "*{}") || policy.ValidatePath(prefix+"/") != nil {
		at.failf("%s is not a plain path; write it like /repository/npm", spell.Quote(prefix))
		return "", false
	}
	return prefix, true
}
