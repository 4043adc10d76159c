package authz

import (
	"cmp"
	"path"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const publicProcedures = "/bulkhead.v1."

// RecordTo returns an emitter that puts calls in the audit trail, and passes every event on.
func RecordTo(recorder audit.Recorder, store *state.Store, next func(Event)) func(Event) {
	return func(e Event) {
		next(e)
		if !e.audited() {
			return
		}
		var event *pb.AuditEvent
		store.Read(func(s *state.State) { event = e.about(s) })
		event.Time = timestamppb.New(time.Now().Add(-e.Took))
		event.Who, event.Role, event.Subject = e.Caller.Name, string(e.Caller.Role), e.Subject
		event.Traceparent = cmp.Or(e.traceparent, event.Traceparent)
		if event.Details == nil {
			event.Details = map[string]string{}
		}
		event.Details[audit.Peer] = e.Peer
		event.Outcome, event.Rule = outcomeOf(e.Err)
		describeRequest(event, e.request)
		if len(e.created) == 0 {
			recorder.Record(event)
		}
		// The call begins the timeline of each session that it made.
		for _, session := range e.created {
			event.Session, event.Pool, event.Subject = session.GetId(), session.GetPool(), session.GetPool()
			event.Traceparent = cmp.Or(e.traceparent, session.GetTraceparent())
			recorder.Record(event)
		}
	}
}

// audited leaves out what is many and says little: reads that were allowed, the daemons' own upkeep,
// and calls that were not attempted for their rate.
func (e Event) audited() bool {
	outcome, rule := outcomeOf(e.Err)
	if outcome == audit.Denied {
		return rule != api.RefusalRateLimited
	}
	if e.Routine {
		return false
	}
	daemon := e.Caller.Role == Node || e.Caller.Role == Gateway || e.Caller.Role == Server || e.Caller.Role == revokedNode
	return !daemon || strings.HasPrefix(e.Procedure, publicProcedures)
}

// about files the call under what it named only if that is the caller's own. Otherwise a tenant could
// write in another's trail, and a node in that of a session elsewhere.
func (e Event) about(s *state.State) *pb.AuditEvent {
	if event := e.aboutDownload(s); event != nil {
		return event
	}
	action, scope := path.Base(e.Procedure), scopeOf(e.request)
	event := s.ScopeEvent(scope, audit.KindCall, action)
	if !e.Caller.Owns(s, scope) || e.Caller.Role == Anonymous || e.Caller.Role == Node && event.GetNode() != e.Caller.Name {
		event = &pb.AuditEvent{Kind: audit.KindCall, Action: action}
	}
	event.Tenant = cmp.Or(event.Tenant, e.Caller.Tenant)
	return event
}

func scopeOf(request any) fleet.Scope {
	switch r := request.(type) {
	case *pb.StopRequest:
		return fleet.ScopeOf(r.GetScope())
	case *pb.CreateSessionsRequest:
		return fleet.Scope{Kind: api.ScopePool, Name: subjectOf(r)}
	case *pb.StopSessionRequest:
		return fleet.Scope{Kind: api.ScopeSession, Name: r.GetId()}
	case *pb.SetSessionTimeoutRequest:
		return fleet.Scope{Kind: api.ScopeSession, Name: r.GetId()}
	case interface{ GetSession() string }:
		return fleet.Scope{Kind: api.ScopeSession, Name: r.GetSession()}
	case interface{ GetPool() string }:
		return fleet.Scope{Kind: api.ScopePool, Name: r.GetPool()}
	}
	return fleet.Scope{}
}

// outcomeOf gives no message, which may quote the request.
func outcomeOf(err error) (outcome, rule string) {
	if err == nil {
		return audit.OK, ""
	}
	switch code, reason := codeOf(err), api.RefusalOf(err).GetReason(); {
	case code == connect.CodeCanceled: // That is how a stream is left.
		return audit.OK, ""
	case code == connect.CodeUnauthenticated, code == connect.CodePermissionDenied,
		reason == api.RefusalHeld, reason == api.RefusalOverQuota, reason == api.RefusalRateLimited:
		return audit.Denied, cmp.Or(reason, code.String())
	default:
		return audit.Failed, cmp.Or(reason, code.String())
	}
}

// fileActions are the words for the calls that share one request.
var fileActions = map[string]string{"ReadFile": "read", "StatFile": "stat", "MakeDirectory": "mkdir", "RemoveFile": "remove"}

// describeRequest names an exec's program but not its arguments, where a secret may be.
func describeRequest(event *pb.AuditEvent, request any) {
	is := func(kind, action, subject string) { event.Kind, event.Action, event.Subject = kind, action, subject }
	switch r := request.(type) {
	case *pb.StartProcessRequest:
		is(audit.KindExec, "start", "")
		if command := r.GetCommand(); len(command) > 0 {
			event.Subject, event.Details["arguments"] = audit.Program(command), strconv.Itoa(len(command)-1)
		}
		event.Details["process"], event.Details["unix_user"] = r.GetProcess(), r.GetUnixUser()
	case *pb.SignalProcessRequest:
		is(audit.KindExec, "signal", r.GetProcess())
		event.Details["signal"] = strconv.Itoa(int(r.GetSignal()))
	case *pb.AttachProcessRequest:
		is(audit.KindExec, "attach", r.GetProcess())
	case *pb.UploadRequest:
		is(audit.KindExec, "upload", r.GetPath())
	case *pb.DownloadRequest:
		is(audit.KindExec, "download", r.GetPath())
	case *pb.FileRequest:
		is(audit.KindExec, fileActions[event.Action], r.GetPath())
	case *pb.WriteFileRequest:
		is(audit.KindExec, "write", r.GetPath())
	case *pb.MoveFileRequest:
		is(audit.KindExec, "move", r.GetPath())
		event.Details["destination"] = r.GetDestination()
	case *pb.ForwardRequest:
		is(audit.KindExec, "forward", strconv.Itoa(int(r.GetPort())))
	case *pb.CaptureSessionRequest, *pb.EvidenceRequest:
		event.Kind = audit.KindCapture
	case *pb.StopRequest:
		if r.GetKeepEvidence() {
			event.Details["keep_evidence"] = "true"
		}
	case *pb.IssueX509SVIDRequest:
		is(audit.KindIdentity, "x509", r.GetDestination())
	case *pb.IssueJWTSVIDRequest:
		is(audit.KindIdentity, "jwt", r.GetDestination())
	case *pb.CreateSessionsRequest:
		event.Details["sessions"] = strconv.Itoa(len(r.GetSessions()))
	}
}
