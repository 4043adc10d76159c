package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bulkhead-fleet/bulkhead/gateway/internal/scrub"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// An exchange is one request and its reply.
type exchange struct {
	*visit
	w http.ResponseWriter
	r *http.Request

	allowance policy.Allowance
	// needsApproval is fixed when the request is first checked. Then held is its body, and approval its id.
	needsApproval bool
	held          []byte
	approval      string
	// scrubber is nil if the request carries no secret.
	scrubber       *scrub.Scrubber
	sent, received meter
	// bodyRead says that nothing is left of the request.
	bodyRead atomic.Bool
	// status is zero until the head of a reply has been sent.
	status   int
	hijacked bool
}

func (v *visit) serveRequest(w http.ResponseWriter, r *http.Request) {
	v.used()
	withheld := v.checkHead(r)
	if v.refusal != nil {
		w.Header().Set("Connection", "close")
		v.refusal.answer(w, r)
		return
	}
	v.idleness.serving(r)
	began := time.Now()
	x := &exchange{visit: v, w: w, r: r}
	x.sent.till, x.received.till = v.link.tally.tills()
	x.bodyRead.Store(r.ContentLength == 0)
	var err error = withheld
	if withheld == nil {
		err = x.forward()
	}

	event := v.event
	event.Kind, event.Method, event.Tool, event.Approval = KindRequest, r.Method, x.allowance.Tool, x.approval
	event.Path, _, _ = strings.Cut(r.RequestURI, "?")
	var why *refusal
	if err != nil {
		if why = x.blame(err); why != nil {
			event = event.refused(why)
		} else {
			event.Cause = err.Error()
		}
	} else if late := x.sent.exceeded.Load(); late != nil { // The origin answered without the whole body.
		event = event.refused(late)
	}
	told := err == nil || x.hijacked || (why != nil && x.tell(why))
	if x.scrubber != nil {
		event.Scrubbed, event.Cause = x.scrubber.Found(), x.scrubber.String(event.Cause)
	}
	event.Status, event.Duration = x.status, time.Since(began)
	event.BytesSent, event.BytesReceived = x.sent.count.Load(), x.received.count.Load()
	v.record(event)
	if !told {
		// The guest must not take part of a reply for all of it.
		panic(http.ErrAbortHandler)
	}
}

// blame returns the rule behind a failure, or nil if the guest just went away.
func (x *exchange) blame(err error) *refusal {
	if why := x.link.stopped(); why != nil {
		return why
	}
	if why := x.sent.exceeded.Load(); why != nil {
		return why
	}
	if why, ok := errors.AsType[*refusal](err); ok {
		return why
	}
	if errors.Is(err, scrub.ErrOpaque) {
		return refuse(ruleEncoding, "%v", scrub.ErrOpaque)
	}
	if x.r.Context().Err() != nil || x.hijacked {
		return nil
	}
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return refuse(ruleOrigin, "the certificate of %s cannot be trusted; if it has a private CA, an operator can set the destination's ca", x.target.Host).because(untrusted)
	}
	return refuse(ruleOrigin, "the exchange with %s broke off", x.target.Host).because(err)
}

// tell reports whether the guest could still be told of a refusal.
func (x *exchange) tell(why *refusal) bool {
	switch {
	case x.status == 0:
		x.closeUnlessRead()
		x.status = why.answer(x.w, x.r)
	case isGRPC(x.r.Header) && x.r.ProtoMajor == 2:
		why.setGRPCStatus(x.w.Header(), http.TrailerPrefix)
	default:
		return false
	}
	return true
}

// closeUnlessRead keeps the rest of a body from being read as the guest's next request.
func (x *exchange) closeUnlessRead() {
	if x.r.ProtoMajor == 1 && !x.bodyRead.Load() {
		x.w.Header().Set("Connection", "close")
	}
}

func (x *exchange) forward() error {
	release, why := x.proxy.requests.take(x.payer)
	if why != nil {
		return why
	}
	defer release()
	end, why := x.check()
	if why != nil {
		return why
	}
	defer end()
	x.sent.limit(x.allowance.MaxRequestBytes, policy.RuleSize, x.allowance.Tool, "a request")
	x.received.limit(x.allowance.MaxResponseBytes, ruleResponseSize, x.allowance.Tool, "a reply")

	ctx, cancel := context.WithCancel(x.r.Context())
	defer cancel()
	if x.needsApproval {
		release, why := x.proxy.held.take(x.payer)
		if why != nil {
			return why
		}
		defer release()
		if err := x.awaitApproval(ctx); err != nil {
			return err
		}
	}
	request, why := x.outbound(ctx)
	if why != nil {
		return why
	}
	response, err := x.link.origin.roundTrip(request, x.r.ProtoMajor == 2)
	if err != nil {
		return err
	}
	defer func() {
		cancel() // Or Close would wait for the guest to finish its body.
		_ = response.Body.Close()
	}()
	if response.StatusCode == http.StatusSwitchingProtocols {
		return x.upgrade(response)
	}
	return x.reply(response)
}

// check decides the request, and keeps it subject to later changes of the grant.
func (x *exchange) check() (end func(), _ *refusal) {
	if why := x.checkNames(); why != nil {
		return nil, why
	}
	request := policy.Request{Method: x.r.Method, Host: x.r.Host, Target: x.r.RequestURI, Header: x.r.Header, ContentLength: x.r.ContentLength}
	x.proxy.mu.RLock()
	defer x.proxy.mu.RUnlock()
	first := true
	return x.link.begin(func(g *grant) *refusal {
		allowance, denial := g.Check(g.subject(), request)
		switch {
		case denial != nil:
			return denied(denial)
		case first:
			x.allowance, x.needsApproval, first = allowance, g.supervised && !allowance.Read, false
		case tighter(allowance.MaxRequestBytes, x.allowance.MaxRequestBytes) || tighter(allowance.MaxResponseBytes, x.allowance.MaxResponseBytes):
			return refuse(ruleGrant, "tool %s now allows less than it did; try again", x.allowance.Tool)
		}
		return x.checkSupervision(g, allowance)
	})
}

func tighter(limit, than int64) bool { return limit != 0 && (than == 0 || limit < than) }

// checkNames sees that the tunnel, TLS and the request all name one host, even where a wildcard grants several.
func (x *exchange) checkNames() *refusal {
	want := x.authority()
	if x.serverName != "" {
		if name, err := policy.NormalizeHost(x.serverName); err != nil || name != x.target.Host {
			return refuse(policy.RuleHost, "this connection is to %s, but its TLS asked for %.256q", want, x.serverName)
		}
	}
	host, port, err := policy.SplitAuthority(x.r.Host, x.link.grant.Load().Scheme())
	if err != nil || host != x.target.Host || port != x.target.Port {
		return refuse(policy.RuleHost, "this connection is to %s, but the request is for %.256q; open a connection for each host", want, x.r.Host)
	}
	return nil
}

func (x *exchange) authority() string {
	return policy.Origin{Scheme: x.link.grant.Load().Scheme(), Host: x.target.Host, Port: x.target.Port}.Authority()
}
