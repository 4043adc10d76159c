package signing

import (
	"context"
	"crypto/x509"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	checkPeriod = 250 * time.Millisecond
	// retryPeriod spares an upstream CA that is down.
	retryPeriod = 30 * time.Second
	// retiredFor covers an SVID that was being signed as its key was retired, and clocks that differ.
	retiredFor = issuer.Lifetime + time.Minute
	maxPairs   = 16
)

// Rotator replaces the keys, for one term of leadership. It times each wait on its own monotonic
// clock, from when it first saw the key at that stage. A failover or a step of the wall clock can
// therefore delay a rotation or begin one early, but never cut a wait short.
type Rotator struct {
	keys *Keys
	raft state.Proposer
	log  zerolog.Logger

	mu    sync.Mutex
	since map[stage]time.Time
}

type stage struct {
	id   string
	next bool
}

// NewRotator does nothing until Run or Rotate.
func NewRotator(keys *Keys, raft state.Proposer, log zerolog.Logger) *Rotator {
	return &Rotator{keys: keys, raft: raft, log: log}
}

// Run rotates on schedule, until ctx ends.
func (r *Rotator) Run(ctx context.Context) {
	for {
		pause := checkPeriod
		if err := r.advance(ctx); err != nil && ctx.Err() == nil {
			r.log.Error().Err(err).Msg("cannot rotate the signing keys; the present ones go on signing")
			pause = retryPeriod
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

func isNext(p pair) bool { return p.x509.GetNext() }

// observe returns the keys, and how long each that does not sign has been at its stage.
func (r *Rotator) observe() (*Set, func(pair) time.Duration, error) {
	set, err := r.keys.Current()
	if err != nil {
		return nil, nil, err
	}
	since := map[stage]time.Time{}
	for _, p := range set.pairs[1:] {
		at := stage{p.x509.GetId(), isNext(p)}
		if since[at] = r.since[at]; since[at].IsZero() {
			since[at] = time.Now()
		}
	}
	r.since = since
	return set, func(p pair) time.Duration { return time.Since(since[stage{p.x509.GetId(), isNext(p)}]) }, nil
}

// advance takes whichever step is due.
func (r *Rotator) advance(ctx context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	set, waited, err := r.observe()
	if err != nil {
		return err
	}
	signer, others := set.pairs[0], slices.Clone(set.pairs[1:])
	if at := slices.IndexFunc(others, func(p pair) bool { return !isNext(p) && waited(p) >= retiredFor }); at >= 0 {
		return r.commit(ctx, set, "withdrew an old signing key", slices.Insert(slices.Delete(others, at, at+1), 0, signer))
	}
	switch at := slices.IndexFunc(others, isNext); {
	case at < 0 && r.isDue(signer) && len(set.pairs) < maxPairs:
		_, err := r.publish(ctx, set)
		return err
	// A few failed handshakes are better than a signer that has expired.
	case at >= 0 && (waited(others[at]) >= r.keys.config.publishAhead() || time.Until(expiry(signer)) < issuer.Lifetime):
		heir := pair{proto.CloneOf(others[at].x509), others[at].jwt}
		heir.x509.Next, others[at] = false, signer
		return r.commit(ctx, set, "a new key signs", slices.Insert(others, 0, heir))
	}
	return nil
}

func expiry(p pair) time.Time {
	certificate, err := x509.ParseCertificate(p.x509.GetCertificate())
	if err != nil {
		return time.Time{} // Current has parsed it already.
	}
	return certificate.NotAfter
}

func (r *Rotator) isDue(signer pair) bool {
	created := time.Unix(0, signer.x509.GetCreatedUnixNano())
	life := min(r.keys.config.RotateEvery, expiry(signer).Sub(created)/2)
	return time.Since(created) >= life || r.keys.config.hasUpstream() && len(signer.x509.GetRoots()) == 0
}

func (r *Rotator) publish(ctx context.Context, set *Set) (pair, error) {
	x509Key, jwtKey, err := r.keys.Generate(ctx)
	if err != nil {
		return pair{}, transport.Errorf(connect.CodeFailedPrecondition, "%w", err)
	}
	x509Key.Next = true
	next := pair{x509Key, jwtKey}
	return next, r.commit(ctx, set, "published a new signing key", append(slices.Clip(set.pairs), next))
}

func (r *Rotator) commit(ctx context.Context, base *Set, what string, pairs []pair) error {
	command := &wire.SetSigningKeys{BaseSequence: base.sequence}
	for _, p := range pairs {
		command.X509Keys, command.JwtKeys = append(command.X509Keys, p.x509), append(command.JwtKeys, p.jwt)
	}
	_, err := r.raft.Propose(ctx, &wire.Command{Kind: &wire.Command_SetSigningKeys{SetSigningKeys: command}})
	if err == nil {
		r.log.Info().Str("signer", pairs[0].jwt.GetId()).Int("published", len(pairs)).Msg(what)
	}
	return err
}

// Rotate publishes new keys now, unless some are waiting already. If the old ones are compromised,
// it replaces them all at once.
func (r *Rotator) Rotate(ctx context.Context, compromised bool) (keyID string, signsIn time.Duration, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	set, waited, err := r.observe()
	if err != nil {
		return "", 0, err
	}
	switch at := slices.IndexFunc(set.pairs, isNext); {
	case compromised:
		x509Key, jwtKey, err := r.keys.Generate(ctx)
		if err != nil {
			return "", 0, transport.Errorf(connect.CodeFailedPrecondition, "%w", err)
		}
		return jwtKey.GetId(), 0, r.commit(ctx, set, "replaced every signing key", []pair{{x509Key, jwtKey}})
	case at >= 0:
		return set.pairs[at].jwt.GetId(), max(r.keys.config.publishAhead()-waited(set.pairs[at]), 0), nil
	case len(set.pairs) >= maxPairs:
		return "", 0, transport.Errorf(connect.CodeResourceExhausted, "%d keys are published, which is the limit; an old one goes within %s", maxPairs, retiredFor)
	}
	next, err := r.publish(ctx, set)
	return next.jwt.GetId(), r.keys.config.publishAhead(), err
}
