package rpc

import (
	"cmp"
	"iter"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type filter struct {
	*pb.SessionFilter
	caller authz.Caller
	ids    map[string]bool
	states []string
}

// newFilter refuses what could only ever match nothing: an empty list would pass for an answer.
func newFilter(caller authz.Caller, f *pb.SessionFilter) (filter, error) {
	if len(f.GetIds()) > maxBatchSessions || len(f.GetLabels()) > maxPairs || len(f.GetStates()) > len(fleet.SessionStates) {
		return filter{}, invalid("a filter names at most %d ids, %d labels, and each state once", maxBatchSessions, maxPairs)
	}
	if f.GetPool() != "" {
		if _, _, err := fleet.SplitPool(f.GetPool()); err != nil {
			return filter{}, invalid("%w", err)
		}
		if !caller.OwnsPool(f.GetPool()) {
			return filter{}, caller.Outside("pool " + f.GetPool())
		}
	}
	if !unsetOr(caller.Tenant, cmp.Or(f.GetTenant(), caller.Tenant)) {
		return filter{}, caller.Outside("tenant " + f.GetTenant())
	}
	compiled := filter{SessionFilter: f, caller: caller, ids: map[string]bool{}}
	for _, id := range f.GetIds() {
		compiled.ids[id] = true
	}
	for _, word := range f.GetStates() {
		if !slices.Contains(fleet.SessionStates, strings.ToLower(word)) {
			return filter{}, invalid("%.64q is no state; use one of %s", word, strings.Join(fleet.SessionStates, ", "))
		}
		compiled.states = append(compiled.states, strings.ToLower(word))
	}
	return compiled, nil
}

// candidates yields, oldest first, the sessions after a sequence number that might match.
func (f filter) candidates(s *state.State, after uint64) iter.Seq[*state.Session] {
	if len(f.ids) == 0 && slices.Equal(f.states, []string{api.SessionPending}) {
		return s.PendingAfter(after)
	}
	if len(f.ids) == 0 {
		return s.Sessions(after)
	}
	var named []*state.Session
	for id := range f.ids {
		if session, err := s.Session(id); err == nil && session.Sequence > after {
			named = append(named, session)
		}
	}
	slices.SortFunc(named, func(a, b *state.Session) int { return cmp.Compare(a.Sequence, b.Sequence) })
	return slices.Values(named)
}

func (f filter) matches(s *state.State, session *state.Session) bool {
	spec := session.Spec
	if !f.matchesLabels(spec.GetLabels()) {
		return false
	}
	if f.caller.Driver() && (session.Placement.Node != f.caller.Name || !f.caller.Owns(s, fleet.Scope{Kind: api.ScopeSession, Name: session.ID})) {
		return false
	}
	return f.caller.OwnsPool(spec.GetPool()) && (len(f.ids) == 0 || f.ids[session.ID]) &&
		unsetOr(f.GetTenant(), session.Tenant()) && unsetOr(f.GetPool(), spec.GetPool()) &&
		unsetOr(f.GetNode(), session.Placement.Node) && unsetOr(f.GetGroup(), spec.GetGroup()) && unsetOr(f.GetUser(), spec.GetUser()) &&
		(len(f.states) == 0 || slices.Contains(f.states, s.StateOf(session)))
}

func (f filter) matchesLabels(labels map[string]string) bool {
	for key, want := range f.GetLabels() {
		if got, ok := labels[key]; !ok || got != want {
			return false
		}
	}
	return true
}

func unsetOr(want, got string) bool { return want == "" || want == got }
