package state

import (
	"slices"
	"strconv"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// Witness records what later entries do, until the returned function is called. Only the leader
// calls it, so that neither a follower nor a replay of the log records a thing twice.
func (st *Store) Witness(recorder audit.Recorder) (stop func()) {
	set := func(recorder audit.Recorder) {
		st.mu.Lock()
		defer st.mu.Unlock()
		st.witness = recorder
	}
	set(recorder)
	return func() { set(nil) }
}

// witness notes an event for the audit trail. It is no part of the state, and is built only on the leader.
func (s *State) witness(build func() *pb.AuditEvent) {
	if s.changes.witnessed {
		event := build()
		if earlier := s.changes.events; len(earlier) > 0 {
			event.Time = earlier[0].Time
		} else {
			event.Time = timestamp(s.now)
		}
		s.changes.events = append(s.changes.events, event)
	}
}

// Event begins an audit event about the session.
func (s *Session) Event(kind, action string) *pb.AuditEvent {
	event := audit.About(s.ID, s.Spec, kind, action)
	event.Node = s.Placement.Node
	return event
}

// ScopeEvent begins an audit event about a scope, which the tenant that it lies within may read.
func (s *State) ScopeEvent(scope fleet.Scope, kind, action string) *pb.AuditEvent {
	event := &pb.AuditEvent{Kind: kind, Action: action}
	switch scope.Kind {
	case api.ScopeSession:
		if session := s.sessions[scope.Name]; session != nil {
			event = session.Event(kind, action)
		}
	case api.ScopePool:
		event.Pool = scope.Name
	case api.ScopeTenant:
		event.Tenant = scope.Name
	case api.ScopeNode:
		event.Node = scope.Name
	}
	event.Subject = scope.String()
	return event
}

// cpuList writes CPUs as the kernel does, such as "0-3,8". It runs for each placement while the state is locked.
func cpuList(cpus []int) string {
	if !slices.IsSorted(cpus) {
		cpus = slices.Sorted(slices.Values(cpus))
	}
	list := make([]byte, 0, 32)
	for i, cpu := range cpus {
		switch follows := i > 0 && cpus[i-1] == cpu-1; {
		case follows && i+1 < len(cpus) && cpus[i+1] == cpu+1:
			continue
		case follows:
			list = append(list, '-')
		case i > 0:
			list = append(list, ',')
		}
		list = strconv.AppendInt(list, int64(cpu), 10)
	}
	return string(list)
}

func (s *State) witnessCreation(session *Session) {
	s.witness(func() *pb.AuditEvent {
		event := session.Event(audit.KindSession, "create")
		user, group, task := session.Spec.GetUser(), session.Spec.GetGroup(), session.Spec.GetNomad()
		if user != "" || group != "" || task != nil {
			event.Details = map[string]string{"user": user, "group": group}
		}
		if task != nil {
			event.Details["nomad_namespace"], event.Details["nomad_job"], event.Details["nomad_allocation"] = task.GetNamespace(), task.GetJob(), task.GetAllocation()
		}
		return event
	})
}

func (s *State) witnessPlacement(session *Session) {
	s.witness(func() *pb.AuditEvent {
		event := session.Event(audit.KindPlacement, "place")
		event.Subject = session.Placement.Node
		event.Details = map[string]string{"cpus": cpuList(session.Placement.CPUs), "image": session.Pool.Spec.GetImage()}
		if vm := session.Placement.WarmVM; vm != "" {
			event.Details["warm_vm"] = vm
		}
		return event
	})
}

// witnessCores names the CPUs that a session has just been given, or is about to give back.
func (s *State) witnessCores(session *Session, action string) {
	s.witness(func() *pb.AuditEvent {
		event := session.Event(audit.KindPlacement, action)
		event.Subject, event.Details = session.Placement.Node, map[string]string{"cpus": cpuList(session.Placement.CPUs)}
		return event
	})
}

func (s *State) witnessWarm(vm *WarmVM, action, reason string) {
	s.witness(func() *pb.AuditEvent {
		event := &pb.AuditEvent{Kind: audit.KindPlacement, Action: action, Pool: vm.Pool.Name, Node: vm.Placement.Node, Subject: vm.ID, Reason: reason}
		if !vm.booted() {
			event.Details = map[string]string{"cpus": cpuList(vm.Placement.CPUs)}
		}
		return event
	})
}

func (s *State) witnessEnding(session *Session) {
	s.witness(func() *pb.AuditEvent {
		event := session.Event(audit.KindSession, "end")
		event.Subject, event.Reason = s.StateOf(session), session.Reason
		if session.ExitCode != nil {
			event.Details = map[string]string{"exit_code": strconv.Itoa(int(*session.ExitCode))}
		}
		return event
	})
}

func (s *State) witnessStop(receipt *pb.Receipt, kind string) {
	s.witness(func() *pb.AuditEvent {
		event := s.ScopeEvent(fleet.ScopeOf(receipt.GetScope()), audit.KindStop, receipt.GetAction())
		event.Who, event.Role, event.Reason = receipt.GetWho(), kind, receipt.GetReason()
		event.Details = map[string]string{"receipt": receipt.GetId(), "hold": receipt.GetHold().GetId(), "sessions": strconv.Itoa(int(receipt.GetSessions()))}
		return event
	})
}
