package nomad

import (
	"context"
	"crypto/rsa"
	"time"

	"github.com/go-jose/go-jose/v4"
)

const (
	// maxKeyAge is how long a key that Nomad has removed is still trusted.
	maxKeyAge = time.Minute
	// minFetchGap keeps made-up key ids from becoming a flood of calls.
	minFetchGap = 250 * time.Millisecond
)

// keySet is a copy of the keys that Nomad signs workload identities with.
type keySet struct {
	fetch func(context.Context) (jose.JSONWebKeySet, error)

	// turn is a lock that a caller can give up on. It guards the rest.
	turn chan struct{}
	set  jose.JSONWebKeySet
	// asOf is when the fetch of set began, and tried when the latest one did.
	asOf, tried time.Time
}

func newKeySet(fetch func(context.Context) (jose.JSONWebKeySet, error)) *keySet {
	return &keySet{fetch: fetch, turn: make(chan struct{}, 1)}
}

func (c *Client) fetchKeys(ctx context.Context) (set jose.JSONWebKeySet, err error) {
	options, err := c.query(ctx, "")
	if err == nil {
		_, err = c.api.Raw().Query("/.well-known/jwks.json", &set, options)
	}
	return set, err
}

// find returns nil only if Nomad did not have the key after it was asked for, so that a token which
// follows a rotation is never refused. All who wait meanwhile share one fetch.
func (k *keySet) find(ctx context.Context, id string) (*rsa.PublicKey, error) {
	asked := time.Now()
	select {
	case k.turn <- struct{}{}:
		defer func() { <-k.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if key := k.lookUp(id); k.asOf.After(asked) || key != nil && time.Since(k.asOf) < maxKeyAge {
		return key, nil
	}
	select {
	case <-time.After(minFetchGap - time.Since(k.tried)):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	k.tried = time.Now()
	set, err := k.fetch(ctx)
	if err != nil {
		return nil, err
	}
	k.set, k.asOf = set, k.tried
	return k.lookUp(id), nil
}

func (k *keySet) lookUp(id string) *rsa.PublicKey {
	for _, candidate := range k.set.Key(id) {
		if key, ok := candidate.Key.(*rsa.PublicKey); ok {
			return key
		}
	}
	return nil
}
