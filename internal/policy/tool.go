package policy

import (
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

// The words of a tool's allow_in_path.
const (
	AllowSpaces  = "spaces"
	AllowUnicode = "unicode"
)

// maxOffered is how many tools a denial lists.
const maxOffered = 12

// A field from a newer release may be a restriction that this one would not enforce.
var errUnknownField = errors.New("it sets a field that this release does not know; upgrade this program")

func hasUnknownFields(messages ...proto.Message) bool {
	return slices.ContainsFunc(messages, func(m proto.Message) bool { return len(m.ProtoReflect().GetUnknown()) > 0 })
}

type tool struct {
	spec   *pb.Tool
	path   pathPattern
	query  queryPattern
	params []string // that the path and the query use
	extras extras
}

func compileTool(spec *pb.Tool, scheme string) (t *tool, err error) {
	t = &tool{spec: spec}
	if hasUnknownFields(spec) {
		return nil, errUnknownField
	}
	if scheme == SchemeTCP {
		return t, nil
	}
	if t.path, err = parsePathPattern(spec.GetPath()); err != nil {
		return nil, fmt.Errorf("its path %w", err)
	}
	if t.query, err = parseQueryPattern(spec.GetQuery()); err != nil {
		return nil, fmt.Errorf("its query: %w", err)
	}
	for _, s := range t.path.segments {
		t.needs(s.pattern)
	}
	for _, key := range t.query {
		t.needs(key.value)
	}
	if slices.Contains(spec.GetAllowInPath(), AllowSpaces) {
		t.extras |= hasSpace
	}
	if slices.Contains(spec.GetAllowInPath(), AllowUnicode) {
		t.extras |= hasUnicode
	}
	return t, nil
}

func (t *tool) needs(p pattern) {
	if p.param != "" {
		t.params = append(t.params, p.param)
	}
}

func (t *tool) isFor(user string) bool {
	return len(t.spec.GetUsers()) == 0 || (user != "" && slices.Contains(t.spec.GetUsers(), user))
}

// routes reports whether the request is meant for this tool.
func (t *tool) routes(s Subject, method string, target target) bool {
	return method == t.spec.GetMethod() && t.path.matches(target, s.Params, t.extras)
}

func (t *tool) allows(s Subject, r Request, target target) bool {
	if !t.routes(s, r.Method, target) {
		return false
	}
	_, denial := t.admit(s, r, target)
	return denial == nil
}

// admit decides a request that the tool routes.
func (t *tool) admit(s Subject, r Request, target target) (Allowance, *Denial) {
	name := t.spec.GetName()
	if denial := t.checkSubject(s); denial != nil {
		return Allowance{}, denial
	}
	if err := t.query.check(target.query, s.Params); err != nil {
		return Allowance{}, deny(RuleQuery, "tool %s %v", name, err)
	}
	upgrade := r.Header.Values("Upgrade")
	switch {
	case len(upgrade) == 0:
	case len(upgrade) > 1 || !strings.EqualFold(upgrade[0], "websocket"):
		return Allowance{}, deny(RuleUpgrade, "a connection can be upgraded only to a WebSocket; leave out the Upgrade header")
	case !t.spec.GetWebsocket():
		return Allowance{}, deny(RuleUpgrade, "tool %s does not allow a WebSocket", name)
	}
	limit := byteLimit(t.spec.GetMaxRequestBytes())
	switch {
	case limit > 0 && r.ContentLength > limit:
		return Allowance{}, deny(RuleSize, "the body has %d bytes, and tool %s allows %d", r.ContentLength, name, limit)
	case limit == 0 && r.ContentLength != 0 && (r.Method == http.MethodGet || r.Method == http.MethodHead):
		// Some servers let such a body override the query, and others read it as the next request.
		return Allowance{}, deny(RuleSize, "tool %s allows no body", name)
	}
	return Allowance{
		Tool:             name,
		Target:           r.Target,
		MaxRequestBytes:  limit,
		MaxResponseBytes: byteLimit(t.spec.GetMaxResponseBytes()),
		Upgrade:          len(upgrade) > 0,
	}, nil
}

// checkSubject decides whether s can use the tool at all.
func (t *tool) checkSubject(s Subject) *Denial {
	if !t.isFor(s.User) {
		return deny(RuleUser, "tool %s is not for %s", t.spec.GetName(), describeUser(s.User))
	}
	for _, name := range t.params {
		switch value, set := s.Params[name]; {
		case !set:
			return deny(RuleParam, "tool %s needs the param %s, and this session was created without it", t.spec.GetName(), name)
		case !usableParam(value):
			return deny(RuleParam, "tool %s cannot use this session's param %s, %s; a value has letters, digits and -._~@+: and does not end in a dot",
				t.spec.GetName(), name, spell.Quote(value))
		}
	}
	return nil
}

func byteLimit(n uint64) int64 { return int64(min(n, math.MaxInt64)) }

func describeUser(user string) string {
	if user == "" {
		return "a session without a user"
	}
	return "user " + spell.Quote(user)
}

// offer says what s may do here. It leaves out the tools that s lacks or cannot use.
func offer(s Subject, granted []*tool) string {
	var usable []string
	for _, t := range granted {
		switch {
		case t.checkSubject(s) != nil:
		case len(usable) == maxOffered:
			return "This session may send, among others: " + strings.Join(usable, ", ")
		default:
			usable = append(usable, t.spec.GetMethod()+" "+t.path.describe(s.Params)+t.query.describe(s.Params))
		}
	}
	if len(usable) == 0 {
		return "This session may send nothing here"
	}
	return "This session may send: " + strings.Join(usable, ", ")
}
