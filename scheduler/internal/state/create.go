package state

import (
	"bytes"
	"maps"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// createKey remembers an idempotency key until the last of its sessions is pruned.
type createKey struct {
	record *wire.CreateKey
	kept   int
}

// backlog is one tenant's part of the queue.
type backlog struct{ sessions, bytes int }

func (b backlog) plus(spec *pb.SessionSpec, count int) backlog {
	return backlog{b.sessions + count, b.bytes + count*proto.Size(spec)}
}

func (s *State) createSessions(command *wire.CreateSessions) ([]string, error) {
	if key := s.createKeys[command.GetKey()]; key != nil {
		if !bytes.Equal(key.record.GetDigest(), command.GetDigest()) {
			return nil, transport.Refuse(connect.CodeAlreadyExists, &pb.Refusal{Reason: api.RefusalKeyReused},
				"the idempotency key was already used for a different request; use a new key")
		}
		return key.record.GetSessions(), nil
	}
	ids, specs := command.GetIds(), command.GetSpecs()
	if err := s.checkIDs(ids, len(specs)); err != nil {
		return nil, err
	}
	if err := s.admit(specs); err != nil {
		return nil, err
	}
	if err := s.checkFirstSecrets(command); err != nil {
		return nil, err
	}

	if command.GetKey() != "" {
		s.addCreateKey(&wire.CreateKey{Key: command.GetKey(), Digest: command.GetDigest(), Sessions: ids})
	}
	s.changes.sessions = slices.Grow(s.changes.sessions, len(specs))
	for i, spec := range specs {
		session := &Session{ID: ids[i], Sequence: s.nextSequence(), Spec: spec, created: s.now, phase: wire.Phase_PHASE_PENDING, timeout: firstTimeout(spec)}
		s.addSession(session)
		s.touchSession(session)
		s.beginDrill(session)
		s.witnessCreation(session)
	}
	for _, secret := range command.GetSecrets() {
		s.storeSecret(secret)
	}
	return ids, nil
}

func (s *State) addCreateKey(record *wire.CreateKey) {
	key := &createKey{record: record}
	s.createKeys[record.GetKey()] = key
	for _, id := range record.GetSessions() {
		s.keysBySession[id] = key
	}
}

func (s *State) dropCreateKey(key *createKey) {
	delete(s.createKeys, key.record.GetKey())
	for _, id := range key.record.GetSessions() {
		delete(s.keysBySession, id)
	}
}

// checkIDs also refuses a pruned session's id while a key lists it: a repeat would return a stranger.
func (s *State) checkIDs(ids []string, want int) error {
	fresh := make(map[string]bool, len(ids))
	for _, id := range ids {
		if id != "" && s.sessions[id] == nil && s.keysBySession[id] == nil && s.warm[id] == nil {
			fresh[id] = true
		}
	}
	if want == 0 || len(ids) != want || len(fresh) != want {
		return transport.Errorf(connect.CodeAborted, "the batch does not have one new id for each session; try again")
	}
	return nil
}

// admit decides whether all of these may join the queue.
func (s *State) admit(specs []*pb.SessionSpec) error {
	// admitOne may look at every node, and a stop waits behind it, so each kind is judged once.
	type kind struct {
		pool, node string
		drill      bool
	}
	backlogs, admitted := map[string]backlog{}, map[kind]bool{}
	for _, spec := range specs {
		if k := (kind{spec.GetPool(), spec.GetNode(), spec.GetDrill()}); !admitted[k] {
			if err := s.admitOne(spec); err != nil {
				return err
			}
			admitted[k] = true
		}
		if err := s.checkFirstTimeout(spec); err != nil {
			return err
		}
		tenant := fleet.TenantOf(spec.GetPool())
		if _, ok := backlogs[tenant]; !ok {
			backlogs[tenant] = s.backlogs[tenant]
		}
		backlogs[tenant] = backlogs[tenant].plus(spec, 1)
	}

	limits, full := s.cluster.GetLimits(), &pb.Refusal{Reason: api.RefusalQueueFull}
	for _, tenant := range slices.Sorted(maps.Keys(backlogs)) {
		if b := backlogs[tenant]; b.sessions > int(limits.GetPendingPerTenant()) || uint64(b.bytes) > limits.GetPendingBytesPerTenant() {
			return transport.Refuse(connect.CodeResourceExhausted, full,
				"tenant %s may have %d sessions or %d MiB of requests waiting, and this would be more; wait, or stop some",
				tenant, limits.GetPendingPerTenant(), limits.GetPendingBytesPerTenant()>>20)
		}
	}
	if s.pending.len()+len(specs) > int(limits.GetPending()) {
		return transport.Refuse(connect.CodeResourceExhausted, full, "the fleet's queue is full; wait, or add nodes")
	}
	return nil
}

func (s *State) admitOne(spec *pb.SessionSpec) error {
	pool, err := s.pool(spec.GetPool())
	if err != nil {
		return err
	}
	if spec.GetNode() != "" {
		if _, err := s.Node(spec.GetNode()); err != nil {
			return err
		}
	}
	if holds := s.holdsOn(fleet.ScopesOver("", pool.Name, spec.GetNode())); len(holds) > 0 {
		return refuseHeld("create a session in pool "+pool.Name, holds)
	}
	if err := s.checkDrilled(pool, spec); err != nil {
		return err
	}
	if err := s.checkExceptions(pool); err != nil {
		return err
	}
	if drain := s.drains[spec.GetNode()]; drain != nil {
		return refuseDraining(drain)
	}
	if rule, ok := s.fleet.Tenants[pool.Tenant].Quota.Admits(pool.Request("", spec)); !ok {
		return refuse(api.RefusalOverQuota, "one session of pool %s is more than tenant %s's whole quota allows (%s); raise the quota, or shrink the pool", pool.Name, pool.Tenant, rule)
	}
	return nil
}
