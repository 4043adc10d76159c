// Package policy decides what a session may send to a destination. The gateway, the examples in a
// fleet file and `bulkhead policy check` all ask it, so they cannot disagree. It does no I/O.
//
// Origins decode requests in different ways, and none can be asked how. So nothing here tidies a
// request up: one that could be read in two ways is refused, and one that is allowed is passed on
// byte for byte.
package policy

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

// The rules that a Denial can name.
const (
	RuleHost     = "host"     // not the destination's host and port
	RuleExpired  = "expired"  // the destination's time is over
	RuleTool     = "tool"     // no granted tool has this method and path
	RuleSpelling = "spelling" // origins could read the path or query in different ways
	RuleHeader   = "header"   // a header could change the method, path or host
	RuleParam    = "param"    // the session lacks a usable param that the tool needs
	RuleQuery    = "query"    // the tool does not allow this query
	RuleUser     = "user"     // the tool is not for the session's user
	RuleUpgrade  = "upgrade"  // the tool does not allow this change of protocol
	RuleSize     = "size"     // the body is too large
	RuleAddress  = "address"  // the host resolves to an address that is not public or listed
	RuleMetadata = "metadata" // the host resolves to a cloud's metadata service
)

// Denial is a refusal. Its message is for the agent, so it speaks only of what that session was granted.
type Denial struct{ Rule, Message string }

func (d *Denial) Error() string { return "denied by rule " + d.Rule + ": " + d.Message }

func deny(rule, format string, args ...any) *Denial {
	return &Denial{Rule: rule, Message: fmt.Sprintf(format, args...)}
}

// Subject is the session that asks.
type Subject struct {
	User   string
	Params map[string]string
	Tools  []string // the names of this destination's tools that the pool was granted
	Now    time.Time
}

// Request is the head of an HTTP request, as it was sent.
type Request struct {
	Method        string
	Host          string // the Host header or :authority
	Target        string // the path and query, not decoded
	Header        http.Header
	ContentLength int64 // -1 for a body of unknown length
}

// Allowance is what an allowed request may go on to do.
type Allowance struct {
	Tool   string
	Target string // to send to the origin, exactly
	// Zero is no limit. Whoever forwards the bodies must count them.
	MaxRequestBytes, MaxResponseBytes int64
	Upgrade                           bool // the request asks for a WebSocket, and may open it
	Read                              bool // every granted tool that allows the request is marked as a read
}

// Destination is a destination that is ready to judge requests. It is safe for concurrent use.
type Destination struct {
	spec    *pb.Destination
	origin  Origin
	private []netip.Prefix
	tools   []*tool
	index   map[string]int // of each tool, by name
}

// Compile reads a normalised destination, which must not be changed afterwards.
func Compile(spec *pb.Destination) (*Destination, error) {
	d := &Destination{spec: spec, index: map[string]int{}}
	if err := d.compile(); err != nil {
		return nil, fmt.Errorf("cannot compile destination %s/%s: %w", spec.GetTenant(), spec.GetName(), err)
	}
	return d, nil
}

func (d *Destination) compile() (err error) {
	if d.origin, err = ParseOrigin(d.spec.GetUrl()); err != nil {
		return fmt.Errorf("its url %w", err)
	}
	if hasUnknownFields(d.spec, d.spec.GetCredential()) {
		return errUnknownField
	}
	for _, written := range d.spec.GetPrivateRanges() {
		prefix, err := netip.ParsePrefix(written)
		if err != nil {
			return err
		}
		d.private = append(d.private, prefix)
	}
	for _, spec := range d.spec.GetTools() {
		t, err := compileTool(spec, d.origin.Scheme)
		if err != nil {
			return fmt.Errorf("tool %s: %w", spec.GetName(), err)
		}
		d.index[spec.GetName()] = len(d.tools)
		d.tools = append(d.tools, t)
	}
	return nil
}

// Spec returns what the destination was compiled from.
func (d *Destination) Spec() *pb.Destination { return d.spec }

// Scheme is "https", "http" or "tcp".
func (d *Destination) Scheme() string { return d.origin.Scheme }

