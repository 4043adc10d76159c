// Package tunnel is how a node hands one of a guest's connections to a gateway.
//
// The node dials the gateway with the session's X.509-SVID for the destination, and sends one
// HTTP/1.1 CONNECT. If the guest will speak TLS, that request carries a certificate for the one host,
// signed by the session's [CA], so any gateway can serve any session and none holds a CA's key.
// After the answer the connection carries the guest's bytes, and perhaps a [Notice] among them.
package tunnel

import (
	"bufio"
	"crypto/tls"
	"io"
	"net"
	"strings"
)

const (
	headerLeaf     = "Bulkhead-Leaf"
	headerLeafKey  = "Bulkhead-Leaf-Key"
	headerRule     = "Bulkhead-Rule"
	headerMessage  = "Bulkhead-Message"
	headerExplains = "Bulkhead-Explains"
	headerFrames   = "Bulkhead-Frames"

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
	// reader may begin with bytes that came right behind the head.
	reader io.Reader
	// In a tunnel that carries HTTP, the gateway's end is framing, and the node's has frames.
	framing bool
	frames  *frames
}

func (c *Conn) Read(p []byte) (int, error) {
	if c.frames != nil {
		return c.frames.read(c.reader, p)
	}
	return c.reader.Read(p)
}

func (c *Conn) Write(p []byte) (int, error) {
	if c.framing {
		return c.writeFrame(frameData, uint64(len(p)), p)
	}
	if c.frames != nil {
		c.frames.sent.Add(uint64(len(p)))
	}
	return c.Conn.Write(p)
}

// readHead limits how much parse may read, and returns the connection from where parse left off.
func readHead(conn *tls.Conn, parse func(*bufio.Reader) error) (*Conn, error) {
	head := bufio.NewReader(io.LimitReader(conn, maxHeadBytes))
	err := parse(head)
	return &Conn{Conn: conn, reader: io.MultiReader(io.LimitReader(head, int64(head.Buffered())), conn)}, err
}

// plainHost reports whether host can stand in a request line and a certificate as it is.
func plainHost(host string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:"
	return host != "" && len(host) <= maxHostBytes && strings.Trim(host, allowed) == ""
}
