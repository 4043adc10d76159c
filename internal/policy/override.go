package policy

import (
	"net/http"
	"slices"
	"strings"
	"unicode"
)

// Frameworks and proxies take these headers in place of the request's own method, path or host.
// They are spelled as squash leaves them.
var overridingHeaders = []string{
	"xhttpmethod", "xhttpmethodoverride", "xmethodoverride", "xmethod", "xoriginalmethod", "xforwardedmethod",
	"xoriginalurl", "xoriginaluri", "xoriginalpath", "xrewriteurl", "xoverrideurl", "xhttpdestinationurl", "xrequesturi", "xproxyurl",
	"xforwardedurl", "xforwardeduri", "xforwardedpath", "xforwardedprefix", "xreplacedpath", "xscriptname", "scriptname", "pathinfo",
	"unencodedurl", "xenvoyoriginalpath", "xinvokepath", "xinvokequery", "xmatchedpath", "xmiddlewaresubrequest",
	"xhost", "xforwardedhost", "xforwardedserver", "xoriginalhost", "xhttphostoverride", "xenvoyoriginaldsthost",
}

// squash keeps only letters and digits, since CGI gives X-A-B, X_A_B and X.A.B one name.
func squash(name string) string {
	kept := make([]byte, 0, 64)
	for _, r := range name {
		if r = unicode.ToLower(r); isAlphanumeric(r) {
			kept = append(kept, byte(r))
		}
	}
	return string(kept)
}

func overridingHeader(header http.Header) (name string, found bool) {
	for name, values := range header {
		squashed := squash(name)
		if slices.Contains(overridingHeaders, squashed) ||
			(squashed == "forwarded" && strings.Contains(strings.ToLower(strings.Join(values, ",")), "host")) {
			return name, true
		}
	}
	return "", false
}

// overridesByQuery knows the keys that do the same. Google's APIs also take headers from the query.
func overridesByQuery(key string) bool {
	squashed := squash(key)
	return slices.Contains(overridingHeaders, squashed) ||
		slices.Contains([]string{"httpmethod", "httpmethodoverride", "methodoverride", "httpheaders"}, squashed) ||
		(squashed == "method" && !strings.EqualFold(key, "method"))
}

// IsReservedHeader reports whether a credential must not be sent in a header of this name, because
// the header frames or routes the request.
func IsReservedHeader(name string) bool {
	squashed := squash(name)
	return slices.Contains(overridingHeaders, squashed) || slices.Contains([]string{
		"host", "connection", "keepalive", "upgrade", "te", "trailer", "transferencoding", "expect", "forwarded", "range",
		"contentlength", "contentencoding", "contenttype", "acceptencoding", "proxyauthorization", "proxyconnection",
	}, squashed)
}
