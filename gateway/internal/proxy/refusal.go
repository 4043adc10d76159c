package proxy

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// The rules that a refusal can name, beside those of package policy.
const (
	ruleIdentity     = "identity"      // the node showed no valid SVID
	ruleTunnel       = "tunnel"        // the node's request, or the guest's handshake, is malformed
	ruleSession      = "session"       // the session has ended, or is unknown
	ruleHeld         = "held"          // the session is paused or revoked
	ruleGrant        = "grant"         // its pool does not have this destination, or no longer in this form
	ruleLease        = "lease"         // the gateway is out of touch with the servers
	ruleDraining     = "draining"      // the gateway is shutting down
	ruleLimit        = "limit"         // the session has too much open
	ruleBusy         = "busy"          // its node, or the gateway, has too much open
	ruleCredential   = "credential"    // the credential is missing or unusable
	ruleOrigin       = "origin"        // the origin cannot be reached or trusted, or broke the protocol
	ruleRedirect     = "redirect"      // the origin redirected to a place that was not granted
	ruleEncoding     = "encoding"      // the reply could hide the credential
	ruleResponseSize = "response-size" // the reply is too large
)

// The headers of a refusal.
const (
	headerRule    = "Bulkhead-Rule"
	headerMessage = "Bulkhead-Message"

	maxMessageBytes = 2 << 10
)

// A refusal's message is for the agent. Its cause is only for the operator.
type refusal struct{ rule, message, cause string }

func refuse(rule, format string, args ...any) *refusal {
	return &refusal{rule: rule, message: fmt.Sprintf(format, args...)}
}

func denied(denial *policy.Denial) *refusal {
	if denial == nil {
		return nil
	}
	return &refusal{rule: denial.Rule, message: denial.Message}
}

func (r *refusal) because(err error) *refusal {
	r.cause = err.Error()
	return r
}

func (r *refusal) Error() string { return "Bulkhead refused this by rule " + r.rule + ": " + r.message }

func (r *refusal) codes() (int, codes.Code) {
	switch r.rule {
	case ruleLease, ruleDraining, ruleBusy:
		return http.StatusServiceUnavailable, codes.Unavailable
	case ruleLimit:
		return http.StatusTooManyRequests, codes.ResourceExhausted
	case policy.RuleSize:
		return http.StatusRequestEntityTooLarge, codes.ResourceExhausted
	case ruleOrigin:
		return http.StatusBadGateway, codes.Unavailable
	case ruleCredential:
		return http.StatusBadGateway, codes.FailedPrecondition
	default:
		return http.StatusForbidden, codes.PermissionDenied
	}
}

// tryAnother reports whether another gateway might not refuse.
func (r *refusal) tryAnother() bool {
	status, _ := r.codes()
	return status == http.StatusServiceUnavailable
}

// answer is the whole reply to a request. It is plain text, which git and curl show as it is.
func (r *refusal) answer(w http.ResponseWriter, request *http.Request) (status int) {
	header := w.Header()
	header.Set(headerRule, r.rule)
	header.Set(headerMessage, printable(r.message))
	if isGRPC(request.Header) {
		header.Set("Content-Type", request.Header.Get("Content-Type"))
		r.setGRPCStatus(header, "")
		w.WriteHeader(http.StatusOK)
		return http.StatusOK
	}
	status, _ = r.codes()
	header.Set("Cache-Control", "no-store")
	http.Error(w, r.Error(), status)
	return status
}

func (r *refusal) setGRPCStatus(header http.Header, prefix string) {
	_, code := r.codes()
	header.Set(prefix+"Grpc-Status", strconv.Itoa(int(code)))
	header.Set(prefix+"Grpc-Message", printable(r.Error()))
}

func isGRPC(header http.Header) bool {
	return strings.HasPrefix(header.Get("Content-Type"), "application/grpc")
}

// printable fits text in a header, with the percent-encoding that gRPC asks for.
func printable(text string) string {
	var out []byte
	for _, b := range []byte(clip(text, maxMessageBytes)) {
		if b < ' ' || b > '~' || b == '%' {
			out = fmt.Appendf(out, "%%%02X", b)
		} else {
			out = append(out, b)
		}
	}
	return string(out)
}

func clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "..."
}
