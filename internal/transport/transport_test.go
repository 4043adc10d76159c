package transport_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// connect serves each handler on an address of its own, and returns a client of them all, and its cable to each.
func connect(t *testing.T, handlers ...http.HandlerFunc) (*transport.Client, []*testkit.Cable) {
	root, key, err := pki.NewCA(spiffeid.RequireTrustDomainFromString("example.test"), time.Now())
	must(t, err)
	ca, err := pki.LoadCA(root, key)
	must(t, err)
	own, err := ca.IssueServer([]string{"127.0.0.1"}, time.Now())
	must(t, err)
	var addrs []string
	var cables []*testkit.Cable
	for _, handler := range handlers {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		cable := testkit.NewCable(t, listener.Addr().String())
		addrs, cables = append(addrs, cable.Addr), append(cables, cable)
		ended, config := make(chan error), &tls.Config{Certificates: []tls.Certificate{own}}
		go func() { ended <- transport.Serve(t.Context(), listener, config, handler, zerolog.Nop()) }()
		t.Cleanup(func() { must(t, <-ended) })
	}
	roots := x509.NewCertPool()
	roots.AddCert(ca.Certificate())
	return transport.NewClient(addrs, &tls.Config{RootCAs: roots}), cables
}

func post(ctx context.Context, client *transport.Client, path string, body io.Reader) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, transport.BaseURL+path, body)
	if err != nil {
		return "", err
	}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	return string(reply), err
}

func TestStalledUploadsHoldUpNoOtherCall(t *testing.T) {
	// Together they fill more than the largest window that net/http documents for a connection.
	const stalled, window = 32, 256 << 10
	client, _ := connect(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stall" {
			<-r.Context().Done()
			return
		}
		_, _ = io.Copy(w, r.Body)
	})
	echo := func() {
		if got, err := post(t.Context(), client, "/echo", strings.NewReader("hello")); err != nil || got != "hello" {
			t.Fatalf("got %q, %v", got, err)
		}
	}
	echo() // Opens the connection that the rest share.
	for range stalled {
		body, feed := io.Pipe()
		go func() { _, _ = post(t.Context(), client, "/stall", body) }()
		_, err := feed.Write(make([]byte, window))
		must(t, err)
		defer feed.Close()
	}
	echo()
}

func TestParseAddrs(t *testing.T) {
	got, err := transport.ParseAddrs([]string{"https://a.test:1/", " b.test:2 ", "https://[::1]:3"})
	if want := []string{"a.test:1", "b.test:2", "[::1]:3"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v, want %v", got, err, want)
	}
	for _, bad := range [][]string{nil, {""}, {"a.test"}, {":1"}, {"http://a.test:1"}, {"a.test:1/api"}, {"a.test:x"}, {"a.test:0"}, {"a.test:65536"}} {
		if got, err := transport.ParseAddrs(bad); err == nil {
			t.Errorf("%q was read as %q", bad, got)
		}
	}
}

func TestClipLeavesValidText(t *testing.T) {
	for text, want := range map[string]string{"abc": "abc", "abcde": "abcd", "abcé": "abc", "a\xffb": "ab"} {
		if got := transport.Clip(text, 4); got != want {
			t.Errorf("Clip(%q) = %q, want %q", text, got, want)
		}
	}
}
