package proxy

import (
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/internal/trip"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// state is the fleet as the servers last described it.
type state struct {
	trustDomain spiffeid.TrustDomain
	bundle      *spiffebundle.Bundle
	// destinations are by tenant and name.
	destinations map[[2]string]*destination
	// tools are by pool, and then by destination.
	tools     map[string]map[string][]string
	tripwires map[string]*pb.Tripwires // by pool
	sessions  map[string]*session
	secrets   map[owner]map[string]secret
	held      map[fleet.Scope]bool
	// supervised is by pool.
	supervised map[string]bool

	// changed is closed, and replaced, by each update.
	changed chan struct{}
	// nextExpiry is when a destination next expires, if one does.
	nextExpiry time.Time
	// lapsed says that the links were cut when the lease ended.
	lapsed bool
}

// An owner of secrets is a tenant, or one session of it.
type owner struct{ tenant, session string }

// A secret's previous value is kept to be removed from replies: the origin may still know it.
type secret struct{ value, previous string }

type session struct {
	spec   *wire.EgressSession
	tenant string
	// These are by destination. Tokens outlive links, which a pause ends.
	links  map[string]*link
	tokens map[string]*tokens
	// watch is nil until the session first calls.
	watch  *trip.Watch
	decoys map[string]decoy
}

type destination struct {
	*policy.Destination
	// roots is nil for the system's.
	roots *x509.CertPool
	// Only a decoy has these: what its host resolves to, and what is to be taken for metadata addresses.
	address  netip.Addr
	metadata []netip.Prefix
}

func newState() state {
	return state{sessions: map[string]*session{}, secrets: map[owner]map[string]secret{}, changed: make(chan struct{})}
}

// Apply takes a snapshot or a change, which must not be modified afterwards, with every scope that
// is held. It returns only once no further byte will be forwarded for whatever that holds, ends or
// no longer grants. It waits on no peer.
func (p *Proxy) Apply(update *wire.EgressUpdate, held []*pb.Scope, snapshot bool) {
	if err := p.apply(update, held, snapshot); err != nil {
		p.config.Log.Error().Err(err).Msg("cannot use part of the fleet's state; whatever needs that part is refused")
	}
}

func (p *Proxy) apply(update *wire.EgressUpdate, held []*pb.Scope, snapshot bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := &p.state

	err := s.setRoots(update, snapshot)
	wide := s.setHeld(held)
	if snapshot || update.GetPolicy() != nil {
		err, wide = errors.Join(err, s.setPolicy(update.GetPolicy())), true
	}
	s.setSessions(update, snapshot)
	s.setSecrets(update, snapshot)

	if wide {
		p.reviewAll()
	} else {
		for _, spec := range update.GetSessions() {
			p.review(s.sessions[spec.GetId()])
		}
	}
	close(s.changed)
	s.changed = make(chan struct{})
	return err
}

func (s *state) setRoots(update *wire.EgressUpdate, snapshot bool) (err error) {
	if snapshot {
		s.bundle = nil
		if s.trustDomain, err = spiffeid.TrustDomainFromString(update.GetTrustDomain()); err != nil {
			return err
		}
	}
	if len(update.GetX509Roots()) == 0 {
		return nil
	}
	s.bundle = spiffebundle.New(s.trustDomain)
	for _, der := range update.GetX509Roots() {
		root, parseErr := x509.ParseCertificate(der)
		if parseErr != nil {
			err = errors.Join(err, fmt.Errorf("a root of SVIDs: %w", parseErr))
			continue
		}
		s.bundle.AddX509Authority(root)
	}
	return err
}

func (s *state) setHeld(scopes []*pb.Scope) (changed bool) {
	held := make(map[fleet.Scope]bool, len(scopes))
	for _, one := range scopes {
		switch one.GetKind() {
		case api.ScopeSession, api.ScopePool, api.ScopeTenant, api.ScopeNode:
			held[fleet.ScopeOf(one)] = true
		default: // A kind that this release does not know could cover anything.
			held[fleet.Scope{Kind: api.ScopeFleet}] = true
		}
	}
	changed = !maps.Equal(held, s.held)
	s.held = held
	return changed
}

func (s *state) holds(session *session) bool {
	spec := session.spec
	scopes := fleet.ScopesOver(spec.GetId(), spec.GetPool(), spec.GetNode())
	return spec.GetHeld() || session.tripped() || slices.ContainsFunc(scopes[:], func(scope fleet.Scope) bool { return s.held[scope] })
}

func (s *state) setPolicy(next *wire.EgressPolicy) (problems error) {
	before := s.destinations
	s.destinations = map[[2]string]*destination{}
	for _, spec := range next.GetDestinations() {
		key := [2]string{spec.GetTenant(), spec.GetName()}
		if known := before[key]; known != nil && proto.Equal(known.Spec(), spec) {
			s.destinations[key] = known
		} else if compiled, err := compile(spec); err != nil {
			problems = errors.Join(problems, err)
		} else {
			s.destinations[key] = compiled
		}
	}
	s.tools, s.tripwires = map[string]map[string][]string{}, map[string]*pb.Tripwires{}
	s.supervised = map[string]bool{}
	for _, pool := range next.GetPools() {
		s.supervised[pool.GetName()] = pool.GetSupervised()
		tools := map[string][]string{}
		for _, granted := range pool.GetTools() {
			destination, tool, _ := strings.Cut(granted, "/")
			tools[destination] = append(tools[destination], tool)
		}
		s.tools[pool.GetName()], s.tripwires[pool.GetName()] = tools, pool.GetTripwires()
	}
	return problems
}

func compile(spec *pb.Destination) (*destination, error) {
	rules, err := policy.Compile(spec)
	if err != nil {
		return nil, err
	}
	d := &destination{Destination: rules}
	if spec.GetCa() != "" {
		if d.roots = x509.NewCertPool(); !d.roots.AppendCertsFromPEM([]byte(spec.GetCa())) {
			return nil, fmt.Errorf("the ca of destination %s/%s holds no certificate", spec.GetTenant(), spec.GetName())
		}
	}
	return d, nil
}

func (s *state) setSessions(update *wire.EgressUpdate, snapshot bool) {
	listed := make(map[string]bool, len(update.GetSessions()))
	for _, spec := range update.GetSessions() {
		listed[spec.GetId()] = true
		if known := s.sessions[spec.GetId()]; known != nil && known.spec.GetPool() == spec.GetPool() {
			known.spec = spec
			continue
		}
		s.end(spec.GetId())
		s.sessions[spec.GetId()] = &session{spec: spec, tenant: fleet.TenantOf(spec.GetPool()), decoys: decoysOf(spec)}
	}
	for _, id := range update.GetRemovedSessions() {
		s.end(id)
	}
	if snapshot {
		for id := range s.sessions {
			if !listed[id] {
				s.end(id)
			}
		}
	}
}

func (s *state) end(id string) {
	session := s.sessions[id]
	if session == nil {
		return
	}
	for _, l := range session.links {
		l.cut(refuse(ruleSession, "this session has ended"))
	}
	delete(s.sessions, id)
	delete(s.secrets, owner{session.tenant, id})
}

func (s *state) setSecrets(update *wire.EgressUpdate, snapshot bool) {
	before := s.secrets
	if snapshot {
		s.secrets = map[owner]map[string]secret{}
	}
	for _, put := range update.GetSecrets() {
		whose := owner{put.GetTenant(), put.GetSession()}
		if whose.session != "" && s.sessions[whose.session] == nil {
			continue
		}
		next := before[whose][put.GetName()]
		if value := string(put.GetValue()); value != next.value {
			next = secret{value: value, previous: next.value}
		}
		if s.secrets[whose] == nil {
			s.secrets[whose] = map[string]secret{}
		}
		s.secrets[whose][put.GetName()] = next
	}
	for _, gone := range update.GetRemovedSecrets() {
		delete(s.secrets[owner{gone.GetTenant(), gone.GetSession()}], gone.GetName())
	}
}
