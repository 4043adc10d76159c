package authz

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"net/http"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// recheckEvery bounds how late an open call learns that the wall clock has stepped past its expiry.
	recheckEvery = time.Minute
	// dismissalGrace is how long a dismissed call has to end by itself, and then to say why.
	dismissalGrace = time.Second
)

// NewToken returns a secret, and the hash that the servers keep in its place.
func NewToken(prefix string) (token string, hash []byte) {
	token = prefix + strings.ToLower(rand.Text())
	return token, Hash(token)
}

// Hash needs no salt or stretching, since a token is 128 random bits.
func Hash(token string) []byte {
	sum := sha256.Sum256([]byte(token))
	return sum[:]
}

func identifyToken(s *state.State, hash []byte) (Caller, error) {
	token := s.Token(hash)
	if token == nil {
		return Caller{Role: Anonymous}, transport.Errorf(connect.CodeUnauthenticated, "the token was revoked, or is not one of this fleet's; check BULKHEAD_TOKEN")
	}
	caller := Caller{
		Role: Role(token.GetRole()), Name: token.GetName(), Tenant: token.GetTenant(), Pools: token.GetPools(),
		tokenHash: hash, suspended: token.GetSuspended(),
	}
	if expires := token.GetExpiresUnixNano(); expires != 0 {
		caller.Expires = time.Unix(0, expires)
	}
	if state.TokenState(token, time.Now()) == api.TokenExpired {
		return caller, transport.Errorf(connect.CodeUnauthenticated, "token %s expired at %s; ask for a new one", caller.Name, caller.Expires.UTC().Format(time.RFC3339))
	}
	return caller, nil
}

// escortAfter spares brief calls a goroutine. Each is judged twice anyway, before and after its request is read.
const escortAfter = 20 * time.Millisecond

// dismissal is the cause of a context that ended because its token no longer allows the call.
type dismissal struct{ error }

// escort returns a context that ends when the caller's token stops allowing the request.
// The handler must not return before it has called done.
func escort(store *state.Store, caller Caller, w http.ResponseWriter, r *http.Request) (ctx context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(r.Context())
	returned, watched := make(chan struct{}), make(chan struct{})
	watch := time.AfterFunc(escortAfter, func() {
		defer close(watched)
		err := awaitLapse(store, caller, r.URL.Path, returned)
		if err == nil {
			return
		}
		cancel(dismissal{err})
		select {
		case <-returned:
		case <-time.After(dismissalGrace):
			// No context interrupts a handler that waits for its client to send, or to read.
			stream := http.NewResponseController(w)
			_ = stream.SetReadDeadline(time.Now()) // These fail only if the stream is gone already.
			_ = stream.SetWriteDeadline(time.Now().Add(dismissalGrace))
		}
	})
	return ctx, func() {
		if close(returned); !watch.Stop() {
			<-watched
		}
		cancel(nil)
	}
}

// awaitLapse returns why the caller may no longer make a call, or nil once the call has returned.
func awaitLapse(store *state.Store, caller Caller, procedure string, returned <-chan struct{}) error {
	for {
		changed := store.TokensChanged()
		present, err := state.Query(store, func(s *state.State) (Caller, error) { return identifyToken(s, caller.tokenHash) })
		if err == nil {
			err = permit(present, procedure)
		}
		if err != nil {
			return err
		}
		if !slices.Equal(present.Pools, caller.Pools) {
			return transport.Errorf(connect.CodeUnavailable, "a pool of token %s was deleted; call again", caller.Name)
		}
		wait := recheckEvery
		if !caller.Expires.IsZero() {
			wait = min(wait, time.Until(caller.Expires))
		}
		select {
		case <-changed:
		case <-time.After(wait):
		case <-returned:
			return nil
		}
	}
}
