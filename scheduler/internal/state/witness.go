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
		st.witness = nil
		if recorder != nil {
			st.witness = &witness{Recorder: recorder, details: map[string]string{}}
		}
	}
	set(recorder)
	return func() { set(nil) }
}

// witness tells the audit trail what a batch does. It is no part of the state, and only the leader has one.
type witness struct {
	audit.Recorder
	// These are used again for each event about a session, of which a batch can have thousands.
	event   pb.AuditEvent
	details map[string]string
}

// witness records an event, which is built only on the leader.
func (s *State) witness(build func() *pb.AuditEvent) {
	if w := s.changes.witness; w != nil {
		if s.changes.time == nil {
			s.changes.time = timestamp(s.now)
		}
		event := build()
		event.Time = s.changes.time
		w.Record(event)
	}
}

// witnessSession is witness for an event about a session, which complete finishes.
func (s *State) witnessSession(session *Session, kind, action string, complete func(*pb.AuditEvent)) {
	s.witness(func() *pb.AuditEvent {
		w := s.changes.witness
		clear(w.details)
		w.event = pb.AuditEvent{
			Kind: kind, Action: action, Details: w.details,
			Session: session.ID, Pool: session.Spec.GetPool(), Node: session.Placement.Node, Traceparent: session.Spec.GetTraceparent(),
		}
		complete(&w.event)
		return &w.event
	})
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
	s.witnessSession(session, audit.KindSession, "create", func(event *pb.AuditEvent) {
		user, group, task := session.Spec.GetUser(), session.Spec.GetGroup(), session.Spec.GetNomad()
		if user != "" || group != "" || task != nil {
			event.Details["user"], event.Details["group"] = user, group
		}
		if task != nil {
			event.Details["nomad_namespace"], event.Details["nomad_job"], event.Details["nomad_allocation"] = task.GetNamespace(), task.GetJob(), task.GetAllocation()
		}
	})
}

func (s *State) witnessPlacement(session *Session) {
	s.witnessSession(session, audit.KindPlacement, "place", func(event *pb.AuditEvent) {
		event.Subject = session.Placement.Node
		event.Details["cpus"], event.Details["image"] = cpuList(session.Placement.CPUs), session.Pool.Spec.GetImage()
		if vm := session.Placement.WarmVM; vm != "" {
			event.Details["warm_vm"] = vm
		}
	})
}

// witnessCores names the CPUs that a session has just been given, or is about to give back.
func (s *State) witnessCores(session *Session, action string) {
	s.witnessSession(session, audit.KindPlacement, action, func(event *pb.AuditEvent) {
		event.Subject, event.Details["cpus"] = session.Placement.Node, cpuList(session.Placement.CPUs)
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
	s.witnessSession(session, audit.KindSession, "end", func(event *pb.AuditEvent) {
		event.Subject, event.Reason = s.StateOf(session), session.Reason
		if session.ExitCode != nil {
			event.Details["exit_code"] = strconv.Itoa(int(*session.ExitCode))
		}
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
