package tunnel

import (
	"bufio"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
)

// maxMessageBytes keeps a refusal within maxHeadBytes, however much of it needs escaping.
const maxMessageBytes = 4 << 10

// Accept reads a node's request. The gateway then calls [Conn.Admit] or [Conn.Refuse], which it may
// do after an error too. Deadlines are the caller's to set.
func Accept(conn *tls.Conn) (*Conn, Request, error) {
	var request Request
	tunnel, err := readHead(conn, func(reader *bufio.Reader) (err error) {
		request, err = readRequest(reader)
		return err
	})
	if err != nil {
		return tunnel, Request{}, fmt.Errorf("cannot read the request for a tunnel: %w", err)
	}
	return tunnel, request, nil
}

func readRequest(reader *bufio.Reader) (Request, error) {
	head, err := http.ReadRequest(reader)
	if err != nil {
		// The parser's message quotes the line, which may be the leaf's key.
		return Request{}, fmt.Errorf("it is not a whole HTTP request of at most %d bytes", maxHeadBytes)
	}
	if head.Method != http.MethodConnect || head.ContentLength != 0 {
		return Request{}, errors.New("it is not a CONNECT without a body")
	}
	host, digits, _ := net.SplitHostPort(head.RequestURI)
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 || !plainHost(host) {
		return Request{}, fmt.Errorf("%.256q is not HOST:PORT", head.RequestURI)
	}
	request := Request{Host: host, Port: uint16(port)}
	if head.Header.Get(headerLeaf) != "" {
		if request.Leaf, err = readLeaf(head.Header); err != nil {
			return Request{}, fmt.Errorf("its leaf is unusable: %w", err)
		}
	}
	return request, nil
}

func readLeaf(header http.Header) (*tls.Certificate, error) {
	certDER, certErr := base64.StdEncoding.DecodeString(header.Get(headerLeaf))
	keyDER, keyErr := base64.StdEncoding.DecodeString(header.Get(headerLeafKey))
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, err
	}
	certificate, key, err := parsePair(certDER, keyDER)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{certDER}, PrivateKey: key, Leaf: certificate}, nil
}

// Admit tells the node that the tunnel is open.
func (c *Conn) Admit() error {
	_, err := io.WriteString(c, "HTTP/1.1 200 OK\r\n\r\n")
	return err
}

// AdmitHTTP is Admit for a tunnel in which the gateway will call [Conn.Notify].
func (c *Conn) AdmitHTTP() error {
	_, err := io.WriteString(c, "HTTP/1.1 200 OK\r\n"+headerFrames+": 1\r\n\r\n")
	c.framing = true
	return err
}

// Refuse tells the node why not. With an Explainer, which is c itself, the gateway promises to tell the guest too.
func (c *Conn) Refuse(refusal *Refusal) error {
	status := http.StatusForbidden
	if refusal.TryAnother {
		status = http.StatusServiceUnavailable
	}
	message := refusal.Message[:min(len(refusal.Message), maxMessageBytes)]
	head := fmt.Appendf(nil, "HTTP/1.1 %d %s\r\nContent-Length: 0\r\n%s: %s\r\n%s: %s\r\n",
		status, http.StatusText(status), headerRule, refusal.Rule, headerMessage, url.PathEscape(message))
	if refusal.Explainer != nil {
		head = append(head, headerExplains+": yes\r\n"...)
	}
	_, err := c.Write(append(head, "\r\n"...))
	return err
}
