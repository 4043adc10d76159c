package proxy

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"slices"
	"sync/atomic"
)

// maxSends is how often a resendable request may go out over HTTP/2, where a busy origin can refuse it more than once.
const maxSends = 3

var errSentAlready = errors.New("the origin reset the request, and may have acted on it")

// resendable reports whether a request may be sent again though its origin may have had it.
func resendable(r *http.Request) bool {
	return slices.Contains([]string{http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace}, r.Method)
}

// limitSends is for a request without a body. If an HTTP/2 origin resets one with PROTOCOL_ERROR, as it
// may after acting on it, http.Transport sends it again on a new connection, whatever its method and without end.
func limitSends(r *http.Request) *http.Request {
	most := int32(1)
	if resendable(r) {
		most = maxSends
	}
	var sent atomic.Int32
	ctx, cancel := context.WithCancelCause(r.Context())
	beforeSend := func() {
		if sent.Load() >= most {
			cancel(errSentAlready)
		}
	}
	return r.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		// Each attempt calls one of these, or both.
		GetConn:      func(string) { beforeSend() },
		GotConn:      func(httptrace.GotConnInfo) { beforeSend() },
		WroteHeaders: func() { sent.Add(1) },
	}))
}

// send has a transport send r. A body limits its own repeats.
func send(transport *http.Transport, r *http.Request) (*http.Response, error) {
	if r.Body == nil {
		r = limitSends(r)
	}
	return transport.RoundTrip(r)
}
