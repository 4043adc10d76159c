// Package tunnel is how a node hands one of a guest's connections to a gateway.
//
// The node dials the gateway with the session's X.509-SVID for the destination, and sends one
// HTTP/1.1 CONNECT. If the guest will speak TLS, that request carries a certificate for the one host,
// signed by the session's [CA], so any gateway can serve any session and none holds a CA's key.
// After the answer the connection carries the guest's bytes.
package tunnel

import (
	"bufio"
	"crypto/tls"
	"io"
	"math"
	"net"
	"strings"
)

const (
	headerLeaf     = "Bulkhead-Leaf"
	headerLeafKey  = "Bulkhead-Leaf-Key"
	headerRule     = "Bulkhead-Rule"
	headerMessage  = "Bulkhead-Message"
	headerExplains = "Bulkhead-Explains"

	// maxHeadBytes bounds a CONNECT request, and its answer.
	maxHeadBytes = 16 << 10
	maxHostBytes = 253
)

// Request says where a guest wants to go.
type Request struct {
	Host string
	Port uint16
	// Leaf is what the gateway shows the guest. It is nil unless the destination is https.
	Leaf *tls.Certificate
}

// Refusal is a gateway's no.
type Refusal struct {
	Rule, Message string
	// TryAnother says that the reason is this gateway's own: it is draining, full or has no lease.
	TryAnother bool
	// Explainer, if not nil, is the same connection, which now leads nowhere but to this refusal.
	// Join the guest to it as to a tunnel, and its request gets an HTTP error that names the rule.
	Explainer net.Conn
}

func (r *Refusal) Error() string { return "refused by rule " + r.Rule + ": " + r.Message }

// Conn is an open tunnel. CloseWrite ends one direction.
type Conn struct {
	*tls.Conn
	// reader may hold bytes that came right behind the head.
	reader *bufio.Reader
}

func (c *Conn) Read(p []byte) (int, error) { return c.reader.Read(p) }

// readHead limits how much parse may read, and returns the connection from where parse left off.
func readHead(conn *tls.Conn, parse func(*bufio.Reader) error) (*Conn, error) {
	limited := &io.LimitedReader{R: conn, N: maxHeadBytes}
	reader := bufio.NewReader(limited)
	err := parse(reader)
	limited.N = math.MaxInt64
	return &Conn{Conn: conn, reader: reader}, err
}

// plainHost reports whether host can stand in a request line and a certificate as it is.
func plainHost(host string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:"
	return host != "" && len(host) <= maxHostBytes && strings.Trim(host, allowed) == ""
}
