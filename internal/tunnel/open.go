package tunnel

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

// Open asks for a tunnel on a connection to a gateway. What it returns is a *[Conn].
// A refusal is a *[Refusal]. After any error, closing conn is left to the caller.
func Open(ctx context.Context, conn *tls.Conn, request Request) (net.Conn, error) {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	tunnel, answer, err := ask(conn, request)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open a tunnel: %w", err)
	}
	if answer.status == http.StatusOK {
		if answer.header.Get(headerFrames) != "" {
			tunnel.frames = &frames{}
		}
		return tunnel, nil
	}
	refusal := &Refusal{Rule: answer.header.Get(headerRule), TryAnother: answer.status == http.StatusServiceUnavailable}
	if refusal.Message, err = url.PathUnescape(answer.header.Get(headerMessage)); err != nil || refusal.Rule == "" {
		return nil, fmt.Errorf("cannot open a tunnel: the gateway answered with status %d and no reason", answer.status)
	}
	if answer.header.Get(headerExplains) != "" {
		refusal.Explainer = tunnel
	}
	return nil, refusal
}

type answer struct {
	status int
	header http.Header
}

func ask(conn *tls.Conn, request Request) (*Conn, answer, error) {
	head, err := request.marshal()
	if err != nil {
		return nil, answer{}, err
	}
	if _, err := conn.Write(head); err != nil {
		return nil, answer{}, err
	}
	var got answer
	tunnel, err := readHead(conn, func(reader *bufio.Reader) error {
		response, err := http.ReadResponse(reader, nil) //nolint:bodyclose // What follows the head is the tunnel.
		if err == nil {
			got = answer{response.StatusCode, response.Header}
		}
		return err
	})
	return tunnel, got, err
}

func (r Request) marshal() ([]byte, error) {
	if !plainHost(r.Host) {
		return nil, fmt.Errorf("%.256q is not a host's name or address", r.Host)
	}
	target := net.JoinHostPort(r.Host, strconv.Itoa(int(r.Port)))
	head := fmt.Appendf(nil, "CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n", target)
	if r.Leaf != nil {
		if len(r.Leaf.Certificate) != 1 {
			return nil, errors.New("a leaf is one certificate")
		}
		key, err := x509.MarshalPKCS8PrivateKey(r.Leaf.PrivateKey)
		if err != nil {
			return nil, err
		}
		head = fmt.Appendf(head, "%s: %s\r\n%s: %s\r\n",
			headerLeaf, base64.StdEncoding.EncodeToString(r.Leaf.Certificate[0]),
			headerLeafKey, base64.StdEncoding.EncodeToString(key))
	}
	return append(head, "\r\n"...), nil
}
