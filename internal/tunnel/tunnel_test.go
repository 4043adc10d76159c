package tunnel

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestChainsPassStrictVerification(t *testing.T) {
	openssl, dir := testkit.NeedCommand(t, "openssl"), t.TempDir()
	save := func(name string, der []byte) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	ca := must(NewCA("s-1", time.Now()))
	for host, flag := range map[string]string{
		"api.test": "-verify_hostname", strings.Repeat("long.", 20) + "test": "-verify_hostname", "192.0.2.1": "-verify_ip", "2001:db8::1": "-verify_ip",
	} {
		output, err := exec.Command(openssl, "verify", "-x509_strict", "-purpose", "sslserver", flag, host,
			"-CAfile", save("ca.pem", ca.CertificateDER()), save("leaf.pem", must(ca.Leaf(host)).Certificate[0])).CombinedOutput()
		if err != nil {
			t.Errorf("%s: %v\n%s", host, err, output)
		}
	}
}

func TestALeafSuitsAGuestWhoseClockStoodStill(t *testing.T) {
	start := time.Now().AddDate(0, -2, 0)
	made := must(NewCA("s-1", start))
	leaf := must(must(LoadCA(made.CertificateDER(), made.KeyDER())).Leaf("api.test")).Leaf
	verify := func(ca *CA, host string, now time.Time) error {
		roots := x509.NewCertPool()
		roots.AddCert(ca.certificate)
		_, err := leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: host, CurrentTime: now})
		return err
	}
	if err := errors.Join(verify(made, "api.test", start), verify(made, "api.test", time.Now())); err != nil {
		t.Error(err)
	}
	if verify(made, "other.test", start) == nil || verify(must(NewCA("s-1", start)), "api.test", start) == nil {
		t.Error("the leaf is good for another host or another session")
	}
}

func TestLeavesAreCachedUpToALimit(t *testing.T) {
	ca := must(NewCA("s-1", time.Now()))
	if first := must(ca.Leaf("api.test")); must(ca.Leaf("api.test")) != first {
		t.Error("signed twice")
	}
	for i := range maxCachedLeaves + 1 {
		must(ca.Leaf(fmt.Sprintf("h%d.test", i)))
	}
	if cached := ca.leaves.Len(); cached != maxCachedLeaves {
		t.Errorf("%d leaves are cached", cached)
	}
	for _, host := range []string{"", "*.a.test", "a.test\r\nX: y", "a b.test"} {
		if _, err := ca.Leaf(host); err == nil {
			t.Errorf("signed for %q", host)
		}
	}
	if _, err := LoadCA(ca.CertificateDER(), must(NewCA("s-2", time.Now())).KeyDER()); err == nil {
		t.Error("loaded a CA with another's key")
	}
}

// connect returns a node's connection to a gateway that does as serve says.
func connect(t *testing.T, serve func(*Conn, Request, error)) *tls.Conn {
	leaf := must(must(NewCA("gateway", time.Now())).Leaf("gateway.test"))
	listener := must(tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{*leaf}}))
	defer listener.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		conn := must(listener.Accept())
		defer conn.Close()
		serve(Accept(conn.(*tls.Conn)))
	}()
	conn := must(tls.Dial("tcp", listener.Addr().String(), &tls.Config{InsecureSkipVerify: true}))
	t.Cleanup(func() {
		_ = conn.Close()
		<-done
	})
	return conn
}

func TestATunnelCarriesBytesBothWays(t *testing.T) {
	leaf := must(must(NewCA("s-1", time.Now())).Leaf("2001:db8::1"))
	large := strings.Repeat("x", 2*maxHeadBytes)
	conn := must(Open(t.Context(), connect(t, func(conn *Conn, request Request, err error) {
		if err != nil || request.Host != "2001:db8::1" || request.Port != 8443 || !request.Leaf.Leaf.Equal(leaf.Leaf) {
			t.Errorf("got %+v, %v", request, err)
		}
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\nin the same write ")
		fmt.Fprintf(conn, "%s", must(io.ReadAll(conn)))
	}), Request{Host: "2001:db8::1", Port: 8443, Leaf: leaf}))
	fmt.Fprint(conn, large)
	if err := conn.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(conn); string(got) != "in the same write "+large {
		t.Errorf("read %.40q, %v", got, err)
	}
}

func TestARefusalArrivesWhole(t *testing.T) {
	for _, sent := range []Refusal{
		{Rule: "draining", Message: "100% \"é\"\r\nX: y", TryAnother: true},
		{Rule: "held", Message: strings.Repeat("\n", maxMessageBytes), Explainer: new(net.TCPConn)},
	} {
		_, err := Open(t.Context(), connect(t, func(conn *Conn, _ Request, _ error) { _ = conn.Refuse(&sent) }), Request{Host: "a.test", Port: 1})
		got, ok := errors.AsType[*Refusal](err)
		if !ok || got.Error() != sent.Error() || got.TryAnother != sent.TryAnother || (got.Explainer == nil) != (sent.Explainer == nil) {
			t.Errorf("got %#v; want %#v", err, sent)
		}
	}
}

func TestOpenEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	conn := connect(t, func(conn *Conn, _ Request, _ error) {
		cancel()
		_, _ = io.Copy(io.Discard, conn)
	})
	if _, err := Open(ctx, conn, Request{Host: "a.test", Port: 1}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestMalformedRequestsAreRefused(t *testing.T) {
	ca := must(NewCA("s-1", time.Now()))
	mixed := &tls.Certificate{Certificate: must(ca.Leaf("a.test")).Certificate, PrivateKey: must(ca.Leaf("b.test")).PrivateKey}
	for _, head := range []string{
		"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"CONNECT a.test HTTP/1.1\r\n\r\n",
		"CONNECT a.test:0 HTTP/1.1\r\n\r\n",
		"CONNECT me@a.test:1 HTTP/1.1\r\n\r\n",
		"CONNECT a.test:1 HTTP/1.1\r\nContent-Length: 1\r\n\r\n",
		"CONNECT a.test:1 HTTP/1.1\r\nBulkhead-Leaf: !\r\n\r\n",
		"CONNECT a.test:1 HTTP/1.1\r\nX: " + strings.Repeat("x", maxHeadBytes) + "\r\n\r\n",
		string(must(Request{Host: "a.test", Port: 1, Leaf: mixed}.marshal())),
	} {
		fmt.Fprint(connect(t, func(_ *Conn, request Request, err error) {
			if err == nil {
				t.Errorf("read %.60q as %+v", head, request)
			}
		}), head)
	}
}

func FuzzRequestsRoundTrip(f *testing.F) {
	f.Add([]byte("CONNECT [::1]:80 HTTP/1.1\r\n\r\n"))
	f.Add(must(Request{Host: "a.test", Port: 443, Leaf: must(must(NewCA("s-1", time.Now())).Leaf("a.test"))}.marshal()))
	f.Fuzz(func(t *testing.T, head []byte) {
		request, err := readRequest(bufio.NewReader(bytes.NewReader(head)))
		if err != nil {
			return
		}
		again, err := readRequest(bufio.NewReader(bytes.NewReader(must(request.marshal()))))
		if err != nil || again.Host != request.Host || again.Port != request.Port || (again.Leaf == nil) != (request.Leaf == nil) {
			t.Errorf("%+v came back as %+v, %v", request, again, err)
		}
	})
}
