package state

import (
	"errors"
	"maps"
	"slices"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// ErrStaleFleet refuses a fleet that was derived from one that has since been replaced.
var ErrStaleFleet = errors.New("the fleet changed meanwhile")

// Fleet returns the fleet in force, which is never modified, and its revision.
func (s *State) Fleet() (*fleet.Compiled, uint64) { return s.fleet, s.fleetRevision }

func (s *State) setFleet(command *wire.SetFleet) error {
	if command.GetBaseRevision() != s.fleetRevision {
		return ErrStaleFleet
	}
	next, err := fleet.Compile(command.GetFleet())
	if err != nil {
		return connect.NewError(connect.CodeInvalidArgument, err)
	}
	if err := s.CheckFleet(next); err != nil {
		return err
	}
	was, granted := s.fleet, s.grants
	s.installFleet(next)
	s.announceOnDisconnect(was)
	s.announceGrants(was, granted)
	s.dropOrphanedSecrets(was)
	s.artifacts.keepOnly(next.Tenants)
	s.dropStaleDrills(was)
	s.dropPoolTrips()
	s.retireOutdated(was)
	s.trimTokens()
	s.fleetRevision++
	return nil
}

func (s *State) installFleet(next *fleet.Compiled) {
	for name := range s.fleet.Tenants {
		s.placer.DeleteQuota(name)
	}
	for name, tenant := range next.Tenants {
		s.placer.SetQuota(name, tenant.Quota)
	}
	s.fleet, s.grants, s.warmPools = next, grantsOf(next), warmPoolsOf(next)
}

// CheckFleet refuses a fleet that would pull the ground from under a session or a node.
func (s *State) CheckFleet(next *fleet.Compiled) error {
	for _, name := range slices.Sorted(maps.Keys(s.livePerPool)) {
		pool := next.Pools[name]
		if pool == nil {
			return refuse(api.RefusalInUse, "cannot delete pool %s: %d of its sessions have not ended, or are lost on a node that has not been removed; stop them, or run `bulkhead pool revoke %[1]s`", name, s.livePerPool[name])
		}
		if was := s.fleet.Pools[name].Sensitivity; pool.Sensitivity != was {
			if placed := s.reach(fleet.Scope{Kind: api.ScopePool, Name: name}); len(placed) > 0 {
				return refuse(api.RefusalInUse, "cannot make pool %s %s: it has sessions on %s nodes; stop them first", name, pool.Sensitivity, was)
			}
		}
	}
	// Whoever took the name next would inherit these nodes.
	for _, node := range s.Nodes() {
		if owner := s.ownerOf(node); s.fleet.Tenants[owner] != nil && next.Tenants[owner] == nil {
			return refuse(api.RefusalInUse, "cannot delete tenant %s: node %s is its own; run `bulkhead node remove %[2]s` first", owner, node.Name)
		}
	}
	return nil
}

func (s *State) pool(name string) (*fleet.Pool, error) {
	if _, _, err := fleet.SplitPool(name); err != nil {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "%w", err)
	}
	if pool := s.fleet.Pools[name]; pool != nil {
		return pool, nil
	}
	return nil, notFound("pool", name, "`bulkhead pool list` shows the pools, and `bulkhead apply` adds one")
}
