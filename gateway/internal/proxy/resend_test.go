package proxy_test

import (
	"crypto/tls"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"
)

// serveResets is an HTTP/2 origin that takes each request whole, and then resets its stream.
// It hangs up after twenty, so that a test of a gateway that never gives up does end.
func (r *rig) serveResets() (url string, requests *atomic.Int64) {
	requests = &atomic.Int64{}
	reset := func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
		_, _ = io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface)))
		framer := http2.NewFramer(conn, conn)
		for err := framer.WriteSettings(); err == nil; {
			var frame http2.Frame
			if frame, err = framer.ReadFrame(); err == nil && frame.Header().Type == http2.FrameHeaders {
				if requests.Add(1) == 20 {
					return
				}
				err = framer.WriteRSTStream(frame.Header().StreamID, http2.ErrCodeProtocol)
			}
		}
	}
	return r.serve(hello, func(s *httptest.Server) {
		s.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){"h2": reset}
	}).URL, requests
}

func TestAnHTTP2ResetRepeatsOnlyAHarmlessRequestAndNotForEver(t *testing.T) {
	for method, want := range map[string]int64{"POST": 1, "GET": 3} {
		t.Run(method, func(t *testing.T) {
			r := newRig(t)
			url, requests := r.serveResets()
			r.guest("s-1", "api", h1).start(method, url, nil).finish().wantRefused(502, "origin", "broke off")
			if requests.Load() != want {
				t.Errorf("the origin got the request %d times; want %d", requests.Load(), want)
			}
		})
	}
}
