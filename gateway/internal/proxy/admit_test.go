package proxy_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestATunnelNeedsTheSVIDOfALiveSessionForThatDestination(t *testing.T) {
	r := newRig(t)
	api, wiki := origin.Start(t, "api.test", http.HandlerFunc(hello)), origin.Start(t, "wiki.test", http.HandlerFunc(hello))
	r.grant(anything("api", api), anything("wiki", wiki))
	const session = "/tenant/acme/pool/agents/session/s-1"
	later := time.Now().Add(time.Hour)
	for name, c := range map[string]struct {
		svid *tls.Certificate
		rule string
	}{
		"another fleet's":       {signSVID(newAuthority(), session+"/dest/api", later), "identity"},
		"expired":               {signSVID(r.svids, session+"/dest/api", time.Now().Add(-time.Second)), "identity"},
		"for no destination":    {signSVID(r.svids, session, later), "identity"},
		"a node's":              {signSVID(r.svids, "/node/n1", later), "identity"},
		"another destination's": {signSVID(r.svids, session+"/dest/wiki", later), "host"},
		"an ungranted one's":    {signSVID(r.svids, session+"/dest/mail", later), "grant"},
		"an unknown session's":  {signSVID(r.svids, session+"9/dest/api", later), "session"},
		"in another pool":       {signSVID(r.svids, "/tenant/acme/pool/other/session/s-1/dest/api", later), "session"},
		"another tenant's":      {signSVID(r.svids, "/tenant/globex/pool/agents/session/s-3/dest/api", later), "grant"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := r.openAs(c.svid, api.URL)
			wantTunnelRefused(t, err, c.rule, false)
			r.refusal(c.rule)
		})
	}
	_, err := r.open("s-1", "api", strings.Replace(api.URL, "https", "http", 1))
	wantTunnelRefused(t, err, "tunnel", false)
	if _, err := r.openAs(&tls.Certificate{}, api.URL); err == nil {
		t.Error("opened a tunnel with no certificate")
	}
	r.guest("s-1", "api", h1).get(api.URL+"/x").want(200, "hello")
}

func TestRootsFollowUpdates(t *testing.T) {
	r := newRig(t)
	server := r.serve(hello)
	old, next := r.svids, newAuthority()
	r.Apply(&wire.EgressUpdate{X509Roots: [][]byte{next.Root().Raw}}, nil, false)
	const path = "/tenant/acme/pool/agents/session/s-1/dest/api"
	_, err := r.openAs(signSVID(old, path, time.Now().Add(time.Hour)), server.URL)
	wantTunnelRefused(t, err, "identity", false)
	_, err = r.openAs(signSVID(next, path, time.Now().Add(time.Hour)), server.URL)
	check(t, err)
}

func TestWithoutALeaseTunnelsGoElsewhere(t *testing.T) {
	r := newRig(t)
	server := r.serve(hello)
	r.Extend(host.Uptime())
	_, err := r.open("s-1", "api", server.URL)
	wantTunnelRefused(t, err, "lease", true)
	r.Extend(host.Uptime() + time.Hour)
	r.guest("s-1", "api", h1).get(server.URL+"/x").want(200, "hello")
}

func TestATunnelWaitsForNewsThatItsNodeHadFirst(t *testing.T) {
	r := newRig(t, func(c *proxy.Config) { c.Limits.CatchUp = time.Hour })
	server := r.serve(hello)
	opened := make(chan error)
	go func() {
		_, err := r.open("s-new", "api", server.URL)
		opened <- err
	}()
	r.waitForTunnels(1)
	r.Apply(&wire.EgressUpdate{Sessions: []*wire.EgressSession{{Id: "s-new", Pool: "acme/agents", Held: true}}}, nil, false)
	r.Apply(&wire.EgressUpdate{Sessions: []*wire.EgressSession{{Id: "s-new", Pool: "acme/agents"}}}, nil, false)
	check(t, <-opened)
}

func (r *rig) waitForTunnels(want int) {
	r.t.Helper()
	testkit.Eventually(r.t, func() error {
		if got := r.Stats().Tunnels; got != want {
			return fmt.Errorf("%d tunnels are open, not %d", got, want)
		}
		return nil
	})
}