// Host is a normalised host, or a pattern such as "*.a.test".
func (d *Destination) Host() string { return d.origin.Host }

// Port is never zero.
func (d *Destination) Port() uint16 { return d.origin.Port }

// CheckConnect decides whether s may open a connection. For uninspected TCP that is the only decision.
func (d *Destination) CheckConnect(s Subject, host string, port uint16) *Denial {
	return d.checkConnect(s, d.granted(s), host, port)
}

func (d *Destination) checkConnect(s Subject, granted []*tool, host string, port uint16) *Denial {
	switch {
	case len(granted) == 0:
		return deny(RuleTool, "this session was granted no tool at %s", spell.Quote(host))
	case port != d.origin.Port || !HostMatches(d.origin.Host, host):
		return deny(RuleHost, "%s, port %d, is not destination %s, which is %s", spell.Quote(host), port, d.spec.GetName(), d.origin)
	case d.spec.GetExpires() != nil && !s.Now.Before(d.spec.GetExpires().AsTime()):
		return deny(RuleExpired, "destination %s expired at %s; ask its owner, %s, to extend it",
			d.spec.GetName(), d.spec.GetExpires().AsTime().Format(time.RFC3339), d.spec.GetOwner())
	case d.origin.Scheme == SchemeTCP && !slices.ContainsFunc(granted, func(t *tool) bool { return t.isFor(s.User) }):
		return deny(RuleUser, "destination %s is not for %s", d.spec.GetName(), describeUser(s.User))
	}
	return nil
}

// Check decides one request. If several tools allow it, the first one's limits hold.
//
// On a wildcard destination, the caller must also see that r.Host is the host that it connected to.
func (d *Destination) Check(s Subject, r Request) (Allowance, *Denial) {
	host, port, err := SplitAuthority(r.Host, d.origin.Scheme)
	if err != nil {
		return Allowance{}, deny(RuleHost, "the request %v", err)
	}
	granted := d.granted(s)
	if denial := d.checkConnect(s, granted, host, port); denial != nil {
		return Allowance{}, denial
	}
	if d.origin.Scheme == SchemeTCP {
		return Allowance{}, deny(RuleTool, "destination %s takes TCP connections, not HTTP requests", d.spec.GetName())
	}
	allowance, denial := d.match(s, granted, r)
	if denial != nil {
		denial.Message += ". " + offer(s, granted)
	}
	return allowance, denial
}

func (d *Destination) match(s Subject, granted []*tool, r Request) (Allowance, *Denial) {
	target, err := parseTarget(r.Target)
	if err != nil {
		return Allowance{}, deny(RuleSpelling, "the request's %v", err)
	}
	if name, found := overridingHeader(r.Header); found {
		return Allowance{}, deny(RuleHeader, "the header %s can change what a server takes the request for; leave it out", spell.Quote(name))
	}
	var nearest *Denial
	for _, t := range granted {
		if !t.routes(s, r.Method, target) {
			continue
		}
		allowance, denial := t.admit(s, r, target)
		if denial == nil {
			// A wide read must not excuse a narrower tool that is none, whichever comes first.
			allowance.Read = t.spec.GetRead() && !slices.ContainsFunc(granted, func(other *tool) bool { return !other.spec.GetRead() && other.allows(s, r, target) })
			return allowance, nil
		}
		if nearest == nil {
			nearest = denial
		}
	}
	if nearest == nil {
		nearest = deny(RuleTool, "no tool of destination %s that this session has allows %s", d.spec.GetName(), spell.Quote(r.Method+" "+target.rawPath))
	}
	return Allowance{}, nearest
}

// granted returns the session's tools in the destination's order, whatever the order of its grants.
func (d *Destination) granted(s Subject) []*tool {
	granted := make([]*tool, len(d.tools))
	for _, name := range s.Tools {
		if i, ok := d.index[name]; ok {
			granted[i] = d.tools[i]
		}
	}
	return slices.DeleteFunc(granted, func(t *tool) bool { return t == nil })
}
