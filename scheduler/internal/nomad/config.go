package nomad

import (
	"maps"
	"slices"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// departure names a field that decides what a session may reach or share, and in which the spec is not
// the task's config; or it returns "". It keeps a hostile node from spending a task's identity on
// another of the tenant's pools, or on another user or ticket.
func departure(spec *pb.SessionSpec, config map[string]any) string {
	switch {
	case !mayBe(config["pool"], spec.GetPool()):
		return "pool"
	case !mayBe(config["group"], spec.GetGroup()):
		return "group"
	case !mayBe(config["user"], spec.GetUser()):
		return "user"
	case !mayBeParams(config["params"], spec.GetParams()):
		return "params"
	}
	return ""
}

// mayBe reports whether a client can have made this text of what the job says. Only the client knows
// what a template gives, or how it spells a number.
func mayBe(written any, text string) bool {
	switch written := written.(type) {
	case nil:
		return text == ""
	case string:
		return written == text || isTemplate(written)
	}
	return true
}

func isTemplate(text string) bool {
	return strings.Contains(text, "${") || strings.Contains(text, "%{")
}

func mayBeParams(written any, params map[string]string) bool {
	pairs := map[string]any{}
	switch written := written.(type) {
	case string:
		return isTemplate(written)
	case map[string]any:
		pairs = written
	case []any: // That is how Nomad stores a block, and most maps.
		for _, block := range written {
			block, _ := block.(map[string]any)
			maps.Copy(pairs, block)
		}
	}
	if slices.ContainsFunc(slices.Collect(maps.Keys(pairs)), isTemplate) {
		return true
	}
	for name, value := range params {
		if !mayBe(pairs[name], value) {
			return false
		}
	}
	return true
}