func TestARefusedTunnelExplainsItself(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		for _, options := range [][]origin.Option{nil, {origin.Plain}} {
			r := newRig(t)
			server := r.serve(hello, options...)
			r.Apply(nil, []*pb.Scope{{Kind: "pool", Name: "acme/agents"}}, false)
			r.guest("s-1", "api", version).get(server.URL+"/x").wantRefused(403, "held", "paused")

			expired := anything("api", server)
			expired.Expires = timestamppb.Now()
			r.grant(expired)
			r.guest("s-1", "api", version).get(server.URL+"/x").wantRefused(403, "expired", "ask its owner")
			if seen := server.Seen(); len(seen) > 0 {
				t.Errorf("the origin saw %v", seen)
			}
		}
	})
}

func TestEachRequestIsCheckedAgainstThePresentGrant(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		r := newRig(t)
		server := origin.Start(t, "tickets.test", http.HandlerFunc(hello))
		d := anything("tickets", server)
		d.Tools = []*pb.Tool{
			{Name: "read", Method: "GET", Path: "/tickets/{ticket}", Query: map[string]string{"view": "*"}},
			{Name: "admin", Method: "GET", Path: "/admin", Users: []string{"root"}},
		}
		r.grant(d)
		g := r.guest("s-1", "tickets", version)
		g.get(server.URL+"/tickets/41?view=a%20b").want(200, "hello")
		for path, rule := range map[string]string{
			"/tickets/42": "tool", "/tickets": "tool", "/tickets/41/../42": "spelling", "/tickets/4%32": "spelling",
			"//tickets/42": "spelling", "/tickets/41?id=42": "query", "/admin": "user",
		} {
			g.get(server.URL+path).wantRefused(403, rule, "GET /tickets/41")
		}
		g.get(server.URL+"/tickets/41", "X-Original-Url", "/tickets/42").wantRefused(403, "header", "")
		r.guest("s-2", "tickets", version).get(server.URL+"/tickets/41").wantRefused(403, "param", "")

		r.event(func(e proxy.Event) bool { return e.Kind == proxy.KindRequest })
		d = proto.CloneOf(d)
		d.Tools = d.Tools[1:]
		r.grant(d)
		g.get(server.URL+"/tickets/41").wantRefused(403, "tool", "")
		if seen := server.Seen(); len(seen) != 1 || seen[0].Target != "/tickets/41?view=a%20b" {
			t.Errorf("the origin saw %v", seen)
		}
	})
}

func TestTargetSNIAndHostMustAgree(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		r := newRig(t)
		a, b := origin.Start(t, "a.apis.test", http.HandlerFunc(hello)), origin.Start(t, "b.other.test", http.HandlerFunc(hello))
		wild := anything("wild", a)
		wild.Url, wild.Wildcard = strings.Replace(a.URL, "//a.", "//*.", 1), true
		r.grant(wild, anything("b", b))
		sibling := fmt.Sprintf("b.apis.test:%d", a.Port)

		g := r.guest("s-1", "wild", version)
		for _, authority := range []string{sibling, strings.TrimPrefix(b.URL, "https://"), "a.apis.test", fmt.Sprintf("a.apis.test:%d", b.Port)} {
			g.get(a.URL+"/x", "Host", authority).wantRefused(403, "host", "this connection is to a.apis.test")
		}
		for _, serverName := range []string{"b.apis.test", b.Host} {
			other := r.guest("s-1", "wild", version)
			other.TLSClientConfig = &tls.Config{ServerName: serverName, InsecureSkipVerify: true}
			other.get(a.URL+"/x").wantRefused(403, "host", "its TLS asked for")
		}
		g.get(b.URL+"/x").wantRefused(403, "host", "is not destination wild")
		if seen := append(a.Seen(), b.Seen()...); len(seen) > 0 {
			t.Fatalf("an origin saw %v", seen)
		}

		// The check is of each request, not only of a connection's first.
		g.get(a.URL+"/x").want(200, "hello")
		g.get(a.URL+"/x", "Host", sibling).wantRefused(403, "host", "")
	})
}

func TestHostsHaveOneSpelling(t *testing.T) {
	r := newRig(t)
	server := origin.Start(t, "x.a.test", http.HandlerFunc(hello))
	wild, everything := anything("wild", server), anything("everything", server)
	wild.Url, wild.Wildcard = strings.Replace(server.URL, "//x.", "//*.", 1), true
	everything.Url, everything.Wildcard = strings.Replace(server.URL, "//x.a.test", "//*.", 1), true
	r.grant(wild, everything)

	r.guest("s-1", "wild", h1).get(server.URL+"/x", "Host", fmt.Sprintf("X.A.Test.:%d", server.Port)).want(200, "hello")
	if seen := server.Seen(); len(seen) != 1 || "https://"+seen[0].Host != server.URL {
		t.Errorf("the origin saw %v", seen)
	}
	_, err := r.open("s-1", "wild", fmt.Sprintf("https://X.A.TEST.:%d", server.Port))
	check(t, err)
	for _, name := range []string{"xa.test", "a.test", "y.x.a.test"} {
		_, err := r.open("s-1", "wild", fmt.Sprintf("https://%s:%d", name, server.Port))
		wantTunnelRefused(t, err, "host", false)
	}
	_, err = r.open("s-1", "everything", server.URL)
	wantTunnelRefused(t, err, "grant", false)
	if !strings.Contains(r.logged(), "malformed wildcard") {
		t.Errorf("the log does not say why: %s", r.logged())
	}
}

