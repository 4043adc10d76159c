package proxy

import (
	"bytes"
	"crypto/sha1"
	"encoding/base64"
	"io"
	"net/http"
	"strings"
	"time"
)

// splice joins an uninspected tunnel to its origin.
func (v *visit) splice() {
	began := time.Now()
	origin, why := v.link.origin.dial(v.link.ctx, v.target.Host)
	if why != nil {
		v.refuse(why)
		return
	}
	defer origin.Close()

	sent, received := meter{withhold: v.scanner()}, meter{}
	sent.till, received.till = v.link.tally.tills()
	err := v.conn.Admit()
	if err == nil {
		guest := &guestConn{Conn: v.conn, visit: v}
		err = v.both(origin,
			func() error { return thenCloseWrite(origin, copyStream(origin, sent.reader(guest))) },
			func() error { return thenCloseWrite(guest, copyStream(guest, received.reader(origin))) })
	}
	event := v.event
	event.Kind, event.Duration = KindConnection, time.Since(began)
	event.BytesSent, event.BytesReceived = sent.count.Load(), received.count.Load()
	if err != nil {
		if why := v.link.stopped(); why != nil {
			event = event.refused(why)
		} else {
			event.Cause = err.Error()
		}
	}
	v.record(event)
}

// both runs the two directions of a stream to their ends. The first failure ends the other too.
func (v *visit) both(origin io.Closer, up, down func() error) error {
	ended := make(chan error)
	go func() { ended <- up() }()
	go func() { ended <- down() }()
	err := <-ended
	if err == nil {
		return <-ended
	}
	_ = v.socket.Close()
	_ = origin.Close()
	<-ended
	return err
}

// thenCloseWrite passes on the end of one direction, if that ended well.
func thenCloseWrite(dst any, err error) error {
	if err == nil {
		_ = closeWrite(dst) // If the peer has gone, the other direction finds out.
	}
	return err
}

// upgrade joins the guest to a WebSocket. Nothing checks what it sends from here on, so the origin
// must have proved that it is not reading HTTP any more.
func (x *exchange) upgrade(response *http.Response) error {
	origin, switched := response.Body.(io.ReadWriteCloser)
	if !switched || !x.allowance.Upgrade || !strings.EqualFold(response.Header.Get("Upgrade"), "websocket") ||
		response.Header.Get("Sec-Websocket-Accept") != acceptKey(x.r.Header.Get("Sec-Websocket-Key")) {
		return refuse(ruleOrigin, "%s switched protocols, but not to a WebSocket that was asked for", x.target.Host)
	}
	copyDown := copyStream
	if x.scrubber != nil {
		x.scrubber.Header(response.Header)
		copyDown = x.scrubber.CopyWebSocket
	}
	x.cleanHead(response.Header)
	head := bytes.NewBufferString("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n")
	_ = response.Header.Write(head) // A buffer takes everything.
	head.WriteString("\r\n")

	// Each side's reader may hold a frame that came in one write with its head.
	guest, buffered, err := http.NewResponseController(x.w).Hijack()
	if err != nil {
		return err
	}
	defer guest.Close()
	x.hijacked, x.status = true, response.StatusCode
	if _, err := head.WriteTo(guest); err != nil {
		return err
	}
	return x.both(origin,
		func() error { return thenCloseWrite(origin, copyStream(origin, x.sent.reader(buffered))) },
		func() error { return thenCloseWrite(guest, copyDown(guest, x.received.reader(origin))) })
}

// acceptKey is a WebSocket server's answer to a client's key (RFC 6455, 4.2.2).
func acceptKey(key string) string {
	sum := sha1.Sum([]byte(key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	return base64.StdEncoding.EncodeToString(sum[:])
}
