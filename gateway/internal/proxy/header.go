package proxy

import (
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

var (
	// hopByHop are about one connection, and so are never passed on.
	hopByHop = []string{
		"Connection", "Keep-Alive", "Proxy-Connection", "Proxy-Authenticate", "Proxy-Authorization",
		"Te", "Trailer", "Transfer-Encoding", "Upgrade", "Http2-Settings",
	}
	// An origin could take these for the gateway's own word on who is calling.
	forwarding = []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Port", "X-Forwarded-Client-Cert", "X-Real-Ip"}
	unsent     = append([]string{"Content-Length", "Expect", "Host"}, forwarding...)
	// With these a guest could have a secret sent back in pieces, or in a form that is not searched.
	disguising = []string{
		"Range", "If-Range", "Request-Range", "X-Ms-Range", "Accept-Charset", "Accept-Encoding", "A-Im", "Available-Dictionary",
		"Grpc-Accept-Encoding", "Connect-Accept-Encoding", "Sec-Websocket-Extensions",
	}
)

// dropHeaders removes fields in any spelling that CGI would give the same name: A-B, A_B and a.b.
func dropHeaders(header http.Header, names ...string) {
	for field := range header {
		if slices.ContainsFunc(names, func(name string) bool { return sameField(field, name) }) {
			delete(header, field)
		}
	}
}

func sameField(a, b string) bool {
	if len(a) != len(b) {
		return false
	}
	for i := range len(a) {
		if foldField(a[i]) != foldField(b[i]) {
			return false
		}
	}
	return true
}

// foldField knows only ASCII, as do the names of fields.
func foldField(c byte) byte {
	switch {
	case c == '_' || c == '.':
		return '-'
	case 'A' <= c && c <= 'Z':
		return c - 'A' + 'a'
	}
	return c
}

func dropHopByHop(header http.Header) {
	for _, list := range header["Connection"] {
		for name := range strings.SplitSeq(list, ",") {
			header.Del(strings.TrimSpace(name))
		}
	}
	dropHeaders(header, hopByHop...)
}

// outboundHeader is what an origin is sent of a guest's header. The framing is made anew.
func outboundHeader(sent http.Header) http.Header {
	header := sent.Clone()
	dropHopByHop(header)
	dropHeaders(header, unsent...)
	if httpguts.HeaderValuesContainsToken(sent["Te"], "trailers") {
		header.Set("Te", "trailers") // gRPC servers insist on it.
	}
	if _, named := header["User-Agent"]; !named {
		header.Set("User-Agent", "") // Or Go would name itself.
	}
	return header
}

// messageEncoding returns how the messages of a gRPC or Connect stream are compressed, if they are.
func messageEncoding(header http.Header) string {
	return encoding(slices.Concat(header["Grpc-Encoding"], header["Connect-Content-Encoding"]))
}

func encoding(values []string) string {
	if list := strings.ToLower(strings.Join(values, ",")); list != "identity" {
		return list
	}
	return ""
}
