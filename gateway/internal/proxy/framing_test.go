package proxy_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
)

func TestNoFramingCarriesARequestPastTheCheck(t *testing.T) {
	r := newRig(t)
	server := origin.Start(t, "api.test", http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		if _, _ = io.Copy(io.Discard, request.Body); len(request.Trailer) > 0 {
			t.Errorf("the origin got the trailers %v", request.Trailer)
		}
	}), origin.HTTP1Only)
	d := anything("api", server)
	d.Tools = []*pb.Tool{{Name: "post", Method: "POST", Path: "/open"}, {Name: "get", Method: "GET", Path: "/open"}}
	r.grant(d)
	authority := strings.TrimPrefix(server.URL, "https://")
	host := " HTTP/1.1\r\nHost: " + authority + "\r\n"
	post, inner := "POST /open"+host, "GET /closed"+host+"\r\n"
	length := fmt.Sprintf("Content-Length: %d\r\n", len(inner))

	for name, c := range map[string]struct {
		bytes  string
		status int
	}{
		"pipelined":             {"GET /open" + host + "\r\n" + inner, 200},
		"a length and chunks":   {post + "Content-Length: 99\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + inner, 200},
		"two lengths":           {post + "Content-Length: 0\r\n" + length + "\r\n" + inner, 400},
		"an unknown coding":     {post + "Transfer-Encoding: xchunked\r\n\r\n" + inner, 501},
		"a space in a name":     {post + "Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n" + inner, 400},
		"an underscore":         {post + "Transfer_Encoding: chunked\r\nContent_Length: 0\r\n" + length + "\r\n" + inner, 200},
		"a length, hop by hop":  {post + "Connection: Content-Length, Authorization\r\n" + length + "\r\n" + inner, 200},
		"a trailer":             {post + "Transfer-Encoding: chunked\r\nTrailer: X-Original-Url\r\n\r\n1\r\nx\r\n0\r\nX-Original-Url: /closed\r\n\r\n", 200},
		"a body on a GET":       {"GET /open" + host + length + "\r\n" + inner, 413},
		"two hosts":             {"GET /open" + host + "Host: other.test\r\n\r\n", 400},
		"an absolute target":    {"GET https://other.test/open" + host + "\r\n", 403},
		"an upgrade to h2c":     {"GET /open" + host + "Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n" + inner, 403},
		"an ungranted upgrade":  {"GET /open" + host + "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n" + inner, 403},
		"a tunnel in the first": {"CONNECT " + authority + host + "\r\n" + inner, 403},
	} {
		t.Run(name, func(t *testing.T) {
			conn := r.secure("api", server)
			send(t, conn, c.bytes+"GET /open"+host+"Connection: close\r\n\r\n")
			reader := bufio.NewReader(conn)
			if got := readReply(t, reader); got.StatusCode != c.status {
				t.Errorf("got %d %q; want %d", got.StatusCode, got.text, c.status)
			}
			_, _ = io.Copy(io.Discard, reader)
		})
	}
	for _, seen := range server.Seen() {
		if seen.Target != "/open" || seen.Header.Get("Authorization") != "Bearer "+apiKey || strings.Contains(fmt.Sprint(seen.Header), "_") {
			t.Errorf("the origin saw %+v", seen)
		}
	}
}

// Python's http.server is such an origin.
func TestAnOriginThatIgnoresABodyDoesNotServeIt(t *testing.T) {
	r := newRig(t)
	served := make(chan string, 2)
	url := r.serveRaw(func(conn *net.TCPConn) {
		defer close(served)
		defer conn.Close()
		for reader := bufio.NewReader(conn); ; {
			request, err := http.ReadRequest(reader)
			if err != nil {
				return
			}
			served <- request.RequestURI
			_, _ = reader.Peek(1)
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
			if request.Close {
				return
			}
		}
	})
	inner := strings.NewReader("DELETE /everything HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n")
	r.guest("s-1", "api", h1).start("POST", url+"/open", inner).finish().want(200, "")
	for target := range served {
		if target != "/open" {
			t.Errorf("the origin served %s", target)
		}
	}
}

func TestOnlyARealWebSocketEndsTheChecks(t *testing.T) {
	for name, answer := range map[string]string{
		"a wrong key":      switched("another"),
		"another protocol": strings.Replace(switched(webSocketKey), "websocket", "h2c", 1),
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			url := r.serveRaw(func(conn *net.TCPConn) {
				must(http.ReadRequest(bufio.NewReader(conn)))
				fmt.Fprint(conn, answer)
			})
			conn := must(r.open("s-1", "api", url))
			send(t, conn, webSocketRequest(url))
			readReply(t, bufio.NewReader(conn)).wantRefused(502, "origin", "switched protocols")
			r.guest("s-1", "api", h1).get(url+"/x").wantRefused(502, "origin", "switched protocols")
		})
	}
}

func TestRedirectsAreLeftToTheGuestAndOnlyToGrantedPlaces(t *testing.T) {
	r := newRig(t)
	files, elsewhere := origin.Start(t, "files.test", http.HandlerFunc(hello)), origin.Start(t, "elsewhere.test", http.HandlerFunc(hello))
	server := origin.Start(t, "api.test", http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Location", request.Header.Get("To"))
		w.WriteHeader(http.StatusFound)
	}))
	api, downloads := anything("api", server), anything("files", files)
	api.Tools, downloads.Credential = []*pb.Tool{{Name: "get", Method: "GET", Path: "/v1/*"}}, nil
	r.grant(api, downloads)
	g := r.guest("s-1", "api", h1)

	for _, to := range []string{"/v1/other", "other", files.URL + "/a.tgz"} {
		if got := g.get(server.URL+"/v1/x", "To", to); got.StatusCode != http.StatusFound || got.Header.Get("Location") != to {
			t.Errorf("to %s: got %d %q", to, got.StatusCode, got.text)
		}
	}
	for _, to := range []string{
		elsewhere.URL + "/a?signature=hush", strings.TrimPrefix(elsewhere.URL, "https:") + "/a", "/v2/x", "../admin",
		strings.Replace(files.URL, "https", "http", 1) + "/a.tgz", "https://%zz", elsewhere.URL + "/" + apiKey,
	} {
		got := g.get(server.URL+"/v1/x", "To", to)
		got.wantRefused(403, "redirect", "redirected to")
		if all := fmt.Sprint(got.Header, got.text); strings.Contains(all, "hush") || strings.Contains(all, apiKey[:7]) || got.Header.Get("Location") != "" {
			t.Errorf("the refusal has too much: %s", all)
		}
	}
	if event := r.refusal("redirect"); !strings.Contains(event.Message, elsewhere.URL+"/a") {
		t.Errorf("recorded %+v", event)
	}
	if seen := append(files.Seen(), elsewhere.Seen()...); len(seen) > 0 {
		t.Errorf("the gateway followed a redirect: %v", seen)
	}
}
