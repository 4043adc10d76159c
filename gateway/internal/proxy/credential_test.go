package proxy_test

import (
	"bufio"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func stars(text string) string { return strings.Repeat("*", len(text)) }

func basic(pair string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair)) }

func lastSeen(server *origin.Server) origin.Request {
	seen := server.Seen()
	return seen[len(seen)-1]
}

func TestTheCredentialReplacesAnyPlaceholder(t *testing.T) {
	for name, c := range map[string]struct {
		credential            *pb.Credential
		secret, header, value string
	}{
		"bearer":          {&pb.Credential{As: "bearer"}, apiKey + "\n", "Authorization", "Bearer " + apiKey},
		"basic":           {&pb.Credential{As: "basic", Username: "bot"}, apiKey, "Authorization", basic("bot:" + apiKey)},
		"basic as a pair": {&pb.Credential{As: "basic"}, "me:" + apiKey, "Authorization", basic("me:" + apiKey)},
		"a named header":  {&pb.Credential{As: "header", Header: "x-api-key"}, apiKey, "X-Api-Key", apiKey},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			server := origin.Start(t, "api.test", origin.Require(c.header, c.value, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				fmt.Fprint(w, c.value[strings.IndexByte(c.value, ' ')+1:], apiKey)
			})))
			d := anything("api", server)
			d.Credential, c.credential.Secret = c.credential, "key"
			r.grant(d)
			r.putSecret("", c.secret)
			got := r.guest("s-1", "api", h1).get(server.URL+"/x", "Authorization", "Bearer placeholder",
				c.header, "placeholder", strings.ReplaceAll(c.header, "-", "_"), "placeholder", "Proxy-Authorization", "placeholder")
			got.want(200, stars(got.text))
			if header := fmt.Sprint(lastSeen(server).Header); strings.Contains(header, "placeholder") {
				t.Errorf("the origin saw %s", header)
			}
		})
	}
}

func TestSecretsRotateAndASessionsOwnWins(t *testing.T) {
	r := newRig(t)
	const rotated, own = "rotated-9f8e7d6c5b4a", "own-1a2b3c4d5e6f"
	server := r.serve(func(w http.ResponseWriter, request *http.Request) { fmt.Fprint(w, request.Header.Get("Say")) })
	first, second := r.guest("s-1", "api", h2), r.guest("s-2", "api", h2)
	wantSent := func(g guest, secret string, hidden ...string) {
		t.Helper()
		text := strings.Join(append(hidden, secret), "")
		g.get(server.URL+"/x", "Say", text).want(200, stars(text))
		if got := lastSeen(server).Header.Get("Authorization"); got != "Bearer "+secret {
			t.Errorf("the origin saw %q, not %q", got, secret)
		}
	}
	wantSent(first, apiKey)
	r.putSecret("", rotated)
	wantSent(first, rotated, apiKey)
	// A new leader's snapshot forgets nothing.
	snapshot := r.snapshot()
	snapshot.Secrets[0].Value = []byte(rotated)
	r.Apply(snapshot, nil, true)
	wantSent(second, rotated, apiKey)

	r.putSecret("s-1", own)
	wantSent(first, own, rotated)
	wantSent(second, rotated)

	r.Apply(&wire.EgressUpdate{RemovedSecrets: []*wire.EgressSecret{{Tenant: "acme", Name: "key"}}}, nil, false)
	wantSent(first, own)
	before := len(server.Seen())
	second.get(server.URL+"/x").wantRefused(502, "credential", "bulkhead secret put acme/key")
	r.putSecret("", "two\r\nlines: "+apiKey)
	second.get(server.URL+"/x").wantRefused(502, "credential", "line break")
	if len(server.Seen()) != before {
		t.Error("a request went out without its credential")
	}
}

func TestATenantNeverGetsAnothersSecret(t *testing.T) {
	r := newRig(t)
	server := origin.Start(t, "api.test", http.HandlerFunc(hello))
	theirs := anything("api", server)
	theirs.Tenant = "globex"
	r.grant(anything("api", server), theirs)
	r.guest("s-3", "api", h1).get(server.URL+"/x").wantRefused(502, "credential", "globex/key")
}

