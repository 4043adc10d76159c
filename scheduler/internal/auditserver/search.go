package auditserver

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"regexp"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
)

var traceID = regexp.MustCompile(`^[0-9a-f]{32}$`)

// SearchAudit implements bulkheadv1connect.AuditServiceHandler.
func (l *leader) SearchAudit(ctx context.Context, request *pb.SearchAuditRequest) (*pb.SearchAuditResponse, error) {
	var after auditstore.Place
	return l.read(ctx, request, request.GetPageToken(), &after, func(query auditstore.Query) ([]*pb.AuditRecord, any, error) {
		size := int(min(cmp.Or(request.GetPageSize(), defaultPageSize), maxPageSize))
		found, err := l.store.Search(ctx, query, after, size+1)
		if len(found) <= size {
			return found, nil, err
		}
		return found[:size], auditstore.PlaceOf(found[size-1]), nil
	})
}

// TailAudit implements bulkheadv1connect.AuditServiceHandler.
func (l *leader) TailAudit(ctx context.Context, request *pb.TailAuditRequest) (*pb.SearchAuditResponse, error) {
	var from auditstore.Cursor
	return l.read(ctx, request.GetFilter(), request.GetPageToken(), &from, func(query auditstore.Query) ([]*pb.AuditRecord, any, error) {
		if from == nil {
			return nil, l.store.End(), nil
		}
		found, next := l.store.Tail(query, from, maxPageSize)
		return found, next, nil
	})
}

// read decodes the token into position, and makes the next token of what find returns beside its records.
func (l *leader) read(ctx context.Context, filter *pb.SearchAuditRequest, token string, position any,
	find func(auditstore.Query) ([]*pb.AuditRecord, any, error),
) (*pb.SearchAuditResponse, error) {
	caller := authz.CallerOf(ctx)
	query, err := queryOf(filter, caller)
	if err != nil {
		return nil, err
	}
	if text, err := base64.RawURLEncoding.DecodeString(token); token != "" && (err != nil || json.Unmarshal(text, position) != nil) {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "page_token is not valid; pass the next_page_token of the previous page")
	}
	if err := l.awaitWhole(ctx, ""); err != nil {
		return nil, err
	}
	if caller.Confined() {
		done, err := l.awaitSearch(ctx, caller.Tenant)
		if err != nil {
			return nil, err
		}
		defer done()
	}
	records, next, err := find(query)
	page := &pb.SearchAuditResponse{Records: records}
	if next != nil && err == nil {
		var text []byte
		text, err = json.Marshal(next)
		page.NextPageToken = base64.RawURLEncoding.EncodeToString(text)
	}
	if caller.Confined() {
		for _, record := range records {
			veil(record, caller.Tenant)
		}
	}
	return page, err
}

func queryOf(r *pb.SearchAuditRequest, caller authz.Caller) (auditstore.Query, error) {
	q := auditstore.Query{
		Session: r.GetSession(), Pool: r.GetPool(), Tenant: r.GetTenant(), Kind: r.GetKind(),
		Trace: cmp.Or(audit.TraceID(r.GetTrace()), r.GetTrace()), Denied: r.GetDenied(), Disowned: r.GetDisowned(),
	}
	if r.GetSince() != nil {
		q.Since = r.GetSince().AsTime()
	}
	if r.GetUntil() != nil {
		q.Until = r.GetUntil().AsTime()
	}
	if _, _, err := fleet.SplitPool(q.Pool); q.Pool != "" && err != nil {
		return q, connect.NewError(connect.CodeInvalidArgument, err)
	}
	switch {
	case q.Trace != "" && !traceID.MatchString(q.Trace):
		return q, transport.Errorf(connect.CodeInvalidArgument, "cannot search for that trace; give a W3C traceparent, or the 32 hex digits of its trace id")
	case q.Kind != "" && audit.CheckKind(q.Kind) != nil:
		return q, connect.NewError(connect.CodeInvalidArgument, audit.CheckKind(q.Kind))
	case !caller.Confined():
		return q, nil
	case q.Pool != "" && !caller.OwnsPool(q.Pool):
		return q, caller.Outside("pool " + q.Pool)
	case q.Tenant != "" && q.Tenant != caller.Tenant:
		return q, caller.Outside("tenant " + q.Tenant)
	}
	q.Tenant = caller.Tenant
	q.Visible = func(event *pb.AuditEvent) bool {
		return !q.Disowned && (len(caller.Pools) == 0 || caller.OwnsPool(event.GetPool()))
	}
	return q, nil
}

// veil keeps from a tenant what authz.Veil does: operators' names, and positions that count everyone's activity.
func veil(record *pb.AuditRecord, tenant string) {
	event := record.GetEvent()
	record.Sequence = 0
	if strings.HasPrefix(event.GetWho(), tenant+"/") {
		return
	}
	if delete(event.GetDetails(), audit.Peer); event.GetWho() == "" {
		return
	}
	switch event.GetRole() {
	case string(authz.Node), string(authz.Gateway), api.HoldTripwire:
	default:
		event.Who = "an operator"
	}
}