func TestEachAddressIsCheckedAsItIsDialled(t *testing.T) {
	// The decoy stands for a metadata service.
	r := newRig(t, func(c *proxy.Config) { c.AlsoMetadata = []netip.Prefix{netip.MustParsePrefix("127.0.0.9/32")} })
	server := origin.Start(t, "api.test", http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Connection", "close")
		hello(w, request)
	}), origin.HTTP1Only)
	d := anything("api", server)
	d.PrivateRanges = []string{"127.0.0.0/28"}
	r.grant(d)
	g := r.guest("s-1", "api", h1)
	g.get(server.URL+"/x").want(200, "hello")

	r.resolve("api.test", "127.0.0.9")
	g.get(server.URL+"/x").wantRefused(403, "metadata", "")
	r.resolve("api.test", "127.0.0.99")
	g.get(server.URL+"/x").wantRefused(403, "address", "private_ranges")
	if event := r.refusal("address"); !strings.Contains(event.Cause, "127.0.0.99") || strings.Contains(event.Message, "127.0.0.99") {
		t.Errorf("only the operator should learn the address: %+v", event)
	}
	r.resolve("api.test")
	g.get(server.URL+"/x").wantRefused(502, "origin", "no address")
	r.resolve("api.test", "127.0.0.9", "::ffff:127.0.0.1")
	g.get(server.URL+"/x").want(200, "hello")

	unlisted, db := anything("api", server), listenTCP(t, func(*net.TCPConn) { t.Error("the origin was dialled") })
	unlisted.PrivateRanges, db.PrivateRanges = nil, nil
	r.grant(unlisted, db)
	r.guest("s-1", "api", h1).get(server.URL+"/x").wantRefused(403, "address", "loopback")
	_, err := r.open("s-1", "db", db.Url)
	wantTunnelRefused(t, err, "address", false)
}

func TestTheOriginIsVerified(t *testing.T) {
	r := newRig(t)
	server := origin.Start(t, "api.test", http.HandlerFunc(hello))
	for _, ca := range []string{"", origin.Start(t, "api.test", http.NotFoundHandler()).CA} {
		d := anything("api", server)
		d.Ca = ca
		r.grant(d)
		r.guest("s-1", "api", h1).get(server.URL+"/x").wantRefused(502, "origin", "cannot be trusted")
	}
	if seen := server.Seen(); len(seen) > 0 {
		t.Errorf("the origin saw %v", seen)
	}
}

func TestProxyVariablesAreIgnored(t *testing.T) {
	trap := listenTCP(t, func(conn *net.TCPConn) {
		t.Error("the gateway used a proxy")
		_ = conn.Close()
	})
	for _, name := range []string{"HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"} {
		t.Setenv(name, strings.Replace(trap.Url, "tcp://db.test", "http://127.0.0.1", 1))
	}
	r := newRig(t)
	server := r.serve(hello)
	r.guest("s-1", "api", h1).get(server.URL+"/x").want(200, "hello")
}

func TestUninspectedTCPKeepsEachDirectionApart(t *testing.T) {
	r := newRig(t)
	db := listenTCP(t, func(conn *net.TCPConn) {
		fmt.Fprint(conn, "ready\n")
		question, _ := io.ReadAll(conn)
		fmt.Fprintf(conn, "you said %s", question)
		_ = conn.Close()
	})
	r.grant(db)
	conn := must(r.open("s-1", "db", db.Url))
	expect(t, conn, "ready\n")
	send(t, conn, "\x00\x01")
	check(t, conn.(interface{ CloseWrite() error }).CloseWrite())
	if answer, err := io.ReadAll(conn); string(answer) != "you said \x00\x01" || err != nil {
		t.Errorf("got %q, %v", answer, err)
	}
	if event := r.event(func(e proxy.Event) bool { return e.Kind == proxy.KindConnection }); event.BytesSent != 2 || event.BytesReceived != 17 {
		t.Errorf("recorded %+v", event)
	}
}
