package nodesync

import (
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// chunkBytes closes a message to a gateway, and the update goes on in the next.
const chunkBytes = 256 << 10

// SecretPurpose binds a sealed value to its tenant, session and name, so that it unseals as no other.
func SecretPurpose(secret *wire.SealedSecret) string {
	return fmt.Sprintf("secret %q of tenant %q and session %q", secret.GetName(), secret.GetTenant(), secret.GetSession())
}

// egressView remembers what one stream has told its gateway. It works outside the state's lock.
type egressView struct {
	ring *keyring.Keyring
	// told is nil until the snapshot.
	told   map[state.Owner]told
	keys   uint64
	fleet  *fleet.Compiled
	policy *wire.EgressPolicy
	// supervised is as in the news.
	supervised []string
}

type told struct {
	live, held bool
	secrets    []*wire.SealedSecret
	trips      map[string]uint32
}

// tell sends the difference that news makes. The last message is last, with the rest of that difference.
func (v *egressView) tell(news *state.EgressNews, last *wire.FollowResponse, send func(*wire.FollowResponse) error) error {
	last.Position, last.Held, last.Snapshot = news.Position, news.Held, v.told == nil
	if last.Snapshot {
		v.told = map[state.Owner]told{}
	}
	out := &chunker{update: &wire.EgressUpdate{}, send: send}
	v.tellSettings(news, last.Snapshot, out.update)
	for _, entry := range slices.Concat(news.Entries, v.missingFrom(news)) {
		if err := v.tellEntry(entry, out); err != nil {
			return err
		}
	}
	last.Egress = out.update
	return send(last)
}

func (v *egressView) tellSettings(news *state.EgressNews, snapshot bool, update *wire.EgressUpdate) {
	if snapshot {
		update.TrustDomain = news.Cluster.GetTrustDomain()
	}
	if keys := news.Cluster.GetKeysSequence(); snapshot || keys != v.keys {
		v.keys, update.X509Roots = keys, svidRoots(news.Cluster)
	}
	if snapshot || news.Fleet != v.fleet || !slices.Equal(news.Supervised, v.supervised) {
		v.fleet, v.supervised = news.Fleet, news.Supervised
		if policy := policyOf(news.Fleet, news.Supervised); snapshot || !proto.Equal(policy, v.policy) {
			v.policy, update.Policy = policy, policy
		}
	}
}

// svidRoots are the fleet's own keys, even under an upstream CA, whose other CAs must not speak for a session.
func svidRoots(cluster *wire.Cluster) (roots [][]byte) {
	for _, key := range cluster.GetX509Keys() {
		roots = append(roots, key.GetCertificate())
	}
	return roots
}

func policyOf(f *fleet.Compiled, supervised []string) *wire.EgressPolicy {
	policy := &wire.EgressPolicy{Destinations: f.Spec.GetDestinations()}
	for _, pool := range f.Spec.GetPools() {
		if len(pool.GetTools()) > 0 || pool.GetTripwires() != nil {
			policy.Pools = append(policy.Pools, &wire.EgressPool{Name: pool.GetTenant() + "/" + pool.GetName(), Tools: pool.GetTools(), Tripwires: pool.GetTripwires()})
		}
	}
	for _, pool := range policy.Pools {
		_, pool.Supervised = slices.BinarySearch(supervised, pool.GetName())
	}
	return policy
}

// missingFrom returns an empty entry for each owner that whole news leaves out.
func (v *egressView) missingFrom(news *state.EgressNews) (missing []state.EgressEntry) {
	if !news.Whole || len(v.told) == 0 {
		return nil
	}
	present := make(map[state.Owner]bool, len(news.Entries))
	for _, entry := range news.Entries {
		present[entry.Owner] = true
	}
	for owner := range v.told {
		if !present[owner] {
			missing = append(missing, state.EgressEntry{Owner: owner})
		}
	}
	return missing
}

func (v *egressView) tellEntry(entry state.EgressEntry, out *chunker) error {
	was, now := v.told[entry.Owner], told{live: entry.Spec != nil, held: entry.Held, secrets: entry.Secrets, trips: entry.Trips}
	if v.told[entry.Owner] = now; !now.live && len(now.secrets) == 0 {
		delete(v.told, entry.Owner)
	}
	switch id, spec := entry.Owner.Session, entry.Spec; {
	case now.live && (!was.live || was.held != now.held || !maps.Equal(was.trips, now.trips)):
		session := &wire.EgressSession{
			Id: id, Pool: spec.GetPool(), User: spec.GetUser(), Params: spec.GetParams(), Node: entry.Node, Held: now.held,
			Traceparent: spec.GetTraceparent(), Trips: entry.Trips, Decoy: spec.GetDecoy(),
		}
		out.update.Sessions = append(out.update.Sessions, session)
		out.added(proto.Size(session))
	case was.live && !now.live:
		out.update.RemovedSessions = append(out.update.RemovedSessions, id)
		out.added(len(id))
	}
	if err := v.tellSecrets(was.secrets, now.secrets, out); err != nil {
		return err
	}
	return out.err
}

func (v *egressView) tellSecrets(was, now []*wire.SealedSecret, out *chunker) error {
	for _, secret := range was {
		if _, kept := state.FindSecret(now, secret.GetName()); !kept {
			removed := &wire.EgressSecret{Tenant: secret.GetTenant(), Session: secret.GetSession(), Name: secret.GetName()}
			out.update.RemovedSecrets = append(out.update.RemovedSecrets, removed)
			out.added(proto.Size(removed))
		}
	}
	for _, secret := range now {
		if at, known := state.FindSecret(was, secret.GetName()); known && was[at] == secret {
			continue
		}
		value, err := v.ring.Unseal(SecretPurpose(secret), secret.GetSealedBy(), secret.GetSealed())
		if err != nil { // To skip a session's secret would give it its tenant's.
			return err
		}
		opened := &wire.EgressSecret{Tenant: secret.GetTenant(), Session: secret.GetSession(), Name: secret.GetName(), Value: value}
		out.update.Secrets = append(out.update.Secrets, opened)
		out.added(proto.Size(opened))
	}
	return nil
}

// chunker sends an update in parts as it grows. It keeps its first error, and sends nothing after it.
type chunker struct {
	update *wire.EgressUpdate
	size   int
	send   func(*wire.FollowResponse) error
	err    error
}

func (c *chunker) added(size int) {
	if c.size += size; c.size >= chunkBytes && c.err == nil {
		c.err = c.send(&wire.FollowResponse{Egress: c.update, More: true})
		c.update, c.size = &wire.EgressUpdate{}, 0
	}
}
