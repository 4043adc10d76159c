package policy

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// MethodConnect asks about a connection to an uninspected destination.
const MethodConnect = http.MethodConnect

// Question is a request as a person writes it: a method and a URL.
type Question struct {
	Origin  Origin
	Request Request
}

// ParseQuestion keeps the URL's path and query as they are written, as a hostile client would.
func ParseQuestion(method, url string) (Question, error) {
	scheme, rest, found := strings.Cut(url, "://")
	scheme = strings.ToLower(scheme)
	if _, known := defaultPorts[scheme]; !found || !known {
		return Question{}, errors.New("the URL has no known scheme; write https://HOST/PATH, or tcp://HOST:PORT")
	}
	authority, target := rest, ""
	if i := strings.IndexAny(rest, "/?#"); i >= 0 {
		authority, target = rest[:i], rest[i:]
	}
	if strings.Contains(authority, "@") {
		return Question{}, errors.New("the URL has a user or password; remove it")
	}
	host, port, err := SplitAuthority(authority, scheme)
	switch {
	case err != nil:
		return Question{}, fmt.Errorf("the URL %w", err)
	case scheme == SchemeTCP && (method != MethodConnect || target != ""):
		return Question{}, errors.New("a TCP connection has no method or path; write CONNECT tcp://HOST:PORT")
	case !strings.HasPrefix(target, "/"):
		target = "/" + target
	}
	return Question{Origin{scheme, host, port}, Request{Method: method, Host: authority, Target: target}}, nil
}

// Ask decides a question as the gateway would: the connection, then the request on it.
func (d *Destination) Ask(s Subject, q Question) (Allowance, *Denial) {
	if denial := d.CheckConnect(s, q.Origin.Host, q.Origin.Port); denial != nil {
		return Allowance{}, denial
	}
	if q.Origin.Scheme != d.origin.Scheme {
		return Allowance{}, deny(RuleHost, "destination %s is %s, and does not speak %s", d.spec.GetName(), d.origin, q.Origin.Scheme)
	}
	if d.origin.Scheme != SchemeTCP {
		return d.Check(s, q.Request)
	}
	granted := d.granted(s)
	first := slices.IndexFunc(granted, func(t *tool) bool { return t.isFor(s.User) }) // CheckConnect found one.
	return Allowance{Tool: granted[first].spec.GetName()}, nil
}
