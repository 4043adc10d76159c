package proxy

import (
	"net/http"
	"net/url"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// checkRedirect lets the guest see a redirect only if it could follow it. Following is left to the
// guest, whose new request gets the credential of its own destination.
func (x *exchange) checkRedirect(response *http.Response) *refusal {
	if response.StatusCode/100 != 3 || response.StatusCode == http.StatusNotModified {
		return nil
	}
	// Clients turn a request into a GET after a 303, and some do after a 301 or a 302.
	methods := []string{x.r.Method}
	if response.StatusCode <= http.StatusSeeOther {
		methods = append(methods, http.MethodGet)
	}
	from, err := url.Parse(x.link.grant.Load().Scheme() + "://" + x.authority() + x.allowance.Target)
	if err != nil {
		return refuse(ruleRedirect, "cannot tell where %s redirected to", x.target.Host)
	}
	for _, location := range response.Header["Location"] {
		to, err := from.Parse(location)
		if err != nil {
			return refuse(ruleRedirect, "%s redirected to something that is not a URL", x.target.Host)
		}
		if !x.mayRequest(methods, to) {
			// The query is left out, as that of a signed URL is a credential.
			return refuse(ruleRedirect, "%s redirected to %.512q, which this session was not granted", x.target.Host, to.Scheme+"://"+to.Host+to.EscapedPath())
		}
	}
	return nil
}

func (x *exchange) mayRequest(methods []string, to *url.URL) bool {
	x.proxy.mu.RLock()
	defer x.proxy.mu.RUnlock()
	s, session := &x.proxy.state, x.link.session
	for name := range s.tools[session.spec.GetPool()] {
		g, why := s.grant(session, name)
		if why != nil || g.Scheme() != to.Scheme {
			continue
		}
		for _, method := range methods {
			if _, denial := g.Check(g.subject(), policy.Request{Method: method, Host: to.Host, Target: to.RequestURI()}); denial == nil {
				return true
			}
		}
	}
	return false
}
