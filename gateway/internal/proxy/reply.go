package proxy

import (
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"
)

const maxStatus = 999

var copyBuffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// reply passes the origin's answer on as it comes.
func (x *exchange) reply(response *http.Response) error {
	if response.StatusCode < http.StatusOK || response.StatusCode > maxStatus {
		return refuse(ruleOrigin, "%s answered with the status %d", x.target.Host, response.StatusCode)
	}
	if x.scrubber != nil {
		x.scrubber.Header(response.Header)
	}
	if why := x.checkRedirect(response); why != nil {
		return why
	}
	if x.r.Method == http.MethodHead || response.StatusCode == http.StatusNoContent || response.StatusCode == http.StatusNotModified {
		x.sendHead(response)
		return nil
	}
	if !x.received.allows(response.ContentLength) {
		return x.received.tooMuch
	}
	body, err := x.searchable(response)
	if err != nil {
		return err
	}

	x.sendHead(response)
	out := &flusher{w: x.w, controller: http.NewResponseController(x.w), lastAt: -1}
	if x.r.ProtoMajor == 2 && x.bodyRead.Load() {
		out.lastAt = response.ContentLength // The guest waits for the stream's end anyway, and one frame can have both.
	}
	// Only a stream's head goes ahead. That of an empty reply must end it, as gRPC needs of an error.
	if response.ContentLength < 0 {
		if err := out.controller.Flush(); err != nil {
			return err
		}
	}
	if err := x.copyBody(out, x.received.reader(body), response); err != nil {
		return err
	}
	if x.scrubber != nil {
		x.scrubber.Header(response.Trailer)
	}
	for name, values := range response.Trailer {
		x.w.Header()[http.TrailerPrefix+name] = values
	}
	return nil
}

// searchable returns the body in a form in which a secret would show, if there is one to look for.
func (x *exchange) searchable(response *http.Response) (io.Reader, error) {
	if x.scrubber == nil || response.ContentLength == 0 {
		return response.Body, nil
	}
	if response.StatusCode == http.StatusPartialContent {
		return nil, refuse(ruleEncoding, "%s sent part of a reply, which could hold part of the credential; ask for all of it", x.target.Host)
	}
	switch name := encoding(response.Header["Content-Encoding"]); name {
	case "":
		return response.Body, nil
	case "gzip", "x-gzip":
		response.Header.Del("Content-Encoding")
		response.Header.Del("Content-Length")
		response.ContentLength = -1
		return gzip.NewReader(response.Body)
	default:
		return nil, refuse(ruleEncoding, "%s sent a reply in %.32q, which cannot be searched for the credential", x.target.Host, name)
	}
}

func (x *exchange) sendHead(response *http.Response) {
	x.cleanHead(response.Header)
	header := x.w.Header()
	header["Content-Type"] = nil // Or Go would guess one.
	maps.Copy(header, response.Header)
	if len(response.Trailer) > 0 {
		header.Del("Content-Length") // HTTP/1.1 has trailers only after chunks.
	}
	x.closeUnlessRead()
	x.status = response.StatusCode
	x.w.WriteHeader(x.status)
}

func (x *exchange) cleanHead(header http.Header) {
	dropHopByHop(header)
	// A guest can reach no alternative service, and only the gateway speaks for Bulkhead.
	dropHeaders(header, "Alt-Svc", headerRule, headerMessage)
	if x.scrubber != nil {
		header.Del("Accept-Ranges")
	}
}

func (x *exchange) copyBody(dst io.Writer, body io.Reader, response *http.Response) error {
	if x.scrubber == nil {
		return copyStream(dst, body)
	}
	mediaType, _, _ := strings.Cut(strings.ToLower(response.Header.Get("Content-Type")), ";")
	family, _, _ := strings.Cut(strings.TrimSpace(mediaType), "+")
	var quiet time.Duration
	switch {
	case response.ContentLength >= 0 || family == "text/event-stream":
		// The rest is sure to come, or each event ends a line.
	case family == "application/grpc" || family == "application/grpc-web" || family == "application/connect":
		return x.scrubber.CopyEnvelopes(dst, body)
	default:
		quiet = x.proxy.config.Limits.Quiet
	}
	return x.scrubber.Copy(dst, body, quiet)
}

func copyStream(dst io.Writer, src io.Reader) error {
	buffer := copyBuffers.Get().(*[32 << 10]byte)
	defer copyBuffers.Put(buffer)
	// The wrapper hides ReadFrom, which would bring a buffer of its own.
	_, err := io.CopyBuffer(struct{ io.Writer }{dst}, src, buffer[:])
	return err
}

// A flusher sends each write at once, but for one that ends at lastAt, which goes when the handler returns.
type flusher struct {
	w               io.Writer
	controller      *http.ResponseController
	written, lastAt int64
}

func (f *flusher) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	if f.written += int64(n); err != nil || f.written == f.lastAt {
		return n, err
	}
	return n, f.controller.Flush()
}
