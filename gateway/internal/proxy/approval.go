package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/internal/preview"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// The rules of a supervised pool.
const (
	ruleSupervised = "supervised" // nobody could be shown this, or it began before the pool was supervised
	ruleApproval   = "approval"   // the request was denied, or expired or was withdrawn before anyone had decided
)

// maxHeldBytes bounds the body of a request that waits for approval, all of which is kept in memory.
const maxHeldBytes = 4 << 20

// Approvers puts a request before a person, and returns once it is settled. Ending ctx withdraws it.
type Approvers interface {
	Ask(ctx context.Context, request *wire.AskRequest) (*wire.AskResponse, error)
}

func refuseUnread(what string) *refusal {
	return refuse(ruleSupervised, "this session's pool is supervised, and nobody could approve what is sent over %s", what)
}

// checkSupervision says whether an exchange, whose allowance is now this, may begin or go on under a grant.
func (x *exchange) checkSupervision(g *grant, allowance policy.Allowance) *refusal {
	switch {
	case !g.supervised:
	case allowance.Upgrade:
		return refuseUnread("a WebSocket")
	case !allowance.Read && !x.needsApproval:
		return refuse(ruleSupervised, "calls to tool %s now need a person's approval; try again", allowance.Tool)
	}
	return nil
}

// awaitApproval reads the request to its end and has a person decide. The guest has no way to change
// it from then on: what is forwarded is x.held, and the head that was checked.
func (x *exchange) awaitApproval(ctx context.Context) error {
	if x.proxy.config.Approvers == nil {
		return refuse(ruleSupervised, "this session's pool is supervised, and the gateway has nobody to ask")
	}
	if err := x.holdBody(); err != nil {
		return err
	}
	asked := &pb.Approval{Session: x.id.Session(), Request: &pb.Approval_Call{Call: x.describe()}}
	answer, err := x.proxy.config.Approvers.Ask(ctx, &wire.AskRequest{Approval: asked})
	x.approval = answer.GetId()
	failure, coded := errors.AsType[*connect.Error](err)
	switch reason := api.RefusalOf(err).GetReason(); {
	case ctx.Err() != nil:
		return ctx.Err()
	case coded && reason == api.RefusalQueueFull:
		return refuse(ruleLimit, "%s", failure.Message())
	case coded && reason == api.RefusalSupervised:
		return refuse(ruleSupervised, "%s", failure.Message())
	case err != nil:
		return refuse(ruleBusy, "this session's pool is supervised, and the gateway lost touch with whoever approves; nothing was sent, so try again").because(err)
	case answer.GetState() != api.ApprovalApproved:
		return refuse(ruleApproval, "this session's pool is supervised, and %s", answer.Account())
	}
	if why := x.link.stopped(); why != nil {
		return why
	}
	return nil
}

func (x *exchange) holdBody() (err error) {
	if x.r.ContentLength == 0 {
		return nil
	}
	tooLarge := refuse(ruleSupervised, "this session's pool is supervised, and a request that waits for approval may have a body of at most %d bytes", maxHeldBytes)
	if x.r.ContentLength > maxHeldBytes {
		return tooLarge
	}
	// A stream that waits for a reply before it ends would otherwise keep its place for ever.
	patience, stream := x.proxy.config.Limits.Body, http.NewResponseController(x.w)
	if err := stream.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	x.held, err = io.ReadAll(io.LimitReader(x.r.Body, maxHeldBytes+1))
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return refuse(ruleSupervised, "this session's pool is supervised, so a request must be whole before it is approved, and this one had not ended after %s", patience)
	case err != nil:
		return err
	case len(x.held) > maxHeldBytes:
		return tooLarge
	case !x.sent.allows(int64(len(x.held))):
		return x.sent.tooMuch
	}
	x.bodyRead.Store(true)
	return stream.SetReadDeadline(time.Time{})
}

// attachHeld gives the origin's request the body that was approved. If a connection breaks, a resendable request
// is sent again unless it has a body. So there even an empty one is attached.
func (x *exchange) attachHeld(request *http.Request) {
	if len(x.held) > 0 || resendable(request) {
		attachBody(request, io.NopCloser(x.sent.reader(bytes.NewReader(x.held))), int64(len(x.held)))
	}
}

// describe has the headers, since an origin may act on any of them. The credential is added later.
func (x *exchange) describe() *pb.ToolCall {
	path, query, _ := strings.Cut(x.allowance.Target, "?")
	call := &pb.ToolCall{
		Destination: x.id.Destination(), Tool: x.allowance.Tool, Method: x.r.Method, Host: x.authority(),
		Path: preview.Text(path), Query: preview.Text(query), Body: preview.Payload(x.held),
	}
	header := outboundHeader(x.r.Header)
	for _, name := range slices.Sorted(maps.Keys(header)) {
		for _, value := range header[name] {
			if _, sent := x.r.Header[name]; sent {
				call.Headers = append(call.Headers, preview.Text(name+": "+value))
			}
		}
	}
	return call
}