func TestJWTSVIDsAreAddedAndNeverComeBack(t *testing.T) {
	r := newRig(t)
	var server *origin.Server
	server = origin.Start(t, "api.test", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		for _, seen := range server.Seen() {
			token := strings.TrimPrefix(seen.Header.Get("Authorization"), "Bearer ")
			fmt.Fprint(w, token, token[strings.LastIndexByte(token, '.')+1:])
		}
	}))
	d := anything("api", server)
	d.Credential = &pb.Credential{As: "jwt-svid"}
	r.grant(d)
	for range 3 {
		got := r.guest("s-1", "api", h1).get(server.URL+"/x", "Authorization", "Bearer placeholder")
		got.want(200, stars(got.text))
		if sent := lastSeen(server).Header.Get("Authorization"); !strings.HasPrefix(sent, "Bearer s-1.api.") {
			t.Errorf("the origin saw %q", sent)
		}
		r.Apply(nil, []*pb.Scope{{Kind: "fleet"}}, false)
		r.Apply(nil, nil, false)
	}
}

func TestOriginConnectionsAreNeverShared(t *testing.T) {
	r := newRig(t)
	server := origin.Start(t, "api.test", http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		fmt.Fprint(w, request.TLS.PeerCertificates[0].URIs[0].Path)
	}), origin.WantClientCertificate)
	destinations := []*pb.Destination{anything("api", server), anything("twin", server), anything("api", server)}
	for _, d := range destinations {
		d.Credential = &pb.Credential{As: "mtls"}
	}
	destinations[2].Tenant = "globex"
	r.grant(destinations...)
	callers := [][3]string{{"acme", "s-1", "api"}, {"acme", "s-2", "api"}, {"acme", "s-1", "twin"}, {"globex", "s-3", "api"}}
	for _, c := range slices.Repeat(callers, 2) {
		r.guest(c[1], c[2], h2).get(server.URL+"/x").want(200, fmt.Sprintf("/tenant/%s/pool/agents/session/%s/dest/%s", c[0], c[1], c[2]))
	}
	connections := map[string]bool{}
	for _, seen := range server.Seen() {
		connections[seen.From] = true
	}
	if len(connections) != len(callers) {
		t.Errorf("%d callers used %d connections", len(callers), len(connections))
	}
}

func TestAnEchoedSecretIsRemoved(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		r := newRig(t, func(c *proxy.Config) { c.Limits.Quiet = time.Hour })
		proceed := make(chan struct{})
		escaped := strings.Trim(string(must(json.Marshal(apiKey))), `"`) + url.QueryEscape(apiKey) + base64.StdEncoding.EncodeToString([]byte(apiKey))
		server := r.serve(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Hint", apiKey)
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Set("Seen", "key="+apiKey)
			flush(w, "split\n"+apiKey[:10])
			<-proceed
			flush(w, apiKey[10:]+"\n"+escaped)
			w.Header().Set(http.TrailerPrefix+"Late", apiKey)
		})
		got := r.guest("s-1", "api", version).start("GET", server.URL+"/x", nil)
		expect(t, got.Body, "split\n")
		close(proceed)
		got.finish().want(200, stars(apiKey)+"\n"+stars(escaped))
		if got.Header.Get("Seen") != "key="+stars(apiKey) || got.Trailer.Get("Late") != stars(apiKey) {
			t.Errorf("got %v and %v", got.Header, got.Trailer)
		}
		r.event(func(e proxy.Event) bool { return e.Scrubbed })
	})
}

