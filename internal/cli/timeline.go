package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
)

func (a *app) timelineCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "timeline ID",
		Short: "Show all that was seen of a session, from the call that made it to its end",
		Long: `Show all that was seen of a session, from the call that made it to its end.
That is all that the audit trail has of it, with the wider stops that covered it.`,
		Example: "  bulkhead session timeline " + exampleID,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			records, err := a.timeline(ctx, args[0])
			if err != nil {
				return err
			}
			return a.print(&pb.SearchAuditResponse{Records: records}, func(p *page) {
				p.row(slices.Delete(slices.Clone(auditColumns), sessionColumn, sessionColumn+1)...)
				for _, record := range records {
					p.row(slices.Delete(auditRow(record), sessionColumn, sessionColumn+1)...)
				}
			})
		}),
	}
}

// timeline adds to a session's own events the stops of wider scopes while it lived, which do not name it.
func (a *app) timeline(ctx context.Context, id string) ([]*pb.AuditRecord, error) {
	own, err := fetchPages(ctx, a.client.Audit.SearchAudit, &pb.SearchAuditRequest{Session: id}, 0)
	if err != nil {
		return nil, err
	}
	records := own.GetRecords()
	if len(records) == 0 { // It may be too new to have any.
		_, err := a.getSession(ctx, id)
		return nil, err
	}
	var pool, node string
	lifetime := &pb.SearchAuditRequest{Kind: audit.KindStop, Since: records[0].GetEvent().GetTime()}
	for _, record := range records {
		event := record.GetEvent()
		pool, node = cmp.Or(pool, event.GetPool()), cmp.Or(node, event.GetNode())
		if event.GetKind() == audit.KindSession && event.GetAction() == "end" {
			lifetime.Until = timestamppb.New(event.GetTime().AsTime().Add(time.Nanosecond))
		}
	}
	stops, err := fetchPages(ctx, a.client.Audit.SearchAudit, lifetime, 0)
	tenant, _, _ := strings.Cut(pool, "/")
	for _, record := range stops.GetRecords() {
		e, writer := record.GetEvent(), chain.WriterOf(record.GetProducer())
		covers := e.GetSession() == "" && cmp.Or(e.GetPool(), pool) == pool && cmp.Or(e.GetTenant(), tenant) == tenant && cmp.Or(e.GetNode(), node) == node
		// Any node could record a stop that names no scope.
		if covers && (strings.HasPrefix(writer, "server/") || writer == "node/"+node) {
			records = append(records, record)
		}
	}
	slices.SortStableFunc(records, func(a, b *pb.AuditRecord) int {
		return a.GetEvent().GetTime().AsTime().Compare(b.GetEvent().GetTime().AsTime())
	})
	return records, err
}
