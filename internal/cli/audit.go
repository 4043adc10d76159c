package cli

import (
	"context"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
)

const tailPeriod = 250 * time.Millisecond

func (a *app) auditCommand() *cobra.Command {
	return noun("audit", "Follow, search, export and verify the audit trail",
		a.auditTailCommand(), a.auditSearchCommand(), a.auditExportCommand(), a.auditVerifyCommand())
}

func auditFilterFlags(cmd *cobra.Command, filter *pb.SearchAuditRequest) {
	flags := cmd.Flags()
	flags.StringVar(&filter.Session, "session", "", "only events of the session with this `ID`")
	flags.StringVar(&filter.Pool, "pool", "", "only events of this `TENANT/POOL`")
	flags.StringVar(&filter.Tenant, "tenant", "", "only events of this tenant")
	flags.StringVar(&filter.Kind, "kind", "", "only events of this `kind`, such as exec, dns, request or stop")
	offer(cmd, "kind", audit.KindCall, audit.KindSession, audit.KindPlacement, audit.KindExec, audit.KindDNS, audit.KindConnection, audit.KindRequest,
		audit.KindIdentity, audit.KindStop, audit.KindTripwire, audit.KindCapture, audit.KindArtifact, audit.KindApproval, audit.KindDrill, audit.KindDropped)
	flags.StringVar(&filter.Trace, "trace", "", "only events of this W3C traceparent's trace, or of this trace `ID`")
	flags.BoolVar(&filter.Denied, "denied", false, "only what was refused")
	flags.BoolVar(&filter.Disowned, "disowned", false, "only events that were not their node's or gateway's to record")
}

func (a *app) auditSearchCommand() *cobra.Command {
	var (
		filter    = &pb.SearchAuditRequest{}
		limit     uint
		bySession bool
	)
	cmd := &cobra.Command{
		Use:   "search",
		Short: "List events, oldest first, or the sessions behind them, the most suspect first",
		Example: `  bulkhead audit search --pool acme/triage --since 30m --denied --by-session
  bulkhead audit search --kind stop --since 24h --json`,
		Args: takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			if bySession {
				return a.searchBySession(ctx, filter, limit)
			}
			found, err := fetchPages(ctx, a.client.Audit.SearchAudit, filter, limit)
			if err != nil {
				return err
			}
			return a.print(found, func(p *page) {
				p.row(auditColumns...)
				for _, record := range found.GetRecords() {
					p.row(auditRow(record)...)
				}
			})
		}),
	}
	auditFilterFlags(cmd, filter)
	cmd.Flags().Var(moment{&filter.Since}, "since", "only events from this time on, or from so long ago")
	cmd.Flags().Var(moment{&filter.Until}, "until", "only events before this time, or before so long ago")
	cmd.Flags().BoolVar(&bySession, "by-session", false, "count the events of each session")
	addLimitFlag(cmd, &limit)
	return cmd
}

func (a *app) auditTailCommand() *cobra.Command {
	request := &pb.TailAuditRequest{Filter: &pb.SearchAuditRequest{}}
	cmd := &cobra.Command{
		Use:     "tail",
		Short:   "Print events as they arrive",
		Example: "  bulkhead audit tail --pool acme/triage --denied",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			var table growingTable
			for rows := [][]any{auditColumns}; ; {
				news, err := a.client.Audit.TailAudit(ctx, request)
				if err != nil {
					return err
				}
				if request.PageToken == "" {
					a.notef("waiting for events")
				}
				request.PageToken = news.GetNextPageToken()
				for _, record := range news.GetRecords() {
					if err := a.printItem(record, func(p *page) { table.write(p, append(rows, auditRow(record))) }); err != nil {
						return err
					}
					rows = nil
				}
				if len(news.GetRecords()) < maxPageSize {
					time.Sleep(tailPeriod)
				}
			}
		}),
	}
	auditFilterFlags(cmd, request.Filter)
	return cmd
}

var auditColumns = []any{"TIME", "SEEN BY", "SESSION", "KIND", "ACTION", "OUTCOME", "WHAT"}

const sessionColumn = 2

// auditRow puts whatever a guest may have chosen last, and quotes it, so that it cannot pass for another column.
func auditRow(record *pb.AuditRecord) []any {
	e := record.GetEvent()
	facts := map[string]string{}
	maps.Copy(facts, e.GetDetails())
	for name, value := range map[string]string{"who": e.GetWho(), "rule": e.GetRule(), "reason": e.GetReason()} {
		if value != "" {
			facts[name] = value
		}
	}
	if e.GetCount() > 0 {
		facts["count"] = fmt.Sprint(e.GetCount())
	}
	what := formatPairs(facts)
	if subject := e.GetSubject(); strings.Contains(subject, "=") { // Or it could pass for one of the facts.
		what = strconv.Quote(subject) + " " + what
	} else if subject != "" {
		what = formatWords([]string{subject}) + " " + what
	}
	word := func(text string) string { return audit.Printable(strings.ReplaceAll(text, " ", "_"), 40) }
	return []any{
		e.GetTime().AsTime().Format("2006-01-02T15:04:05.000Z"), chain.WriterOf(record.GetProducer()),
		word(e.GetSession()), word(e.GetKind()), word(e.GetAction()), word(e.GetOutcome()), strings.TrimSpace(what),
	}
}