func TestCompressionAndRangesHideNoSecret(t *testing.T) {
	r := newRig(t)
	server := r.serve(func(w http.ResponseWriter, request *http.Request) {
		switch request.URL.Path {
		case "/polite":
			if request.Header.Get("Accept-Encoding") != "identity" {
				w.Header().Set("Content-Encoding", "br")
			}
			http.ServeContent(w, request, "", time.Time{}, strings.NewReader(apiKey))
		case "/gzip":
			w.Header().Set("Content-Encoding", "gzip")
			compressor := gzip.NewWriter(w)
			fmt.Fprint(compressor, apiKey)
			_ = compressor.Close()
		case "/br":
			w.Header().Set("Content-Encoding", "br")
			fmt.Fprint(w, "opaque")
		case "/part":
			w.WriteHeader(http.StatusPartialContent)
			fmt.Fprint(w, apiKey[:5])
		}
	})
	g := r.guest("s-1", "api", h1)
	g.get(server.URL+"/polite", "Accept-Encoding", "br", "Range", "bytes=0-4").want(200, stars(apiKey))
	g.get(server.URL+"/gzip").want(200, stars(apiKey))
	g.get(server.URL+"/br").wantRefused(403, "encoding", "br")
	g.get(server.URL+"/part").wantRefused(403, "encoding", "part of a reply")
	g.get(server.URL+"/polite", "Grpc-Encoding", "gzip").wantRefused(403, "encoding", "compression")

	// With no secret to protect, the guest gets what it asks for.
	open := anything("api", server)
	open.Credential = nil
	r.grant(open)
	g = r.guest("s-1", "api", h1)
	g.get(server.URL+"/polite", "Accept-Encoding", "identity", "Range", "bytes=0-4").want(206, apiKey[:5])
	g.get(server.URL+"/br").want(200, "opaque")
}

func TestAnErrorThatQuotesTheOriginHasNoSecret(t *testing.T) {
	r := newRig(t)
	url := r.serveRaw(func(conn *net.TCPConn) {
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n%s\r\n\r\n", must(http.ReadRequest(bufio.NewReader(conn))).Header.Get("Authorization"))
	})
	r.guest("s-1", "api", h1).get(url+"/x").wantRefused(502, "origin", "broke off")
	if cause := r.refusal("origin").Cause; !strings.Contains(cause, stars(apiKey)) {
		t.Errorf("recorded the cause %q", cause)
	}
}

func TestBytesPastTheEndOfAReplyAreNotLogged(t *testing.T) {
	standard := &rig{}
	defer log.SetOutput(log.Writer())
	log.SetOutput(standard)
	r, dropped := newRig(t), make(chan struct{})
	url := r.serveRaw(func(conn *net.TCPConn) {
		defer close(dropped)
		request := must(http.ReadRequest(bufio.NewReader(conn)))
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\nyou sent ", request.Header.Get("Authorization"))
		_, _ = io.Copy(io.Discard, conn)
	})
	r.guest("s-1", "api", h1).get(url+"/x").want(200, "")
	<-dropped
	if logged := standard.logged(); strings.Contains(logged, apiKey) {
		t.Errorf("the standard log has the secret: %s", logged)
	}
}

// The client and the origin run in this process too, and are in the figures. "direct" leaves the gateway out.
func BenchmarkRequestWithACredential(b *testing.B) {
	body := strings.Repeat(`{"id": 41, "subject": "It fails"}`, 32)
	for _, path := range []string{"direct", "gateway"} {
		for name, version := range map[string]string{"h1": h1, "h2": h2} {
			b.Run(path+"/"+name, func(b *testing.B) {
				r := newRig(b)
				server := r.serve(origin.Require("Authorization", "Bearer "+apiKey,
					http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) })).ServeHTTP)
				g, target, token := r.guest("s-1", "api", version), server.URL, "placeholder"
				if path == "direct" {
					g.DialContext, target, token = nil, strings.Replace(target, server.Host, "127.0.0.1", 1), apiKey
					g.TLSClientConfig.ServerName = server.Host
					g.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(server.CA))
				}
				b.ReportAllocs()
				for b.Loop() {
					g.get(target+"/tickets/41", "Authorization", "Bearer "+token).want(200, body)
				}
			})
		}
	}
}
