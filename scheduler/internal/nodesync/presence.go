package nodesync

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// isolations runs from weakest to strongest.
var isolations = []string{api.IsolationProcess, api.IsolationEmulated, api.IsolationKVM}

// Presence knows which nodes hold a lease and, under state.GatewayKey, which gateways. It is kept
// out of the log, and relearnt by each leader.
type Presence struct {
	lease        time.Duration
	minIsolation string
	improved     chan struct{}
	// MinIsolationExpires, unless it is zero, is when the minimum becomes KVM. It must be set before any use.
	MinIsolationExpires time.Time
	// term tells this leadership from any other.
	term  uint64
	began time.Time

	mu    sync.RWMutex
	heard map[string]heartbeat
	local map[string][]*pb.Hold
}

type heartbeat struct {
	at        time.Time
	problem   string
	claimedBy string
	pulls     []*wire.ImagePull
	// For a gateway: its open tunnels, and how many times it has renewed since it was drained.
	tunnels    uint32
	drainedFor int
}

// NewPresence counts as unfit any node whose isolation is weaker than minIsolation.
func NewPresence(lease time.Duration, minIsolation string) (*Presence, error) {
	if !slices.Contains(isolations, minIsolation) {
		return nil, fmt.Errorf("cannot demand isolation %q: use kvm, emulated or process", minIsolation)
	}
	return &Presence{
		lease: lease, minIsolation: minIsolation, improved: make(chan struct{}, 1), term: rand.Uint64(), began: time.Now(),
		heard: map[string]heartbeat{}, local: map[string][]*pb.Hold{},
	}, nil
}

// Improved signals that some node may have become ready.
func (p *Presence) Improved() <-chan struct{} { return p.improved }

func (p *Presence) renewed(node string, request *wire.RenewRequest) {
	problem := transport.Clip(request.GetProblem(), maxTextBytes)
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := p.heard[node]; time.Since(last.at) >= p.lease || last.problem != problem {
		select {
		case p.improved <- struct{}{}:
		default:
		}
	}
	p.keepLocalHolds(node, request.GetLocalHolds())
	p.heard[node] = heartbeat{at: time.Now(), problem: problem, claimedBy: transport.Clip(request.GetClaimedBy(), maxWordBytes), pulls: boundPulls(request.GetPulls())}
}

// ClaimOf returns the tenant that a node says it has run, and whether it has been heard at all.
func (p *Presence) ClaimOf(node string) (tenant string, heard bool) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	last, heard := p.heard[node]
	return last.claimedBy, heard
}

// InTouch reports whether a node has renewed its lease within the length of one.
func (p *Presence) InTouch(node string) bool {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return time.Since(p.heard[node].at) < p.lease
}

// Silence returns how long this leader has not heard from a node. It says nothing of earlier terms.
func (p *Presence) Silence(node string) time.Duration {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return min(time.Since(p.heard[node].at), time.Since(p.began))
}

// Away reports whether a node has been silent for a whole lease. Unlike the opposite of InTouch,
// that is not so of every node just after a failover.
func (p *Presence) Away(node string) bool { return p.Silence(node) >= p.lease }

// Forget drops a removed node.
func (p *Presence) Forget(node string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.heard, node)
	delete(p.local, node)
}

// StateOf returns the word for a node's state and, if something is wrong that the word does not say, what.
func (p *Presence) StateOf(s *state.State, node *state.Node) (word, problem string) {
	p.mu.RLock()
	last := p.heard[node.Name]
	p.mu.RUnlock()
	silent := node.Offer == nil || time.Since(last.at) >= p.lease
	switch {
	case node.Revoked:
		return api.NodeRevoked, ""
	case s.NodeHeld(node):
		return api.NodePaused, ""
	case s.Suspended(node):
		return api.NodeSuspended, suspension(silent, last.claimedBy)
	case s.DrainOf(node) != nil && silent:
		return s.DrainState(node), "it is not in touch with the servers"
	case s.DrainOf(node) != nil:
		return s.DrainState(node), ""
	case silent:
		return api.NodeUnreachable, ""
	case node.Problem != "" || last.problem != "":
		return api.NodeUnfit, cmp.Or(node.Problem, last.problem)
	case slices.Index(isolations, node.Offer.GetIsolation()) < slices.Index(isolations, p.minIsolation):
		return api.NodeUnfit, fmt.Sprintf("its isolation is %s and the fleet demands %s; give it a working KVM, or lower the server's --min-isolation", node.Offer.GetIsolation(), p.minIsolation)
	case node.Offer.GetIsolation() != api.IsolationKVM && !p.MinIsolationExpires.IsZero() && !time.Now().Before(p.MinIsolationExpires):
		return api.NodeUnfit, fmt.Sprintf("its isolation is %s, which the fleet allowed only until %s; give it a working KVM, or give the servers a later --min-isolation-expires",
			node.Offer.GetIsolation(), p.MinIsolationExpires.UTC().Format(time.RFC3339))
	}
	return api.NodeReady, ""
}
