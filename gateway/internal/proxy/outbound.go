package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/gateway/internal/scrub"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// outbound builds the origin's request from what was checked. The guest's framing and trailers,
// which were not, are left behind.
func (x *exchange) outbound(ctx context.Context) (*http.Request, *refusal) {
	target := &url.URL{Scheme: x.link.grant.Load().Scheme(), Host: x.authority()}
	target.Opaque, target.RawQuery, target.ForceQuery = strings.Cut(x.allowance.Target, "?")
	request := (&http.Request{Method: x.r.Method, URL: target, Host: target.Host, Header: outboundHeader(x.r.Header)}).WithContext(ctx)

	x.sent.withhold = x.scanner()
	if x.needsApproval {
		x.attachHeld(request)
	} else if x.r.ContentLength != 0 {
		_ = http.NewResponseController(x.w).EnableFullDuplex() // HTTP/2 always is.
		attachBody(request, &requestBody{exchange: x, ctx: ctx}, x.r.ContentLength)
	}
	if x.allowance.Upgrade {
		if x.r.Method != http.MethodGet || x.r.ContentLength != 0 || x.r.Proto != "HTTP/1.1" {
			return nil, refuse(policy.RuleUpgrade, "a WebSocket opens with an HTTP/1.1 GET that has no body")
		}
		request.Header.Set("Connection", "Upgrade")
		request.Header.Set("Upgrade", "websocket")
	}

	credential, why := x.link.credential(ctx)
	if credential == nil {
		return request, why
	}
	// Servers answer compressed messages in kind, whatever the client says that it accepts.
	if name := messageEncoding(x.r.Header); name != "" {
		return nil, refuse(ruleEncoding, "a reply in %.32q could not be searched for the credential; turn off the client's message compression", name)
	}
	dropHeaders(request.Header, disguising...)
	request.Header.Set("Accept-Encoding", "identity")
	credential.addTo(request.Header)
	if !crashpoint.Removed("scrubbing") {
		x.scrubber = scrub.New(credential.secrets...)
	}
	return request, nil
}

// A requestBody is read by the transport, which may go on after the exchange has ended.
type requestBody struct {
	*exchange
	ctx context.Context
}

func (b *requestBody) Read(p []byte) (int, error) {
	if err := b.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := b.sent.read(b.r.Body, p)
	if errors.Is(err, io.EOF) {
		b.bodyRead.Store(true)
	}
	return n, err
}

// Close interrupts a read where it can. Over HTTP/1.1 it would wait for the guest instead.
func (b *requestBody) Close() error {
	if b.r.ProtoMajor == 2 {
		return b.r.Body.Close()
	}
	return nil
}
